"""Turns each PyTorch operation into nodes as it is called. In-place writes become new values of a cell."""

from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map, tree_map_only

from seqx.exporter.capture.decompositions import DECOMPOSITIONS
from seqx.exporter.capture.ledger import VALUE_READERS
from seqx.exporter.capture.loops.joins import join_steps
from seqx.exporter.capture.lowerings import LOWERINGS, PROMOTING
from seqx.exporter.capture.tensors import Recipe, Refusal
from seqx.exporter.capture.tracer import READS_A_VALUE, Tracer
from seqx.exporter.ir import build
from seqx.exporter.ir.node import Node


class Dispatcher(Tracer):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        self.sizes.read_guards()
        if func.namespace not in ("aten", "prims"):
            return self._unknown(func, args, kwargs)
        if name in DECOMPOSITIONS and "out" not in kwargs:
            with self:
                result = DECOMPOSITIONS[name](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func._schema.is_mutable:
            return self._mutate(func, name, args, kwargs)
        if name in LOWERINGS:
            with self.building(name):
                return self._lower(func, name, args, kwargs)
        if name not in VALUE_READERS:
            with self:
                result = func.decompose(*args, **kwargs)
                if result is NotImplemented and func in decomposition_table and not self._is_random(func):
                    result = decomposition_table[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return self._unknown(func, args, kwargs)

    @staticmethod
    def _is_random(func: Any) -> bool:
        return torch.Tag.nondeterministic_seeded in func.tags

    def _unknown(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Any operation on weights alone is simply run."""
        name = func.overloadpacket.__name__
        with self.building(name):
            if self._is_random(func):
                raise Refusal(f"draws random numbers ({name}) even in evaluation mode. Pass them in as an input")
            if self.guesses and name not in VALUE_READERS and not self.is_constant((args, kwargs)):
                return self._shaped_like(func, args, kwargs)
            known = self.is_constant((args, kwargs)) or (self.guesses and name in VALUE_READERS)
            if func._schema.is_mutable or not known:
                raise Refusal(READS_A_VALUE if name in VALUE_READERS else f"calls {func}, which seqx cannot translate")
            result = func(*tree_map(self.real, args), **tree_map(self.real, kwargs))
            return tree_map(lambda x: self.wrap(build.constant(x.clone()), x) if torch.is_tensor(x) else x, result)

    def _shaped_like(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Results of the right sizes, whose values are unknown."""

        def unknown(fake: Any, twin: Any) -> Any:
            if not torch.is_tensor(twin):
                return twin
            return self.wrap(build.variable(tuple(map(self.sizes.formula, fake.shape)), twin.dtype), twin)

        twins = func(*tree_map(self.real, args), **tree_map(self.real, kwargs))
        with FakeTensorMode(shape_env=self.sizes.env), enable_python_dispatcher():
            args, kwargs = tree_map_only(torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), (args, kwargs))
            fakes = func(*args, **kwargs)
        return tree_map(unknown, fakes, twins)

    def _mutate(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        target = kwargs.pop("out", args[0])
        pure = getattr(torch.ops.aten, _PURE_NAMES.get(name, name.removesuffix("_")), None)
        if pure is None or name in ("resize_", "resize_as_", "set_") or not isinstance(target, torch.Tensor):
            self.refuse(f"calls {func}, which seqx cannot follow in place. Use the form that returns a new tensor")
        with self:
            value = pure(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            return self.rebind(target, value)
        with self.building(name):
            self.write(target, build.cast(self.read(value), target.dtype))
            self.real(target).copy_(value.twin)
        return target

    def _lower(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        nodes, options = tree_map(self.symbolic, (args, kwargs))
        if name in ("stack", "cat") and self.loops:
            joined = join_steps(nodes[0], [*nodes[1:], options.get("dim", 0)][0], name == "stack", self.loop)
            if joined is not None:
                return self.wrap(joined)
        if name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
            func = torch.reshape  # a twin's strides can differ from those in the original
        twins = func(*tree_map(self.real, args), **tree_map(self.real, kwargs))
        many = isinstance(twins, list | tuple)
        twins = twins if many else [twins]
        if twins and twins[0].is_complex():
            raise Refusal("computes with complex numbers, which ONNX lacks. Keep the real and imaginary parts apart")
        if name in ("eq", "ne", "lt", "le", "gt", "ge") and args[0].dtype is torch.bfloat16:
            nodes = tree_map_only((int, float), lambda number: build.scalar(number, torch.bfloat16), nodes)
        if name in PROMOTING:
            first = PROMOTING[name]
            nodes = (*nodes[:first], *tree_map(lambda x: _promoted(x, twins[0].dtype), nodes[first:]))

        def lowered(place: int, results: Any) -> Node:
            return results[place] if many else results

        def recipe(place: int) -> Recipe:
            return lambda source: lowered(place, LOWERINGS[name](source, *nodes[1:], **options))

        results, wrapped = LOWERINGS[name](*nodes, **options), []
        for place, twin in enumerate(twins):
            aliases = name == "view" or (torch.is_tensor(args[0]) and _shares_memory(twin, self.real(args[0])))
            if aliases and name == "lift_fresh":
                aliases, twin = False, twin.clone()
            node = lowered(place, results) if aliases else build.cast(lowered(place, results), twin.dtype)
            wrapped.append(self.wrap(node, twin, args[0] if aliases else None, recipe(place)))
        return wrapped if many else wrapped[0]


_PURE_NAMES = {"_index_put_impl_": "index_put", "__iand__": "__and__", "__ior__": "__or__", "zero_": "zeros_like"}


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _promoted(value: Any, dtype: torch.dtype) -> Any:
    return build.cast(value, dtype) if isinstance(value, Node) else value
