"""The Program op, as its kernel sees it. No file holds one, so it has no definition: see `seqx.runtime.programs`.

After these two inputs it takes any number of float tensors, and it gives any number. `table` describes those.
"""

from seqx.ops.signatures import Signature, Tensor

PROGRAM = Signature(
    "Program",
    "",
    inputs=(Tensor("code", "words", "int32"), Tensor("constants", "values")),
    outputs=(Tensor("table", "1", "int64"),),
)
