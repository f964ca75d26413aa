"""Turns each PyTorch operation into nodes as it is called. In-place writes become new values of a cell."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from seqx.errors import SeqxError
from seqx.exporter.capture.complex_calls import AS_USUAL, IN_PARTS, is_complex_call
from seqx.exporter.capture.counting import Counting
from seqx.exporter.capture.decompositions import DECOMPOSITIONS
from seqx.exporter.capture.ledger import VALUE_READERS
from seqx.exporter.capture.loops.joins import join_steps
from seqx.exporter.capture.lowerings import LOWERINGS, PROMOTING
from seqx.exporter.capture.opaque.calls import opaque_call
from seqx.exporter.capture.tensors import Recipe, Refusal
from seqx.exporter.capture.tracer import READS_A_VALUE
from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node

# What a lowering or a decomposition raises at a use that it was not written for.
_UNFIT = (Refusal, RuntimeError, TypeError, ValueError, LookupError, ArithmeticError, AssertionError)


class _NoForm(Exception):
    """A part of a decomposition cannot be a node of its own, so the call that was decomposed must be."""


class Dispatcher(Counting):
    """A call takes the first form that fits: seqx's decomposition, its lowering, PyTorch's decomposition, or opaque."""

    decomposing = 0  # how many calls around this one are being decomposed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        self.sizes.read_guards()
        for form in self._forms(func, name, args, kwargs):
            if (result := form(*args, **kwargs)) is not NotImplemented:
                return result
        return self._unknown(func, args, kwargs)

    def _forms(self, func: Any, name: str, args: Any, kwargs: Any) -> list[Callable[..., Any]]:
        if name in VALUE_READERS:
            return []
        is_own = func.namespace in ("aten", "prims")
        is_known = is_own and (name in AS_USUAL or not is_complex_call(name, args, kwargs))
        in_parts = is_own and not is_known and not self._on_weights(name, args, kwargs)
        is_known |= (func.namespace, name) == ("transformers", "grouped_mm_fallback")
        has_out = any(parameter.is_out for parameter in func._schema.arguments)
        forms: list[Callable[..., Any]] = []
        if in_parts and name in IN_PARTS and not has_out:
            forms.append(partial(self._decomposed, IN_PARTS[name]))
        if is_known and name in DECOMPOSITIONS and not has_out:
            forms.append(partial(self._decomposed, DECOMPOSITIONS[name]))
        if func._schema.is_mutable and not _is_random(func):
            forms.append(lambda *args, **kwargs: self._mutate(func, name, args, kwargs))
        elif is_known and name in LOWERINGS and not has_out:
            forms.append(lambda *args, **kwargs: self._lower(func, name, args, kwargs))
        elif func is torch.ops.aten.nonzero.default:
            forms.append(self.nonzero)
        if is_known and _is_along_no_axis(func, args):
            forms.append(partial(self._decomposed, partial(self._as_vectors, func)))
        forms.append(partial(self._decomposed, func.decompose))
        if (is_known or in_parts) and func in decomposition_table and not _is_random(func):
            forms.append(partial(self._decomposed, decomposition_table[func]))
        return forms

    def _on_weights(self, name: str, args: Any, kwargs: Any) -> bool:
        with self.building(name):
            return self.is_constant((args, kwargs))

    def _decomposed(self, decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.decomposing += 1
        try:
            with self:
                return decomposition(*args, **kwargs)
        except SeqxError:
            raise
        except (_NoForm, *_UNFIT):
            return NotImplemented
        finally:
            self.decomposing -= 1

    def _as_vectors(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        with self.building(func.overloadpacket.__name__):
            twins = func(*tree_map(self.real, args), **tree_map(self.real, kwargs))
        results = func(*tree_map_only(torch.Tensor, lambda x: x if x.dim() else x[None], args), **kwargs)
        return tree_map(lambda result, twin: result if twin.dim() else result.reshape(()), results, twins)

    def _unknown(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Any operation on weights alone is simply run."""
        name = func.overloadpacket.__name__
        with self.building(name):
            if _is_random(func):
                raise Refusal(f"draws random numbers ({name}) even in evaluation mode. Pass them in as an input")
            is_known = self.is_constant((args, kwargs)) or (self.guesses and name in VALUE_READERS)
            if is_known and not func._schema.is_mutable and not func.is_view:
                result = func(*tree_map(self.real, args), **tree_map(self.real, kwargs))
                return tree_map_only(torch.Tensor, lambda x: self.wrap(build.constant(x.clone()), x), result)
            try:
                if name in VALUE_READERS:
                    raise Refusal(READS_A_VALUE)
                if func._schema.is_mutable or func.namespace == "prims" or not func._schema.returns:
                    raise Refusal(f"calls {func}, which seqx cannot follow. Use a form that returns a new tensor")
                # The whole call is likelier to have a translation than its parts. A pointwise part can stream.
                if self.decomposing and torch.Tag.pointwise not in func.tags:
                    raise _NoForm
                return opaque_call(self, func, args, kwargs)
            except Refusal:
                if self.decomposing:
                    raise _NoForm from None
                raise

    def _mutate(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        outs = [parameter.name for parameter in func._schema.arguments if parameter.is_out]
        targets = [kwargs.pop(out) for out in outs] or [args[0]]
        pure = getattr(getattr(torch.ops, func.namespace), _PURE_NAMES.get(name, name.removesuffix("_")), None)
        is_followed = (outs or name.endswith("_")) and name not in ("resize_", "resize_as_", "set_")
        if pure is None or not is_followed or not all(map(torch.is_tensor, targets)):
            return NotImplemented
        with self:
            values = tree_leaves(pure(*args, **kwargs))
        for target, value in zip(targets, values, strict=True):
            if torch.Tag.inplace_view in func.tags or (outs and self.real(target).shape != value.twin.shape):
                with self:  # PyTorch gives an `out` of another shape new memory
                    self.rebind(target, value.to(target.dtype, copy=True) if outs else value)
                continue
            with self.building(name):
                self.write(target, build.cast(self.read(value), target.dtype))
                self.real(target).copy_(value.twin)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _lower(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        with self.building(name):
            nodes, options = tree_map(self.symbolic, (args, kwargs))
            if name in ("stack", "cat") and self.loops:
                joined = join_steps(nodes[0], [*nodes[1:], options.get("dim", 0)][0], name == "stack", self.loop)
                if joined is not None:
                    return self.wrap(joined)
            twins = self._twins(func, name, args, kwargs)
            if torch.is_tensor(twins) and twins.is_floating_point() and twins.itemsize == 1:
                if self.is_constant((args, kwargs)):
                    return NotImplemented
                raise Refusal(f"rounds to {twins.dtype}, which seqx cannot write. Leave that rounding out for export")
            try:
                return self._lowered(name, args[:1], nodes, options, twins)
            except SeqxError:
                raise
            except _UNFIT:
                return NotImplemented

    def _twins(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A twin's strides can differ from those in the original, and a decomposition sees those of a fresh tensor."""
        args, kwargs = tree_map(self.real, (args, kwargs))
        if name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
            func = torch.reshape
        if name == "as_strided" and (args[0].storage_offset() or not args[0].is_contiguous()):
            if not self.decomposing:
                raise Refusal("takes as_strided of a view, which depends on its memory. Call .clone() or .contiguous()")
            args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        return func(*args, **kwargs)

    def _lowered(self, name: str, first: Any, nodes: Any, options: Any, twins: Any) -> Any:
        many = isinstance(twins, list | tuple)
        twins, source = twins if many else [twins], first[0] if first else None
        if name in ("eq", "ne", "lt", "le", "gt", "ge") and source.dtype is torch.bfloat16:  # type: ignore[union-attr]
            nodes = tree_map_only((int, float), lambda number: build.scalar(number, torch.bfloat16), nodes)
        if name in PROMOTING:
            start = PROMOTING[name]
            nodes = (*nodes[:start], *tree_map(lambda x: _promoted(x, twins[0].dtype), nodes[start:]))

        def lowered(place: int, results: Any) -> Node:
            return results[place] if many else results

        def recipe(place: int) -> Recipe:
            return lambda source: lowered(place, LOWERINGS[name](source, *nodes[1:], **options))

        results, wrapped = LOWERINGS[name](*nodes, **options), []
        for place, twin in enumerate(twins):
            aliases = name in ("view", "as_strided") or (
                torch.is_tensor(source) and _shares_memory(twin, self.real(source))
            )
            if aliases and name == "lift_fresh":
                aliases, twin = False, twin.clone()
            node = lowered(place, results) if aliases else build.cast(lowered(place, results), twin.dtype)
            wrapped.append(self.wrap(node, twin, source if aliases else None, recipe(place)))
        return wrapped if many else wrapped[0]


_PURE_NAMES = {"_index_put_impl_": "index_put", "__iand__": "__and__", "__ior__": "__or__", "zero_": "zeros_like"}
_PURE_NAMES |= {f"__i{name}__": f"__{name}__" for name in ("xor", "lshift", "rshift")}


def _is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in func.tags


def _is_along_no_axis(func: Any, args: Any) -> bool:
    """PyTorch lets a `dim` name the axis that a single number lacks."""
    if not args or not torch.is_tensor(args[0]) or args[0].dim() or func._schema.is_mutable or func.is_view:
        return False
    return any(parameter.name == "dim" for parameter in func._schema.arguments)


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _promoted(value: Any, dtype: torch.dtype) -> Any:
    return build.cast(value, dtype) if isinstance(value, Node) else value
