"""Holds a trace to real runs of its model."""
