"""Streams values with two time axes, of which one is the query's and the other the key's."""
