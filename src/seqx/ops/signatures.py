"""What each fused op takes and gives. The bridge's table, its shape checks and the kernels' arguments come from here.

An axis is a size's name, or an integer expression in C syntax over sizes and integer attributes. A name takes its
value where it first stands alone among the inputs; everywhere else it is checked. A first axis such as `*rows`
stands for any number of axes, and `rows` is then their product.
"""

from dataclasses import dataclass

DOMAIN = "seqx"
VERSION = 1
PANEL = 16  # the columns of a weight matrix that are stored side by side
CHUNK = 16  # the rows of a quantised panel that are packed together
ONNX_GATES: dict[str, tuple[int, ...]] = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2)}  # each one's place in PyTorch's order


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: str  # axes, separated by commas
    dtype: str = "float32"  # a NumPy name

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis.strip() for axis in self.shape.split(",") if axis.strip())


@dataclass(frozen=True)
class Signature:
    """One op. Every input and attribute is required."""

    name: str
    definition: str  # the onnxscript function, as `module:name` within this package
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    integers: tuple[str, ...] = ()  # attributes
    floats: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()  # conditions in C syntax, checked in order before any axis is computed
    state: str = ""  # what a file calls its states. They are the inputs named `past`, given back as `present`.
    reach: str = ""  # the size that counts the steps that each output reads, if only a few
    # The inputs that a stream keeps for every step, with their states' names. Such an op streams if its attribute
    # `causal` is set, and its input `offset` then gets the number of earlier steps.
    caches: tuple[tuple[str, str], ...] = ()

    def place(self, name: str) -> int:
        return [tensor.name for tensor in self.inputs].index(name)

    @property
    def states(self) -> dict[int, int]:
        """For each input that is a state, the output that holds its next value."""
        outputs = [tensor.name for tensor in self.outputs]
        pasts = [tensor.name for tensor in self.inputs if "past" in tensor.name]
        return {self.place(name): outputs.index(name.replace("past", "present")) for name in pasts}

    @property
    def sizes(self) -> dict[str, tuple[int, int]]:
        """For each named size, the input and the axis that give its value."""
        found: dict[str, tuple[int, int]] = {}
        for index, tensor in enumerate(self.inputs):
            for axis, text in enumerate(tensor.axes):
                name = text.removeprefix("*")
                if name.isidentifier() and name not in self.integers:
                    found.setdefault(name, (index, axis))
        return found


SELECTIVE_SCAN = Signature(
    "SelectiveScan",
    "recurrences:selective_scan",
    inputs=(
        Tensor("x", "batch, time, channels"),
        Tensor("dt", "batch, time, channels"),
        Tensor("A", "states, channels"),
        Tensor("B", "batch, time, states"),
        Tensor("C", "batch, time, states"),
        Tensor("dt_bias", "channels"),
        Tensor("skip", "channels"),
        Tensor("gate", "batch, time, channels"),
        Tensor("past", "batch, states, channels"),
    ),
    outputs=(Tensor("y", "batch, time, channels"), Tensor("present", "batch, states, channels")),
    integers=("softplus", "gated"),
    state="scan",
)

MULTI_HEAD_SCAN = Signature(
    "MultiHeadScan",
    "recurrences:multi_head_scan",
    inputs=(
        Tensor("x", "batch, time, heads, width"),
        Tensor("dt", "batch, time, heads"),
        Tensor("A", "heads"),
        Tensor("B", "batch, time, groups, states"),
        Tensor("C", "batch, time, groups, states"),
        Tensor("dt_bias", "heads"),
        Tensor("skip", "heads"),
        Tensor("gate", "batch, time, heads, width"),
        Tensor("past", "batch, heads, states, width"),
    ),
    outputs=(Tensor("y", "batch, time, heads, width"), Tensor("present", "batch, heads, states, width")),
    integers=("softplus", "gated"),
    state="scan",
    requires=("groups > 0", "heads % groups == 0"),
)

NO_FEEDBACK, ALONG_K, ALONG_B = range(3)  # where a matrix state takes back what was read of it

MATRIX_SCAN = Signature(
    "MatrixScan",
    "matrix:matrix_scan",
    inputs=(
        Tensor("q", "batch, time, groups, depth"),
        Tensor("k", "batch, time, groups, depth"),
        Tensor("v", "batch, time, heads, width"),
        Tensor("decay", "batch, time, heads, per_key ? depth : 1"),
        Tensor("write", "batch, time, heads, 1"),
        Tensor("erase", "batch, time, heads, per_value ? width : 1"),
        Tensor("a", "batch, time, groups, depth"),
        Tensor("b", "batch, time, groups, depth"),
        Tensor("past", "batch, heads, depth, width"),
    ),
    outputs=(Tensor("y", "batch, time, heads, width"), Tensor("present", "batch, heads, depth, width")),
    integers=("feedback", "per_key", "per_value", "reads_past"),
    state="matrix",
    requires=("groups > 0", "heads % groups == 0", "feedback >= 0 && feedback <= 2"),
)

