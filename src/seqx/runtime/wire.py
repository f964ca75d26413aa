"""Enough of protobuf's wire format to look into an ONNX file without the onnx package or a copy of its weights."""

from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

Data = bytes | mmap

_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    first: int  # where its key starts
    start: int  # where its value starts
    end: int


class CutShort(ValueError):
    """A field runs past the end of its message."""


def fields(data: Data, within: Field | None = None) -> Iterator[Field]:
    """The fields of the outermost message, or of the one inside a field. Raises ValueError if it is malformed."""
    at, end = (within.start, within.end) if within else (0, len(data))
    while at < end:
        first = at
        key, start = _varint(data, at, end)
        number, kind = divmod(key, 8)
        if kind == _DELIMITED:
            size, start = _varint(data, start, end)
            at = start + size
        elif kind == _VARINT:
            _, at = _varint(data, start, end)
        elif kind in _FIXED_WIDTHS:
            at = start + _FIXED_WIDTHS[kind]
        else:
            raise ValueError(f"unknown wire type {kind}")
        if number == 0:
            raise ValueError("field number 0")
        if at > end:
            raise CutShort
        yield Field(number, first, start, at)


def values(data: Data, within: Field | None, number: int) -> list[bytes]:
    """Every value of one string or message field."""
    return [data[field.start : field.end] for field in fields(data, within) if field.number == number]


def integers(data: bytes) -> list[int]:
    """The signed numbers in the values of a repeated field, put end to end."""
    found, at = [], 0
    while at < len(data):
        value, at = _varint(data, at, len(data))
        found.append(value - (value >> 63 << 64))
    return found


def delimited(number: int, value: bytes) -> bytes:
    """Encode one string or message field."""
    return header(number, len(value)) + value


def header(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a string or message field."""
    return _encode_varint(number * 8 + _DELIMITED) + _encode_varint(size)


def integer(number: int, value: int) -> bytes:
    """Encode one field that holds a number of at least 0."""
    return _encode_varint(number * 8 + _VARINT) + _encode_varint(value)


def _varint(data: Data, at: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            raise CutShort
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("overlong number")


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
