"""Streams a model that changes its rate or looks ahead: each call takes whole hops, and each value has a delay."""
