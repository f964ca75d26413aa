"""The Python function that does what one node of a TorchScript graph does."""

import operator
import re
from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from seqx.calling.scripts.attributes import read_attribute, write_attribute
from seqx.calling.scripts.graphs import Node
from seqx.calling.scripts.places import builtin

Function = Callable[..., Any]

UNBOUNDED = 2**63 - 1  # the end of an open slice, and the count of a `while` loop
_NUMBERS = (bool, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
# TorchScript has a number for each type.
_TYPE_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
_DTYPES = {
    torch.ops.prim.dtype(torch.empty(0, dtype=getattr(torch, name))): getattr(torch, name)
    for name in _TYPE_NAMES.split()
}


class Untranslatable(Exception):
    """The text follows the node's line in the refusal."""


def function_for(node: Node) -> Function:
    """It takes the node's inputs. A node with several outputs gives them as a sequence."""
    kind, inputs = node.kind(), list(node.inputs())
    name = kind.partition("::")[2]
    if kind in _FROM_NODE:
        return _FROM_NODE[kind](node)
    if kind in _ANY:
        return _ANY[kind]
    if not node.schema().startswith(kind):
        raise Untranslatable(f"uses TorchScript's {kind}, which seqx cannot follow")
    schema = torch._C.parse_schema(node.schema())
    on_tensor = [isinstance(value.type(), torch.TensorType) for value in inputs]
    if on_tensor[:1] == [True] and kind in _TENSORS:
        return _TENSORS[kind]
    if inputs and isinstance(inputs[0].type(), torch.ListType | torch.DictType) and schema.is_mutable:
        if inputs[0].node().kind() == "prim::GetAttr" and _is_of_a_module(inputs[0].node()):
            raise Untranslatable("changes a list or dict of a scripted module. Keep it in a local variable")
        if kind in _CHANGES:
            return partial(_change, _CHANGES[kind])
        if kind not in _PLAIN and not name.startswith("_foreach"):
            raise Untranslatable(f"changes a list or dict with {name}, which seqx cannot follow in TorchScript")
    if kind in _PLAIN and not any(on_tensor):
        return _PLAIN[kind]
    return _operator(schema)


def _operator(schema: Any) -> Function:
    space, _, name = schema.name.partition("::")
    packet = getattr(getattr(torch.ops, space), name)
    overload = getattr(packet, schema.overload_name or "default")
    names = [argument.name for argument in schema.arguments]
    positional = sum(not argument.kwarg_only for argument in schema.arguments)
    scalars = [place for place, argument in enumerate(schema.arguments) if "number" in str(argument.type)]

    def call(*args: Any) -> Any:
        # A step index becomes a tensor. That takes another overload, which has the same names in other places.
        is_plain = all(isinstance(args[place], (*_NUMBERS, NoneType)) for place in scalars)
        function, count = (overload, positional) if is_plain else (packet, 1)
        return function(*args[:count], **dict(zip(names[count:], args[count:], strict=True)))

    return call


def _change(method: str, container: Any, *args: Any) -> Any:
    getattr(container, method)(*args)
    return container


def _raise(message: str, kind: str | None = None) -> NoReturn:
    raise torch.jit.Error(f"{kind}: {message}" if kind else message)


def _format(text: str, *items: Any) -> str:
    first, *rest = text.split("{}")
    return first + "".join(f"{item}{after}" for item, after in zip(items, rest, strict=False))


def _length(items: Any) -> Any:
    return builtin("len")(items)


def _span(start: Any, stop: Any, step: Any) -> slice:
    return slice(start, None if isinstance(stop, int) and stop == UNBOUNDED else stop, None if step == 1 else step)


def _tensor_from(make: Function, data: Any, dtype: int | None, device: Any, *requires_grad: bool) -> Tensor:
    return make(data, dtype=None if dtype is None else _DTYPES[dtype], device=device)


def _number_as_tensor(number: Any) -> Tensor:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float | torch.SymFloat) else None)


def _as_float(value: Any) -> Any:
    number = value.item() if isinstance(value, Tensor) else value
    return float(number) if isinstance(number, str) else number * 1.0


def _as_int(value: Any) -> Any:
    number = value.item() if isinstance(value, Tensor) else value
    return torch.sym_int(number) if isinstance(number, (*_NUMBERS, str)) else number


def _power(base: Any, exponent: Any) -> Any:
    return (base * 1.0) ** exponent


def _unpacking(node: Node) -> Function:
    count = node.outputsSize()

    def unpack(items: Any) -> Any:
        if _length(items) != count:
            _raise(f"Expected {count} elements in a list")
        return items[0] if count == 1 else [items[place] for place in range(count)]

    return unpack


def _tuple(node: Node) -> Function:
    kind = node.output().type()
    fields = ", ".join(rf"(\w+) : {re.escape(part.str())}" for part in kind.containedTypes())
    names = re.fullmatch(rf"NamedTuple\({fields}\)", kind.str())  # Python is shown them in no other way
    return namedtuple("Result", names.groups(), rename=True) if names else lambda *items: items


def _constant(node: Node) -> Function:
    value = node.output().toIValue()
    return value.copy if isinstance(value, list | dict) else lambda: value


def _is_of_a_module(node: Node) -> bool:
    owner = next(node.inputs()).node()
    return owner.kind() != "prim::CreateObject"


def _getter(node: Node) -> Function:
    name = node.s("name")
    return lambda owner: read_attribute(owner, name) if isinstance(owner, torch.ScriptObject) else vars(owner)[name]


