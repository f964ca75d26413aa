"""How the original is called, where it keeps state from one call to the next. Only the check needs this."""

from dataclasses import dataclass

Route = tuple[int | str, ...]


@dataclass(frozen=True)
class Join:
    """How one output of each call becomes an output of the file."""

    route: Route
    axis: int | None  # along which they are joined; with None, only the last call's counts
    is_new_axis: bool = False


@dataclass(frozen=True)
class Start:
    """A tensor that the first call is given as its state."""

    route: Route
    dtype: str
    shape: tuple[int | str, ...]
    fill: float


@dataclass(frozen=True)
class Calls:
    length: int = 1  # the steps in a call
    any_multiple: bool = False  # calls of any multiples of that length give what one long call does
    adds_time: bool = False  # the model's inputs have no time axis, and each step of the file is one call
    joins: tuple[Join, ...] = ()
    # Each argument that holds state, with the part of the last result that it takes. With None, it is updated in place.
    carried: tuple[tuple[str, Route | None], ...] = ()
    empties: tuple[tuple[str, str], ...] = ()  # those that start as an empty "dict" or "list"
    starts: tuple[Start, ...] = ()
