"""PyTorch operations that have no lowering: their nodes, their ONNX translations, and the trial of those."""
