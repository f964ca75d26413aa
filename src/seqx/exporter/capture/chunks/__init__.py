"""Finds the functions that work through time in chunks, and what each computes step by step."""
