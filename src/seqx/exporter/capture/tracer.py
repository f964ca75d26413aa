"""What is known while a model is traced: the node of each tensor, and where the model is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from seqx.errors import ExportError
from seqx.exporter.capture.decisions import clamped_to
from seqx.exporter.capture.ledger import Call, Ledger
from seqx.exporter.capture.location import Site, user_line, user_site
from seqx.exporter.capture.loops.record import Loop
from seqx.exporter.capture.sizes import SYMBOLIC, Sizes
from seqx.exporter.capture.tensors import Cell, Refusal, Traced, Uncertain, write_through
from seqx.exporter.ir import build
from seqx.exporter.ir.dims import SizeMismatch
from seqx.exporter.ir.node import Node, Origin, coming_from

READS_A_VALUE = (
    "needs a tensor's value as a plain Python number (for NumPy, a list, a size or an option), which a graph cannot "
    "follow. Compute it with tensor operations"
)
KEEPS_STATE = (
    "writes into a parameter or buffer, so its result depends on earlier calls. "
    "Keep the state in a local variable, or pass it in and return it"
)


@contextmanager
def _lazy_signs() -> Iterator[None]:
    """`conj` only marks a tensor, and within a dispatch mode PyTorch would not look at that mark."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        yield


class Tracer(TorchDispatchMode):
    """One that `guesses` takes values from twins, and any operation at all. It serves only to find limits."""

    def __init__(self, sizes: Sizes, guesses: bool = False) -> None:
        super().__init__()
        self.sizes, self.guesses, self.ledger = sizes, guesses, Ledger()
        self.doubts: dict[Site, str] = {}  # why the few steps that were run may not stand for all
        self.clamps: dict[Call, set[tuple[Node, float, float]]] = {}  # each operand, with the range that is let through
        self.modules = [""]  # the path of each module being run, outermost first
        self.loops: list[Loop] = []
        self.loop: Loop | None = None  # the one that is running
        self.rows: Loop | None = None  # the loop over the batch that is running, inside that one or around it
        self.error: ExportError | None = None  # kept, in case the model catches it
        self.obstacles: list[str] | None = None  # if it is to go on past refusals

    @property
    def running(self) -> list[Loop]:
        return [loop for loop in (self.loop, self.rows) if loop]

    def origin(self, call: str) -> Origin:
        return Origin(self.modules[-1], user_line(), call, self.ledger.running.rstrip("_"))

    def note_clamp(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name == self.ledger.running and (ends := clamped_to(op := name.rstrip("_"), args, kwargs)):
            with self.building(name):
                self.clamps.setdefault(Call(user_site(), op), set()).add((self.read(args[0]), *ends))

    def doubt(self, what: str) -> None:
        self.doubts.setdefault(user_site(), f"{self.origin('')} {what}.")

    def refuse(self, what: str, where: object = None) -> NoReturn:
        self.error = self.error or ExportError(f"{where or self.origin('')} {what}.")
        raise self.error

    def goes_past(self, refusal: ExportError) -> bool:
        if self.obstacles is not None:
            self.obstacles.append(str(refusal))
            self.error = None
        return self.obstacles is not None

    @contextmanager
    def building(self, call: str) -> Iterator[None]:
        """For making nodes and real tensors, unseen by the tracer."""
        with _disable_current_modes(), torch._C.DisableTorchFunction(), _lazy_signs(), coming_from(self.origin(call)):
            try:
                yield
            except Refusal as refusal:
                self.refuse(str(refusal))
            except SizeMismatch as mismatch:
                self.sizes.mismatch(mismatch.args, self.origin(call))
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
        for loop in self.running:
            loop.touched.append(tensor)
        return tensor

    def read(self, tensor: torch.Tensor) -> Node:
        if not isinstance(tensor, Traced):
            return self.contents(Cell(build.constant(tensor)))
        node = self.contents(tensor.cell)
        return tensor.recipe(node) if tensor.recipe else node

    def contents(self, cell: Cell) -> Node:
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
        value = write_through(self.contents(cell), tensor.recipe, value) if tensor.recipe else value
        self.store(cell, value, tensor.twin)
        for double in cell.doubles:
            self.store(double, build.variable(double.node.shape, double.node.dtype, Uncertain(self.origin(""))))

    def store(self, cell: Cell, value: Node, twin: torch.Tensor | None = None) -> None:
        """`twin` is the part of the cell's twin that is about to be written."""
        cell.node, cell.written_in = value, self.loop and self.loop.now
        for loop in self.running:
            loop.touched.append(cell)

    def rebind(self, tensor: torch.Tensor, alias: torch.Tensor) -> torch.Tensor:
        """The object `tensor` becomes the alias, which was just made, as after `unsqueeze_` or a new `.data`."""
        if not isinstance(tensor, Traced):
            self.refuse(KEEPS_STATE)
        for loop in self.running:  # the step has noted the alias, and the tensor is about to take its place
            loop.touched[-1] = tensor
        vars(tensor).update(vars(alias))
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(tensor, alias)  # type: ignore[attr-defined]
        return tensor

    def size(self, value: Any) -> Any:
        """For a bound of a slice or a range, where the model may give what it read from a tensor."""
        return value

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
