"""How each ONNX op is written as a program's steps. Importing a module fills the table."""

from seqx.runtime.programs.lowerings import algebra, constants, elementwise, layout, loops, networks, quantized, windows

__all__ = ["algebra", "constants", "elementwise", "layout", "loops", "networks", "quantized", "windows"]