def _setter(node: Node) -> Function:
    name = node.s("name")

    def assign(owner: Any, value: Any) -> None:
        if isinstance(owner, SimpleNamespace):
            vars(owner)[name] = value
        elif not (isinstance(owner, torch.ScriptObject) and write_attribute(owner, name, value)):
            raise Untranslatable(f"sets the attribute {name!r} of a scripted module. Keep it in a local variable")

    return assign


def _python_call(node: Node) -> Function:
    function, convention, fixed = node.pyobj(), node.cconv(), node.scalar_args()

    def call(*args: Any) -> Any:
        sources = {"d": iter(args), "c": iter(fixed)}
        return function(*(next(sources[letter]) for letter in convention))

    return call


def _context(node: Node) -> Function:
    if not str(next(node.inputs()).type()).endswith((".no_grad", ".record_function")):
        raise Untranslatable("has a `with` block, which seqx cannot follow in TorchScript")
    return _nothing


def _instance_test(node: Node) -> Function:
    kinds: Sequence[Any] = node.tys("types")
    classes = {"Tensor": Tensor, "List": list, "Tuple": tuple, "Dict": dict, "String": str, "None": NoneType}
    classes |= {"Int": int, "Float": float, "Bool": bool}
    wanted = tuple(classes[name] for kind in kinds if (name := kind.kind().removesuffix("Type")) in classes)
    held = [kind.kind() for kind in next(node.inputs()).type().containedTypes()]
    if len(wanted) < len(kinds) or len(set(held)) < len(held):
        raise Untranslatable("has an isinstance test that seqx cannot follow in TorchScript")
    return lambda value: bool in wanted if isinstance(value, bool) else builtin("isinstance")(value, wanted)


def _nothing(*args: Any) -> None:
    return None


def _same(value: Any) -> Any:
    return value


def _listed(*items: Any) -> list[Any]:
    return [*items]


_FROM_NODE: dict[str, Callable[[Node], Function]] = {
    "prim::Constant": _constant,
    "prim::Enter": _context,
    "prim::Exit": _context,
    "prim::GetAttr": _getter,
    "prim::ListUnpack": _unpacking,
    "prim::PythonOp": _python_call,
    "prim::SetAttr": _setter,
    "prim::TupleConstruct": _tuple,
    "prim::TupleUnpack": _unpacking,
    "prim::isinstance": _instance_test,
}
_ANY: dict[str, Function] = {
    **dict.fromkeys(("prim::Uninitialized", "prim::Print", "aten::warn", "aten::set_grad_enabled"), _nothing),
    **dict.fromkeys(("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::_unwrap_optional"), _same),
    **dict.fromkeys(("aten::Int", "aten::IntImplicit"), _as_int),
    **dict.fromkeys(("aten::Float", "aten::FloatImplicit"), _as_float),
    "aten::Bool": bool,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__derive_index": lambda index, start, step: start + (index if step == 1 else index * step),
    "aten::__range_length": lambda *bounds: _length(builtin("range")(*bounds)),
    "aten::as_tensor": partial(_tensor_from, torch.as_tensor),
    "aten::format": _format,
    "aten::len": _length,
    "aten::tensor": partial(_tensor_from, torch.tensor),
    "aten::wait": _same,
    "prim::CreateObject": SimpleNamespace,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListConstruct": _listed,
    "prim::NumToTensor": _number_as_tensor,
    "prim::RaiseException": _raise,
    "prim::TupleIndex": operator.getitem,
    "seqx::truncated_quotient": lambda a, b: a // b if (a >= 0) == (b > 0) else -(-a // b),
    "prim::tolist": lambda x, *types: x.tolist(),
}
# These take sizes or step indices, which capture follows only through PyTorch's Python interface.
_TENSORS: dict[str, Function] = {
    **{
        f"aten::{name}": lambda x, *args, name=name: getattr(x, name)(*args)
        for name in ["chunk", "dim", "item", "narrow", "numel", "select", "split", "unbind"]
    },
    "aten::ScalarImplicit": lambda x: x.item(),
    "aten::_convolution": lambda *args: torch.convolution(*args[:9]),
    "aten::contiguous": lambda x, memory_format: x.contiguous(),
    "aten::size": lambda x, *axis: x.size(*axis) if axis else [*x.shape],
    "aten::slice": lambda x, axis, *bounds: x[(*[slice(None)] * (axis % x.dim()), _span(*bounds))],
    "prim::data": lambda x: x.data,
    "prim::shape": lambda x: [*x.shape],
}
# On numbers, lists and dicts, where TorchScript's own versions would fix a symbolic size or copy a list.
_PLAIN: dict[str, Function] = {
    **{f"aten::{name}": getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"aten::__{name}__": getattr(operator, f"__{name}__") for name in ("and", "or", "xor", "getitem", "contains")},
    "aten::add_": operator.iadd,
    "aten::copy": lambda items: items.copy(),
    "aten::div": operator.truediv,
    "aten::list": lambda items: builtin("list")(items),
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::pow": _power,
    "aten::remainder": operator.mod,
    "aten::slice": lambda items, *bounds: items[_span(*bounds)],
    "aten::sqrt": torch.sym_sqrt,
    "prim::abs": abs,
    "prim::max": lambda *items: builtin("max")(*items),
    "prim::min": lambda *items: builtin("min")(*items),
}
_CHANGES = {
    **{f"aten::{name}": name for name in ("append", "extend", "insert", "reverse", "clear", "update")},
    "aten::Delete": "__delitem__",
    "aten::_set_item": "__setitem__",
}
