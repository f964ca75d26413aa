"""Makes a graph compute a sequence chunk by chunk, with its state as inputs and outputs."""