LINEAR_RECURRENCE = Signature(
    "LinearRecurrence",
    "recurrences:linear_recurrence",
    inputs=(
        Tensor("a", "batch, time, channels"),
        Tensor("b", "batch, time, channels"),
        Tensor("past", "batch, channels"),
    ),
    outputs=(Tensor("h", "batch, time, channels"), Tensor("present", "batch, channels")),
    state="recurrence",
)


def _parts(name: str, shape: str) -> tuple[Tensor, Tensor]:
    return Tensor(f"{name}_real", shape), Tensor(f"{name}_imag", shape)


COMPLEX_RECURRENCE = Signature(
    "ComplexRecurrence",
    "complex_scans:complex_recurrence",
    inputs=(
        *_parts("a", "batch, time, channels"),
        *_parts("b", "batch, time, channels"),
        *_parts("past", "batch, channels"),
    ),
    outputs=(*_parts("h", "batch, time, channels"), *_parts("present", "batch, channels")),
    state="recurrence",
)

MODAL_SCAN = Signature(
    "ModalScan",
    "complex_scans:modal_scan",
    inputs=(
        Tensor("x", "batch, time, channels"),
        *_parts("rate", "modes, channels"),
        *_parts("weight", "modes, channels"),
        *_parts("past", "batch, modes, channels"),
    ),
    outputs=(Tensor("y", "batch, time, channels"), *_parts("present", "batch, modes, channels")),
    state="modes",
)


def _fourier(name: str, definition: str, inputs: tuple[str, ...], given: str, result: str) -> Signature:
    return Signature(
        name,
        f"fourier:{definition}",
        inputs=(*(Tensor(part, f"*rows, {given}") for part in inputs), Tensor("window", "size")),
        outputs=(Tensor("y", f"*rows, {result}"),),
        integers=("direct",),
        requires=("size > 0",),
    )


REAL_FFT = _fourier("RealFFT", "real_fft", ("x",), "size", "size / 2 * 2 + 2")
INVERSE_REAL_FFT = _fourier("InverseRealFFT", "inverse_real_fft", ("real", "imag"), "size / 2 + 1", "size")
COMPLEX_FFT = _fourier("ComplexFFT", "complex_fft", ("real", "imag"), "size", "2 * size")


def _panels(columns: str) -> str:
    return f"({columns} + {PANEL - 1}) / {PANEL}"


def _gated(name: str, cell: str, states: tuple[str, ...]) -> Signature:
    def by_gate(depth: str) -> str:
        return f"{_panels('hidden')}, {depth}, {len(ONNX_GATES[cell])}, {PANEL}"

    weights = [Tensor("input_weight", by_gate("depth")), Tensor("hidden_weight", by_gate("hidden"))]
    if name == "Quantized":
        weights = [
            Tensor("input_gain", "depth"),
            Tensor("input_codes", f"{by_gate('(depth + 1) / 2')}, 2", "int8"),
            Tensor("hidden_gain", "hidden"),
            Tensor("hidden_codes", f"{by_gate('(hidden + 1) / 2')}, 2", "int8"),
            Tensor("scales", by_gate("2")),
        ]
    return Signature(
        name + cell.upper(),
        f"gated:{name.lower()}_{cell}",
        inputs=(
            Tensor("x", "time, batch, depth"),
            *weights,
            Tensor("bias", by_gate("2")),
            *(Tensor(f"past{state}", "batch, hidden") for state in states),
        ),
        outputs=(Tensor("y", "time, batch, hidden"), *(Tensor(f"present{state}", "batch, hidden") for state in states)),
        integers=("hidden",),
        requires=("hidden > 0 && hidden < 2147483647",),
    )


FUSED_LSTM, QUANTIZED_LSTM = (_gated(name, "lstm", ("", "_cell")) for name in ("Fused", "Quantized"))
FUSED_GRU, QUANTIZED_GRU = (_gated(name, "gru", ("",)) for name in ("Fused", "Quantized"))


_WINDOWS = "(steps - dilation * (taps - 1) - 1 + stride) / stride"
_WINDOWS_FIT = (
    "taps > 0 && stride > 0 && dilation > 0 && (taps | stride | dilation) < 2147483647",
    "steps + stride > dilation * (taps - 1)",
)


