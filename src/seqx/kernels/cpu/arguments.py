"""Gives a kernel its arguments by the names in the op's signature."""

import functools
from collections import namedtuple
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from seqx.ops.signatures import Signature

SLOTS = types.CPointer(types.int64)


@functools.cache
def arguments_of(signature: Signature) -> Any:
    """The named tuple that an op's kernel takes.

    A tensor is a pointer (float16 as its bits), and a size or an attribute is a number. `scratch` points to memory
    of the tile's own, and `shared` to memory that lasts through all phases; both are aligned to 64 bytes.
    """
    return namedtuple(signature.name, [*_slot_types(signature), "scratch", "shared"])


def _slot_types(signature: Signature) -> dict[str, types.Type]:
    fields: dict[str, types.Type] = {
        tensor.name: types.CPointer(getattr(types, tensor.dtype.replace("float16", "uint16")))
        for tensor in signature.inputs + signature.outputs
    }
    fields |= dict.fromkeys([*signature.sizes, *signature.integers], types.int64)
    return fields | dict.fromkeys(signature.floats, types.float32)


def argument_reader(signature: Signature) -> Any:
    """An intrinsic from the bridge's slots to the op's arguments."""
    fields, memory = _slot_types(signature), types.CPointer(types.float32)
    result = types.NamedTuple([*fields.values(), memory, memory], arguments_of(signature))

    def emit(context, builder, _, arguments):
        slots, *memories = arguments
        values = []
        for index, kind in enumerate(fields.values()):
            slot = cgutils.gep(builder, slots, index)
            values.append(builder.load(builder.bitcast(slot, context.get_value_type(kind).as_pointer())))
        values += [builder.bitcast(pointer, context.get_value_type(memory)) for pointer in memories]
        return context.make_tuple(builder, result, values)

    @intrinsic
    def read(_, slots, scratch, shared):
        return result(slots, scratch, shared), emit

    return read
