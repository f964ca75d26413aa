"""The exporter's graph: a few tensor operations whose shapes are formulas in batch and time."""