def _convolution(name: str, *weights: Tensor) -> Signature:
    return Signature(
        f"{name}Conv",
        f"convolutions:{name.lower()}_conv",
        inputs=(Tensor("x", "*rows, steps, depth"), *weights, Tensor("bias", f"{_panels('columns')} * {PANEL}")),
        outputs=(Tensor("y", f"*rows, {_WINDOWS}, columns"),),
        integers=("columns", "taps", "stride", "dilation"),
        requires=("columns > 0 && columns < 2147483647", *_WINDOWS_FIT),
    )


DEPTHWISE_CONV = Signature(
    "DepthwiseConv",
    "convolutions:depthwise_conv",
    inputs=(Tensor("x", "*rows, steps, channels"), Tensor("weight", "taps, channels"), Tensor("bias", "channels")),
    outputs=(Tensor("y", f"*rows, {_WINDOWS}, channels"),),
    integers=("taps", "stride", "dilation"),
    requires=_WINDOWS_FIT,
)
DENSE_CONV = _convolution("Dense", Tensor("weight", f"{_panels('columns')}, taps, depth, {PANEL}"))
QUANTIZED_CONV = _convolution(
    "Quantized",
    Tensor("gain", "depth"),
    Tensor("codes", f"{_panels('columns')}, taps, (depth + 1) / 2, {PANEL}, 2", "int8"),
    Tensor("scales", f"{_panels('columns')} * {PANEL}"),
)

CAUSAL_CONV = Signature(
    "CausalConv",
    "layers:causal_conv",
    inputs=(
        Tensor("x", "batch, time, channels"),
        Tensor("weight", "taps, channels"),
        Tensor("bias", "channels"),
        Tensor("past", "batch, taps - 1, channels"),
    ),
    outputs=(Tensor("y", "batch, time, channels"), Tensor("present", "batch, taps - 1, channels")),
    integers=("silu",),
    requires=("taps > 0",),
    state="conv",
    reach="taps",
)

_PART_SIZES = tuple(f"{size}{part}" for part in "123" for size in ("heads", "width"))

SPLIT_CONV = Signature(
    "SplitConv",
    "layers:split_conv",
    inputs=CAUSAL_CONV.inputs,
    outputs=(*(Tensor(f"y{n}", f"batch, time, heads{n}, width{n}") for n in "123"), CAUSAL_CONV.outputs[1]),
    integers=("silu", *_PART_SIZES),
    requires=(
        "taps > 0",
        *(f"{size} > 0 && {size} < 1073741824" for size in _PART_SIZES),
        "heads1 * width1 + heads2 * width2 + heads3 * width3 == channels",
    ),
    state="conv",
    reach="taps",
)

RMS_NORM = Signature(
    "RMSNorm",
    "layers:rms_norm",
    inputs=(Tensor("x", "*rows, channels"), Tensor("weight", "channels")),
    outputs=(Tensor("y", "*rows, channels"),),
    floats=("epsilon",),
)

SILU, SIGMOID = 1, 2  # a gate's `activation`
GATE_FIRST, GATE_LAST = 1, 2  # its `gating`: before or after the norm

GATE = Signature(
    "Gate",
    "gate:gate",
    inputs=(
        Tensor("x", "*rows, channels"),
        Tensor("gate", "*rows, channels"),
        Tensor("weight", "group ? channels : 1"),
    ),
    outputs=(Tensor("y", "*rows, channels"),),
    integers=("activation", "gating", "group"),
    floats=("epsilon",),
    requires=(
        "activation >= 0 && activation <= 2 && gating >= 0 && gating <= 2",
        "group > 0 ? channels % group == 0 : group == 0 && gating > 0",
    ),
)

ELU = Signature(
    "Elu", "layers:elu", (Tensor("x", "*rows, channels"),), (Tensor("y", "*rows, channels"),), floats=("alpha",)
)

GEOMETRIC_ATTENTION = Signature(
    "GeometricAttention",
    "geometric:geometric_attention",
    inputs=(
        Tensor("q", "batch, queries, heads, depth"),
        Tensor("k", "batch, keys, heads, depth"),
        Tensor("v", "batch, keys, heads, width"),
        Tensor("start", "batch", "int64"),
        Tensor("offset", "batch", "int64"),
        Tensor("bias", "biased ? batch : 1, biased ? queries : 1, biased ? heads : 1, 2"),
    ),
    outputs=(Tensor("out", "batch, queries, heads, width"),),
    integers=("order", "causal", "normalize", "mask_self", "biased"),
    floats=("scale",),
    caches=(("k", "keys"), ("v", "values")),
    requires=("order >= 0 && order <= 2",),
)

