"""Finds softmax attention, and makes `SoftmaxAttention` of it."""
