"""The JSON manifest that says how to drive an exported file."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from seqx.errors import InputError
from seqx.runtime.calls import Calls
from seqx.runtime.chat_settings import ChatSettings
from seqx.runtime.records import from_plain, to_plain
from seqx.runtime.size_limits import SizeLimits

METADATA_KEY = "seqx"
FORMAT_VERSION = 2
BATCH, TIME, CAPACITY = "batch", "time", "capacity"
POSITION = "position"  # the state that counts each row's steps
LENGTH = "length"  # the state of a file with a hop that holds each row's whole length, or NO_END until that is known
NO_END = 2**44
DTYPES = frozenset(
    ["bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
)

Shape = tuple[int | str, ...]
Route = tuple[int | str, ...]


@dataclass(frozen=True)
class Input:
    """One of the model's own inputs."""

    name: str
    dtype: str  # a NumPy name
    shape: Shape  # sizes, BATCH and TIME; symbolic even in a step file, whose graph fixes them
    route: Route  # the argument of `forward`, then the keys that lead to this tensor inside it
    vocabulary: int | None = None  # set where the values index a table: ids 0 to vocabulary - 1 are valid
    sampler: dict[str, Any] = field(default_factory=dict)  # how `check` draws fresh values
    id_range: tuple[int, int] | None = None  # set where other values can be valid too: the least and the greatest
    is_complex: bool = False  # to the model. The last axis then holds the real part and the imaginary one.

    @property
    def bounds(self) -> tuple[int, int] | None:
        """The least and the greatest value that a driver may pass, if there are such."""
        return self.id_range or (None if self.vocabulary is None else (0, self.vocabulary - 1))


@dataclass(frozen=True)
class Output:
    """One of the model's own outputs. With no TIME in its shape, it describes the sequence so far."""

    name: str
    dtype: str
    shape: Shape  # another string is a formula in BATCH and TIME, such as "time + 3"
    route: Route  # the keys that lead to this tensor inside the result of `forward`
    logits: bool = False  # scores over the last axis, so KL and top-1 agreement apply
    last_of: int | None = None  # the axis on which only the original's last step is kept, with size 1
    rate: tuple[int, int] = (1, 1)  # so many steps of it, for so many of the inputs
    delay: int = 0  # the steps that the graph gives before the first one that counts
    lengths: tuple[int, ...] = ()  # in a file with a hop: its length for each remainder, less that of the whole hops


@dataclass(frozen=True)
class State:
    """A value carried between chunks, as the input `past.NAME` and the output `present.NAME`."""

    name: str
    dtype: str
    shape: Shape  # BATCH first. CAPACITY marks a cache, which must have room for every step seen so far.
    initial: float | tuple[float, ...] = 0  # one value for all elements, or one row's elements in C order
    in_place: bool = False  # a cache: past and present may be one buffer, kernels or not
    cache_axis: int = 1  # of a cache's slots. Step p lies in slot p % capacity.
    window: int | None = None  # if set, this minus 1 earlier steps and the chunk are all that the cache must hold

    @property
    def past(self) -> str:
        return f"past.{self.name}"

    @property
    def present(self) -> str:
        return f"present.{self.name}"


@dataclass(frozen=True)
class Tap:
    """A value in the graph that equals a module's (first) output, for finding where a mismatch begins."""

    module: str
    call: int  # which call of the module, from 0
    value: str
    shape: Shape


@dataclass(frozen=True)
class Head:
    """The last nodes before some logits, which treat each step alone and feed nothing else."""

    output: str
    input: str  # the value in the graph that it reads, as other nodes may too
    first: str  # the value that its first node gives


@dataclass(frozen=True)
class Manifest(SizeLimits):
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    states: tuple[State, ...] = ()
    streamable: bool = True  # chunks equal one pass; a model with no memory streams with no states
    no_stream_reason: str = ""
    step_batch: int | None = None  # set in a step file: its graph takes exactly this batch and one step
    hop: int | None = None  # set where the model changes its rate or looks ahead: a call takes a multiple of it
    lead: int = 0  # the steps that go before a sequence's first, to fill its first hop
    first_calls: tuple[int, ...] = ()  # how many hops each of the first calls must take
    hop_slots: int = 1  # the most slots of a cache that one hop fills
    context: int | None = None  # the longest reach of a convolution or shift, so that probes can cover it
    taps: tuple[Tap, ...] = ()  # in the order in which the modules return
    fused: tuple[str, ...] = ()  # one line for each fused op: "layers.0.ssm: SelectiveScan"
    unfused: tuple[str, ...] = ()  # one line for each loop that stayed a Scan, with the reason
    notes: tuple[str, ...] = ()  # what the user must be told: substitutions, limits and their causes
    adjustments: tuple[str, ...] = ()  # the ways in which the original is corrected before a comparison
    fixed_arguments: tuple[tuple[Route, Any], ...] = ()  # the arguments of `forward` that are not tensors
    calls: Calls | None = None  # set where the original keeps state from one call to the next
    sample_rate: int | None = None  # of the waveform that the model takes, in hertz, if that is known
    end_tokens: tuple[int, ...] = ()  # the ids at which generation stops
    chat: ChatSettings | None = None  # set where the model came with a chat template
    cases: tuple[dict[str, Any], ...] = ()  # recorded parity cases
    tolerance: float | None = None  # set where the export was given one; it replaces the check's default
    quantization: dict[str, Any] | None = None  # at least mode, metric ("kl" or "relative") and budget
    heads: tuple[Head, ...] | None = None  # None where they were not recorded
    weights_hash: str = ""  # SHA-256 of the graph and all its weights, which ties a saved stream to them
    format_version: int = 1  # the oldest that can describe the file

    def has_axis(self, name: str) -> bool:
        return any(name in spec.shape for spec in self.inputs)

    def fitted_batch(self, batch: int) -> int:
        return self.step_batch or super().fitted_batch(batch)

    def per_hop(self, spec: Input | Output) -> int:
        """Its steps in each hop. With no hop, each step is one."""
        more, fewer = spec.rate if isinstance(spec, Output) else (1, 1)
        return (self.hop or 1) * more // fewer

    def call_shape(self, spec: Input | Output, batch: int, hops: int = 1) -> tuple[int, ...]:
        return concrete(spec.shape, batch, hops * self.per_hop(spec))

    def to_json(self) -> str:
        return json.dumps(to_plain(asdict(self)), separators=(",", ":"), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Manifest":
        """Read a manifest. Unknown keys are skipped: only a change that old readers must not ignore is a new format."""
        try:
            plain = json.loads(text)
            version = plain.get("format_version") if isinstance(plain, dict) else None
            if type(version) is not int or version < 1:
                raise ValueError("it has no format version")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"The manifest has format {version}, and this seqx reads formats up to {FORMAT_VERSION}. "
                    "Upgrade seqx."
                )
            manifest: Manifest = from_plain(cls, plain, "manifest")
            _validate(manifest)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The manifest is damaged: {error}. Export the model again.") from error
        return manifest