GEOMETRIC_WEIGHTS = Signature(
    "GeometricWeights",
    "geometric:geometric_weights",
    inputs=(Tensor("logits", "batch, heads, queries, keys"),),
    outputs=(Tensor("weights", "batch, heads, queries, keys"),),
    integers=("order", "normalize"),
    requires=("order >= 0 && order <= 2",),
)


def _softmax(name: str, cache: str, condition: str) -> Signature:
    angles = "turned ? batch : 1, turned ? queries : 1, turned ? turned : 1"
    return Signature(
        name,
        "softmax:softmax_attention",
        inputs=(
            Tensor("q", "batch, queries, heads * depth"),
            Tensor("k", "batch, keys, groups * depth"),
            Tensor("v", "batch, keys, groups * width"),
            Tensor("gains", "2, normalize ? depth : 1"),
            Tensor("cos", angles),
            Tensor("sin", angles),
            Tensor("bias", "bias_rows, bias_heads, bias_queries, bias_keys"),
            Tensor("sinks", "sunk ? heads : 1"),
            Tensor("positions", "cached ? batch : 1, cached ? queries : 1", "int64"),
            Tensor("past_keys", "caches, groups, capacity, depth", cache),
            Tensor("past_values", "caches, groups, capacity, width", cache),
        ),
        outputs=(
            Tensor("out", "batch, queries, heads * width"),
            Tensor("peaks", "batch, queries, heads"),
            Tensor("present_keys", "caches, groups, capacity, depth", cache),
            Tensor("present_values", "caches, groups, capacity, width", cache),
        ),
        integers=(
            *("heads", "groups", "depth", "width", "normalize", "turned", "interleaved"),
            *("causal", "window", "cached", "cache_type", "capped", "biased", "sunk", "guarded", "rounded"),
        ),
        floats=("epsilon", "scale", "cap", "fill"),
        requires=(
            condition,
            "heads > 0 && groups > 0 && depth > 0 && width > 0 && (heads | depth | width) < 1048576",
            "heads % groups == 0",
            "turned >= 0 && turned <= depth && turned % 2 == 0",
            "window >= 0 && window < 2147483647 && (causal || !window)",
            "queries == keys || !(causal || turned)",
            "!cached || (causal && caches == batch)",
            "biased >= 0 && biased <= 2",
            "!biased || bias_rows == 1 || bias_rows == batch",
            "!biased || bias_heads == 1 || bias_heads == heads",
            "!biased || bias_queries == 1 || bias_queries == queries",
            "!biased || bias_keys == (cached ? capacity : keys)",
        ),
    )


SOFTMAX_ATTENTION = _softmax("SoftmaxAttention", "float32", "cache_type == 1")
HALF_CACHE_ATTENTION = _softmax("HalfCacheAttention", "float16", "cache_type == 10 && cached")


def _codes(of: str = "") -> Tensor:
    return Tensor(f"{of}codes", f"{of}panels, {of}chunks, {of}bits / 2, {PANEL}, 4", "uint8")


def _codes_fit(of: str = "", depth: str = "depth") -> tuple[str, ...]:
    return (
        f"{of}bits == 4 || {of}bits == 6 || {of}bits == 8",
        f"{of}block == 16 || {of}block == 32 || {of}block == 64 || {of}block == 128",
        f"{of}chunks <= 4096 && {of}chunks * {CHUNK} % {of}block == 0",  # deeper sums could overflow 32 bits
        f"{depth} > 0 && {depth} <= {of}chunks * {CHUNK}",
    )


def _projection(of: str = "", depth: str = "depth") -> tuple[Tensor, ...]:
    return Tensor(f"{of}gain", depth), _codes(of), Tensor(f"{of}scales", f"{of}panels * {PANEL}")


QUANTIZED_LINEAR = Signature(
    "QuantizedLinear",
    "quantized:quantized_linear",
    inputs=(
        Tensor("x", "*rows, depth"),
        *_projection(),
        Tensor("bias", f"biased ? panels * {PANEL} : 1"),
        Tensor("residual", "*rows, added ? first : depth"),
    ),
    outputs=(Tensor("y1", "*rows, first"), Tensor("y2", "*rows, second"), Tensor("y3", "*rows, third")),
    integers=("bits", "block", "first", "second", "third", "normalize", "biased", "added"),
    floats=("epsilon",),
    requires=(
        *_codes_fit(),
        "first > 0 && second >= 0 && third >= 0 && (first | second | third) < 2147483647",
        f"{_panels('first')} + {_panels('second')} + {_panels('third')} == panels",
    ),
)

