"""Runs a user's PyTorch model, for capture and for the check alike."""

from seqx.calling.arguments import (
    assemble,
    call,
    evaluating,
    follow,
    leaves,
    name_arguments,
    replace_leaves,
    signature_of,
)

__all__ = ["assemble", "call", "evaluating", "follow", "leaves", "name_arguments", "replace_leaves", "signature_of"]
