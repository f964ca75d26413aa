"""Every fused op with each setting of its attributes, and small awkward sizes for it."""

import itertools

from seqx.ops import SIGNATURES

SIZES = {
    "SelectiveScan": {"batch": 2, "time": 19, "channels": 37, "states": 5},
    "MultiHeadScan": {"batch": 2, "time": 19, "heads": 6, "width": 21, "groups": 2, "states": 5},
    "MatrixScan": {"batch": 2, "time": 19, "heads": 6, "width": 21, "groups": 2, "depth": 5},
    "LinearRecurrence": {"batch": 2, "time": 19, "channels": 37},
    "ComplexRecurrence": {"batch": 2, "time": 19, "channels": 37},
    "ModalScan": {"batch": 2, "time": 19, "channels": 37, "modes": 5},
    "CausalConv": {"batch": 2, "time": 19, "channels": 37, "taps": 4},
    "RMSNorm": {"rows": 5, "channels": 37},
    "Elu": {"rows": 5, "channels": 37},
    "GeometricAttention": {"batch": 2, "queries": 19, "keys": 23, "heads": 3, "depth": 20, "width": 7},
    "GeometricWeights": {"batch": 2, "heads": 3, "queries": 19, "keys": 23},
}
FLOATS = {"alpha": 0.7, "epsilon": 1e-5, "scale": 0.25}


def each_setting(name):
    signature = SIGNATURES[name]
    choices = [range(3 if key in ("order", "feedback") else 2) for key in signature.integers]
    floats = {key: FLOATS[key] for key in signature.floats}
    return [dict(zip(signature.integers, values, strict=True)) | floats for values in itertools.product(*choices)]