QUANTIZED_GATED_LINEAR = Signature(
    "QuantizedGatedLinear",
    "gated_linear:quantized_gated_linear",
    inputs=(
        *GATE.inputs,
        *_projection(depth="channels"),
        Tensor("bias", f"biased ? panels * {PANEL} : 1"),
        Tensor("residual", "*rows, added ? columns : channels"),
    ),
    outputs=(Tensor("y", "*rows, columns"),),
    integers=(*GATE.integers, "bits", "block", "columns", "biased", "added"),
    floats=GATE.floats,
    requires=(
        *GATE.requires,
        *_codes_fit(depth="channels"),
        f"columns > 0 && columns < 2147483647 && {_panels('columns')} == panels",
    ),
)

QUANTIZED_EMBEDDING = Signature(
    "QuantizedEmbedding",
    "quantized:quantized_embedding",
    inputs=(Tensor("ids", "*rows", "int64"), Tensor("scales", "*rows"), Tensor("gain", "depth"), _codes()),
    outputs=(Tensor("y", "*rows, depth"),),
    integers=("bits", "block", "count"),
    requires=(*_codes_fit(), f"count >= 0 && count <= panels * {PANEL}"),
)

QUANTIZED_EXPERTS = Signature(
    "QuantizedExperts",
    "quantized:quantized_experts",
    inputs=(
        Tensor("x", "*rows, depth"),
        Tensor("ids", "*rows", "int64"),
        *(Tensor(tensor.name, f"experts, {tensor.shape}", tensor.dtype) for tensor in _projection()),
    ),
    outputs=(Tensor("y", "*rows, columns"),),
    integers=("bits", "block", "columns"),
    requires=(*_codes_fit(), "experts > 0 && columns > 0 && columns < 2147483647", f"{_panels('columns')} == panels"),
)

_MAMBA_DEPTHS = {"in_": "depth", "x_": "channels", "dt_": "rank", "out_": "channels"}  # of each projection

QUANTIZED_MAMBA = Signature(
    "QuantizedMamba",
    "mamba:quantized_mamba",
    inputs=(
        Tensor("x", "batch, time, depth"),
        *(tensor for of, depth in _MAMBA_DEPTHS.items() for tensor in _projection(of, depth)),
        Tensor("conv_weight", "taps, channels"),
        Tensor("conv_bias", "channels"),
        Tensor("A", "states, channels"),
        Tensor("dt_bias", "channels"),
        Tensor("skip", "channels"),
        Tensor("conv_past", "batch, taps - 1, channels"),
        Tensor("scan_past", "batch, states, channels"),
    ),
    outputs=(
        Tensor("y", "batch, time, depth"),
        Tensor("conv_present", "batch, taps - 1, channels"),
        Tensor("scan_present", "batch, states, channels"),
    ),
    integers=(
        *("depth", "channels", "rank", "states"),
        *(f"{of}{key}" for of in _MAMBA_DEPTHS for key in ("bits", "block")),
    ),
    floats=("epsilon",),
    requires=(
        *(condition for of, depth in _MAMBA_DEPTHS.items() for condition in _codes_fit(of, depth)),
        "taps > 0 && states > 0 && states < 2147483647",
        f"in_panels == {_panels('channels')} * 2",
        f"x_panels == {_panels('rank')} + {_panels('states')} * 2",
        f"dt_panels == {_panels('channels')}",
        f"out_panels == {_panels('depth')}",
    ),
)

SIGNATURES = {
    signature.name: signature
    for signature in (
        SELECTIVE_SCAN,
        MULTI_HEAD_SCAN,
        MATRIX_SCAN,
        LINEAR_RECURRENCE,
        COMPLEX_RECURRENCE,
        MODAL_SCAN,
        REAL_FFT,
        INVERSE_REAL_FFT,
        COMPLEX_FFT,
        FUSED_LSTM,
        FUSED_GRU,
        QUANTIZED_LSTM,
        QUANTIZED_GRU,
        DENSE_CONV,
        DEPTHWISE_CONV,
        QUANTIZED_CONV,
        CAUSAL_CONV,
        SPLIT_CONV,
        RMS_NORM,
        ELU,
        GATE,
        GEOMETRIC_ATTENTION,
        GEOMETRIC_WEIGHTS,
        SOFTMAX_ATTENTION,
        HALF_CACHE_ATTENTION,
        QUANTIZED_LINEAR,
        QUANTIZED_GATED_LINEAR,
        QUANTIZED_EMBEDDING,
        QUANTIZED_EXPERTS,
        QUANTIZED_MAMBA,
    )
}
