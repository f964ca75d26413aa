"""Captures a Python loop over time from a few of its steps, and lifts it into a scan."""
