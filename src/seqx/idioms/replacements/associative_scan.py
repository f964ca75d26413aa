"""`associative_scan(operator, (a, b))`, as JAX has it, where the operator joins two steps of `h = a * h + b`."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from seqx.idioms.replacements.entry import Candidate, Meaning, Probe, Replacement
from seqx.idioms.replacements.linear_scan import LINEAR_SCAN

_AXES = (0, 1, 2)
_POLYNOMIAL = {"add", "mul", "addcmul"}


def for_associative_scan(candidate: Candidate) -> Iterator[Replacement]:
    if "associative_scan" not in candidate.name or not candidate.ran:
        return
    signature = inspect.signature(candidate.function)
    axis = next((name for name in ("axis", "dim") if name in signature.parameters), "")
    names = list(signature.parameters)[2:]
    if len(signature.parameters) < 2 or not set(names) <= {axis, "reverse"}:
        return

    def read(args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Any]]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        operator, pair = list(bound.arguments.values())[:2]
        return operator, pair, {name: bound.arguments[name] for name in names}

    def plain(*args: Any, **kwargs: Any) -> Any:
        _, pair, options = read(args, kwargs)
        return type(pair)(_scanned(pair[0], pair[1], options.get(axis, 0), options.get("reverse", False)))

    def probes(make: Callable[[int], Any], settings: Any, length: int) -> Iterator[Probe]:
        for probe, (along, reverse) in product(make(length), settings):
            laid = partial(_laid, axis=along, reverse=reverse)
            options = {name: along if name == axis else reverse for name in names}
            a, b = probe.arguments
            yield Probe((_composed, (laid(a), laid(b))), options, (laid(a.cumprod(1)), laid(probe.expected)))

    def as_probed(args: Any, kwargs: Any) -> Probe | None:
        operator, pair, options = read(args, kwargs)
        along = options.get(axis, 0)
        is_pair = type(pair) in (tuple, list) and len(pair) == 2 and all(map(torch.is_tensor, pair))
        if not is_pair or along not in _AXES or pair[0].dim() != pair[1].dim() or not _composes(operator, pair):
            return None
        return Probe((_composed, tuple(x.narrow(along, 0, min(x.shape[along], 9)) for x in pair)), options)

    def blanks(length: int) -> Any:
        return _composed, (torch.empty(length, 1, device="meta"),) * 2, *(0 for _ in names)

    settings = list(product(_AXES if axis else [0], (False, True) if "reverse" in names else [False]))
    short = partial(probes, LINEAR_SCAN.short_probes, settings)
    long = partial(probes, LINEAR_SCAN.long_probes, dict.fromkeys([settings[0], settings[-1]]))
    yield Replacement(plain, Meaning(short, long, LINEAR_SCAN.longest, (), blanks=blanks, as_probed=as_probed))


def _scanned(a: Tensor, b: Tensor, axis: int, reverse: bool) -> list[Tensor]:
    a, b = (a.flip(axis), b.flip(axis)) if reverse else (a, b)
    state, states = torch.zeros_like(a.select(axis, 0) * b.select(axis, 0)), []
    for t in range(b.shape[axis]):
        state = a.select(axis, t) * state + b.select(axis, t)
        states.append(state)
    return [x.flip(axis) if reverse else x for x in (a.cumprod(axis), torch.stack(states, axis))]


def _laid(x: Tensor, axis: int, reverse: bool) -> Tensor:
    """From time on axis 1."""
    return (x.flip(1) if reverse else x).movedim(1, axis)


def _composed(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    return second[0] * first[0], second[0] * first[1] + second[1]


def _composes(operator: Callable[..., Any], pair: Any) -> bool:
    """An operator of sums and products is a polynomial, which its values at many points in general position settle."""
    draw = np.random.default_rng(0).standard_normal  # PyTorch's generators cannot be used under vmap
    steps = [type(pair)(torch.from_numpy(draw(x.shape)).to(x.dtype) for x in pair) for _ in range(2)]
    with _Calls() as calls:
        try:
            got = list(operator(*steps))
        except Exception:  # it is for other values
            return False
    wanted = _composed(*steps)
    if len(got) != 2 or not calls.names <= _POLYNOMIAL:
        return False
    return all(x.shape == y.shape and torch.allclose(x, y, 1e-6, 1e-6) for x, y in zip(got, wanted, strict=True))


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_number = not all(map(torch.is_tensor, args)) or any(value != 1 for value in (kwargs or {}).values())
        self.names.add("a number" if has_number else func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))
