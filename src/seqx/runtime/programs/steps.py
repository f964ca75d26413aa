"""Instructions before they are encoded: on buffers that have no place yet, and with any number of axes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from seqx.runtime.programs.instructions import Op
from seqx.runtime.programs.tensors import Tensor, merged


@dataclass(eq=False)
class Step:
    op: Op
    operands: list[Tensor]  # the result first, and all of one shape
    kept: int = 0  # how many of the last axes have a meaning of their own, and so cannot be merged
    name: str = ""  # of the graph's value, for LOAD and STORE; of the rows, for a reduction over them
    count: int = 1  # of a LOOP
    body: list["Step"] = field(default_factory=list)

    @property
    def written(self) -> list[Tensor]:
        return [] if self.op is Op.STORE else self.operands[:1]

    @property
    def read(self) -> list[Tensor]:
        return self.operands if self.op is Op.STORE else self.operands[1:]

    def is_flat(self) -> bool:
        """Whether it is element-wise, over a single run of each operand but the constants."""
        varying = [x for x in self.operands if not x.is_constant]
        return self.op < Op.COPY and all(
            steps in ([], [1]) for steps in merged(varying[0].shape, *(x.strides for x in varying))[1]
        )


def walk(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from walk(step.body)
