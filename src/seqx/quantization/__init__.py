"""From an exported ONNX file to a smaller, faster one whose error has been measured. It needs no PyTorch."""
