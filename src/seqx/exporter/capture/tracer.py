"""Turns each PyTorch operation into nodes as it is called. In-place writes become new values of a cell."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from seqx.errors import ExportError
from seqx.exporter.capture.decompositions import DECOMPOSITIONS
from seqx.exporter.capture.ledger import VALUE_READERS, Ledger
from seqx.exporter.capture.location import Site, user_line, user_site
from seqx.exporter.capture.loops.record import Loop, join_steps
from seqx.exporter.capture.lowerings import LOWERINGS, PROMOTING
from seqx.exporter.capture.sizes import SYMBOLIC, Sizes
from seqx.exporter.capture.tensors import Cell, Recipe, Refusal, Traced, write_through
from seqx.exporter.ir import build
from seqx.exporter.ir.dims import SizeMismatch
from seqx.exporter.ir.node import Node, Origin, coming_from

READS_A_VALUE = (
    "needs the value of a tensor or of the step index in Python (`if`, `.item()`, NumPy), which a graph cannot "
    "follow. Keep it in tensors: for a branch, write `torch.where(condition, a, b)`"
)


class Tracer(TorchDispatchMode):
    """One that `guesses` takes values from twins, and any operation at all. It serves only to find limits."""

    def __init__(self, sizes: Sizes, guesses: bool = False) -> None:
        super().__init__()
        self.sizes, self.guesses, self.ledger = sizes, guesses, Ledger()
        self.doubts: dict[Site, str] = {}  # why the few steps that were run may not stand for all
        self.modules = [""]  # the path of each module being run, outermost first
        self.loops: list[Loop] = []
        self.loop: Loop | None = None  # the one that is running
        self.error: ExportError | None = None  # kept, in case the model catches it

    def origin(self, call: str) -> Origin:
        return Origin(self.modules[-1], user_line(), call, self.ledger.running.rstrip("_"))

    def doubt(self, what: str) -> None:
        self.doubts.setdefault(user_site(), f"{self.origin('')} {what}.")

    def refuse(self, what: str) -> NoReturn:
        self.error = self.error or ExportError(f"{self.origin('')} {what}.")
        raise self.error

    @contextmanager
    def building(self, call: str) -> Iterator[None]:
        """For making nodes and real tensors, unseen by the tracer."""
        with _disable_current_modes(), torch._C.DisableTorchFunction(), coming_from(self.origin(call)):
            try:
                yield
            except Refusal as refusal:
                self.refuse(str(refusal))
            except SizeMismatch as mismatch:
                self.sizes.limits()  # a size that was fixed earlier is the likelier cause
                sizes = " and ".join(map(str, mismatch.args))
                self.refuse(f"combines sizes {sizes}, which agree only for this example, as when an axis is misplaced")

    def wrap(self, node: Node, twin: torch.Tensor | None = None, view_of: Any = None, recipe: Any = None) -> Traced:
        """A tensor for the node; with `view_of`, one that is the recipe applied to that tensor."""
        shape = [self.sizes.hint(size) for size in node.shape]
        twin = torch.zeros(shape, dtype=node.dtype) if twin is None else twin
        if list(twin.shape) != shape:
            raise Refusal(f"gives shape {list(twin.shape)}, where seqx expects {shape}; this use is not supported")
        tensor = Traced([self.sizes.symint(size) for size in node.shape], twin)
        if isinstance(view_of, Traced):
            earlier = view_of.recipe
            tensor.cell, tensor.recipe = view_of.cell, recipe if earlier is None else lambda x: recipe(earlier(x))
        else:
            tensor.cell, tensor.recipe = Cell(node, self.loop and self.loop.now), None
            tensor.cell.frozen = "" if view_of is None else KEEPS_STATE
        if self.loop:
            self.loop.touched.append(tensor)
        return tensor

    def read(self, tensor: torch.Tensor) -> Node:
        if not isinstance(tensor, Traced):
            return self._contents(Cell(build.constant(tensor)))
        node = self._contents(tensor.cell)
        return tensor.recipe(node) if tensor.recipe else node

    def _contents(self, cell: Cell) -> Node:
        node = cell.node
        if cell.written_in:
            loop, step = cell.written_in
            node = loop.value_of(cell, step)
            if loop is self.loop:
                return node
        return self.loop.capture(node) if self.loop else node

    def write(self, tensor: torch.Tensor, value: Node) -> None:
        if not isinstance(tensor, Traced) or tensor.cell.frozen:
            raise Refusal(tensor.cell.frozen if isinstance(tensor, Traced) else KEEPS_STATE)
        cell = tensor.cell
        cell.node = write_through(self._contents(cell), tensor.recipe, value) if tensor.recipe else value
        cell.written_in = self.loop and self.loop.now
        if self.loop:
            self.loop.touched.append(cell)

    def real(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return value.node.hint
        return value.twin if isinstance(value, Traced) else value

    def symbolic(self, value: Any) -> Any:
        return self.read(value) if isinstance(value, torch.Tensor) else self.sizes.formula(value)

    def is_constant(self, values: Any) -> bool:
        return all(
            self.read(value).is_constant if isinstance(value, Traced) else not isinstance(value, SYMBOLIC)
            for value in tree_leaves(values)
        )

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
        if pure is None or torch.Tag.inplace_view in func.tags or not isinstance(target, torch.Tensor):
            self.refuse(f"calls {func}, which changes a tensor's shape in place. Use the form that returns a new one")
        with self:
            value = pure(*args, **kwargs)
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
        if twins and (twins[0].is_complex() or twins[0].dtype is torch.bfloat16):
            raise Refusal(f"computes in {twins[0].dtype}, which ONNX Runtime's CPU kernels lack. Use float32")
        if name in PROMOTING:
            first = PROMOTING[name]
            nodes = (*nodes[:first], *tree_map(lambda x: _promoted(x, twins[0].dtype), nodes[first:]))

        def lowered(place: int, results: Any) -> Node:
            return build.cast(results[place] if many else results, twins[place].dtype)

        def recipe(place: int) -> Recipe:
            return lambda source: lowered(place, LOWERINGS[name](source, *nodes[1:], **options))

        results, wrapped = LOWERINGS[name](*nodes, **options), []
        for place, twin in enumerate(twins):
            aliases = name == "view" or (torch.is_tensor(args[0]) and _shares_memory(twin, self.real(args[0])))
            if aliases and name == "lift_fresh":
                aliases, twin = False, twin.clone()
            wrapped.append(self.wrap(lowered(place, results), twin, args[0] if aliases else None, recipe(place)))
        return wrapped if many else wrapped[0]


_PURE_NAMES = {"_index_put_impl_": "index_put", "__iand__": "__and__", "__ior__": "__or__", "zero_": "zeros_like"}
KEEPS_STATE = (
    "writes into a parameter or buffer, so its result depends on earlier calls. "
    "Keep the state in a local variable, or pass it in and return it"
)


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _promoted(value: Any, dtype: torch.dtype) -> Any:
    return build.cast(value, dtype) if isinstance(value, Node) else value
