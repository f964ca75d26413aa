"""Runs a quantised file on ONNX Runtime's own ops, where seqx has no kernels."""
