"""A user's own geometric attention: its weighting, and its `seq_start`."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqx.idioms.corrections import EMPTY_ROWS, EPSILON, ROWS_ALONE, gives_seq_start, run_rows_alone
from seqx.idioms.replacements.entry import (
    Candidate,
    Meaning,
    Probe,
    Replacement,
    noise,
)
from seqx.models import geometric
from seqx.models.geometric import weigh  # by this name, which capture points at the fused op


def for_seq_start(candidate: Candidate) -> Iterator[Replacement]:
    if "geometric" in candidate.name and "seq_start" in _parameters(candidate):
        note = "`seq_start` applies to each batch row; `{name}` is checked on rows run alone."
        yield Replacement(run_rows_alone(candidate.function), None, gives_seq_start, note, ROWS_ALONE)


def for_weighting(candidate: Candidate) -> Iterator[Replacement]:
    if _parameters(candidate)[1:] == ["normalize"]:
        signature = inspect.signature(candidate.function)
        note = "A query with every key masked gives zeros; `{name}` is checked with such rows zeroed."
        for order, clears in itertools.product(range(len(geometric.ORDERS)), (False, True)):
            meaning = weighting(order, bool(signature.parameters["normalize"].default), clears)
            yield Replacement(_plain_weighting(signature, order, clears), meaning, note=note, correction=EMPTY_ROWS)


def weighting(order: int, normalizes: bool, clears: bool = False) -> Meaning:
    """One that `clears` gives 0 for each weight that a NaN logit reaches."""
    short, long = partial(_short_weightings, order, normalizes, clears), partial(_long_weightings, order)
    return Meaning(short, long, 1025, (-2, -1), _guards_arithmetic)


def _weights(logits: Tensor, order: int, normalize: bool, clears: bool) -> Tensor:
    weights = weigh(logits, order, normalize)
    return weights.masked_fill(weights.isnan(), 0.0) if clears else weights


def _parameters(candidate: Candidate) -> list[str]:
    """Empty unless it is the user's, and ran."""
    is_users = candidate.ran and candidate.function.__globals__ is not vars(geometric)
    return list(inspect.signature(candidate.function).parameters) if is_users else []


def _plain_weighting(signature: inspect.Signature, order: int, clears: bool) -> Callable[..., Tensor]:
    def plain(*args: Any, **kwargs: Any) -> Tensor:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        logits, normalize = call.arguments.values()
        return _weights(logits, order, bool(normalize), clears)

    return plain


def _short_weightings(order: int, default: bool, clears: bool, length: int) -> Iterator[Probe]:
    def weighed(logits: Tensor, floor: float, **flag: bool) -> Probe:
        return Probe((logits,), flag, _weights(logits, order, flag.get("normalize", default), clears), floor)

    length = min(length, 5)  # some take a step for each pair of keys
    square = 2 * noise(2, 3, length, length)
    wide = 2 * noise(1, 2, 2, length + 2)
    masked = wide.masked_fill(torch.eye(2, length + 2, dtype=torch.bool), -math.inf)
    yield weighed(square, 2e-6)
    yield weighed(masked, 2e-6, normalize=True)
    yield weighed(wide / 4 - 11, 2e-6, normalize=True)
    yield weighed(wide * 40, 2e-6, normalize=False)
    yield weighed(-8 - 6 * wide.abs(), 3 * EPSILON, normalize=False)
    for special, normalize in itertools.product((math.nan, math.inf), (False, True)):
        # One row for each place of the special logit, and one with no other.
        places = torch.cat([torch.eye(length + 2, dtype=torch.bool), torch.ones(1, length + 2, dtype=torch.bool)])
        yield weighed(wide[:, :1].masked_fill(places[:, None, None], special), 2e-6, normalize=normalize)
    yield Probe((torch.full_like(wide, -math.inf),), {"normalize": True})


def _long_weightings(order: int, length: int) -> Iterator[Probe]:
    for shape in ((length, length), (2, length * length // 8)):
        logits = noise(1, 1, *shape) / 2 - math.log(shape[1])
        yield Probe((logits,), {"normalize": False}, weigh(logits, order, False), 0.01 / shape[1])


def _guards_arithmetic(op: str, threshold: Any) -> bool:
    """What a `nan_to_num` does shows on the logits that are not finite, if it ever meets a NaN."""
    return op == "nan_to_num" or 0 < abs(threshold or 0) <= EPSILON
