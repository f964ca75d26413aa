"""Stand-ins for flash-linear-attention, whose kernels need Triton and a GPU."""