def concrete(shape: Shape, batch: int, length: int = 1, capacity: int = 0) -> tuple[int, ...]:
    """A shape with its named axes filled in."""
    sizes = {BATCH: batch, TIME: length, CAPACITY: capacity}
    return tuple(sizes[size] if isinstance(size, str) else size for size in shape)


def _validate(manifest: Manifest) -> None:
    if not manifest.inputs or not manifest.outputs:
        raise ValueError("it lists no inputs or no outputs")
    for group in (manifest.inputs, manifest.outputs, manifest.states):
        if len({spec.name for spec in group}) < len(group):
            raise ValueError("a name is listed twice")
        for spec in group:
            if spec.dtype not in DTYPES:
                raise ValueError(f"{spec.name} has the unknown type {spec.dtype!r}")
            if any(isinstance(size, int) and size < 0 for size in spec.shape):
                raise ValueError(f"{spec.name} has a negative size")
    for state in manifest.states:
        _validate_state(state)
    for name in ("step_batch", "min_length", "max_length", "length_period", "min_batch", "max_batch", "sample_rate"):
        limit = getattr(manifest, name)
        if limit is not None and limit < 1:
            raise ValueError(f"{name} is {limit}")
    if manifest.calls and manifest.calls.length < 1:
        raise ValueError(f"the length of a call is {manifest.calls.length}")
    _validate_hop(manifest)
    remainders = manifest.length_remainders
    if not remainders or not all(0 <= left < manifest.length_period for left in remainders):
        raise ValueError(f"length_remainders is {list(remainders)}")
    if manifest.tolerance is not None and not 0 < manifest.tolerance < 1:
        raise ValueError(f"tolerance is {manifest.tolerance}")
    if (quantization := manifest.quantization) is not None:
        budget = quantization.get("budget")
        if quantization.get("metric") not in ("kl", "relative") or not isinstance(budget, int | float) or budget <= 0:
            raise ValueError("quantization needs a metric (kl or relative) and a positive budget")


def _validate_hop(manifest: Manifest) -> None:
    hop = 1 if manifest.hop is None else manifest.hop
    if not 0 <= manifest.lead < hop or min((*manifest.first_calls, manifest.hop_slots)) < 1:
        raise ValueError(f"its hop is {hop}, its lead {manifest.lead} and first_calls {list(manifest.first_calls)}")
    if manifest.hop and LENGTH not in (state.name for state in manifest.states):
        raise ValueError(f"it has a hop, and no state {LENGTH}")
    for spec in manifest.outputs:
        fits = spec.shape.count(TIME) == 1 and len(spec.lengths) == hop if manifest.hop else spec.rate == (1, 1)
        if not fits or min(spec.rate) < 1 or hop % spec.rate[1] or spec.delay < 0:
            raise ValueError(f"the rate, delay and lengths of {spec.name} do not fit the hop")


def _validate_state(state: State) -> None:
    named = [(axis, size) for axis, size in enumerate(state.shape) if isinstance(size, str)]
    if named not in ([(0, BATCH)], [(0, BATCH), (state.cache_axis, CAPACITY)]):
        raise ValueError(f"the state {state.name} has the shape {list(state.shape)}")
    if state.in_place and not 0 < state.cache_axis < len(state.shape):
        raise ValueError(f"the cache {state.name} has no axis {state.cache_axis}")
    if state.window is not None and state.window < 1:
        raise ValueError(f"the cache {state.name} has a window of {state.window}")
    if isinstance(state.initial, tuple) and len(state.initial) != math.prod(concrete(state.shape, batch=1)):
        raise ValueError(f"the initial value of {state.name} does not fit its shape")
