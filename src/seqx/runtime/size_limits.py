"""The batches and lengths that a model takes."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SizeLimits:
    """Inputs with no time axis count as one step, and inputs with no batch axis as one row."""

    min_length: int = 1  # of a whole sequence, not of a chunk
    max_length: int | None = None  # of a whole sequence, over all its chunks
    length_period: int = 1
    length_remainders: tuple[int, ...] = (0,)  # what a whole sequence's length may leave, divided by the period
    min_batch: int = 1
    max_batch: int | None = None

    @property
    def fixed_length(self) -> int | None:
        return self.max_length if self.min_length == self.max_length else None

    @property
    def fixed_batch(self) -> int | None:
        return self.max_batch if self.min_batch == self.max_batch else None

    @property
    def remainder_rule(self) -> str:
        """In words that follow "a length that is". It is empty if any remainder will do."""
        period, remainders = self.length_period, sorted(self.length_remainders)
        if len(remainders) == period:
            return ""
        if remainders == [0]:
            return f"a multiple of {period}"
        if remainders == list(range(1, period)):
            return f"not a multiple of {period}"
        is_run = len(remainders) > 2 and remainders[-1] - remainders[0] == len(remainders) - 1
        extra = f"{remainders[0]} to {remainders[-1]}" if is_run else " or ".join(map(str, remainders))
        return f"{extra} more than a multiple of {period}"

    def has_remainder(self, length: int) -> bool:
        return length % self.length_period in self.length_remainders

    def takes_length(self, length: int) -> bool:
        return self.min_length <= length <= (self.max_length or length) and self.has_remainder(length)

    def fitted_length(self, length: int) -> int:
        """The longest that it takes up to this one or, if there is none, the shortest."""
        length = min(max(length, self.min_length), self.max_length or max(length, self.min_length))
        below = max(length - (length - left) % self.length_period for left in self.length_remainders)
        above = min(length + (left - length) % self.length_period for left in self.length_remainders)
        return below if below >= self.min_length else above

    def fitted_batch(self, batch: int) -> int:
        return max(min(batch, self.max_batch or batch), self.min_batch)
