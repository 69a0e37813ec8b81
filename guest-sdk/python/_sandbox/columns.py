"""The WIT's columns, to and from lists of Python's values."""

from datetime import date
from itertools import accumulate, pairwise, repeat
from typing import Any, cast
from uuid import UUID

from wit_world.imports import types

from .._cells import (
    BOOL,
    BYTES,
    DATE,
    DECIMAL,
    EPOCH,
    EPOCH_DAY,
    FLOAT,
    MICROSECOND,
    TEXT,
    TIMESTAMP,
    UNIQUE,
    WIDE,
    mantissa,
    micros,
)

_HALF = 2**64
_UUID_ZERO = 2**127


def read(column: types.Column) -> list[Any]:
    code, layout = column.ty.code, column.values
    values: list[Any]
    if isinstance(layout, types.Values_Text | types.Values_Bytes):
        values = _spans(*layout.value)
    elif isinstance(layout, types.Values_Ints128):
        halves = iter(layout.value)
        values = [((high ^ _HALF >> 1) << 64 | low) - _UUID_ZERO for low, high in zip(halves, halves, strict=True)]
    else:
        values = cast(list[Any], layout.value)
    if code == DECIMAL:
        values = list(map(WIDE.scaleb, values, repeat(WIDE.create_decimal(-column.ty.scale))))
    elif code == DATE:
        values = list(map(date.fromordinal, map(EPOCH_DAY.__add__, values)))
    elif code == TIMESTAMP:
        values = list(map(EPOCH.__add__, map(MICROSECOND.__mul__, values)))
    elif code == UNIQUE:
        values = [UUID(int=rank + _UUID_ZERO) for rank in values]
    for at, byte in enumerate(column.nulls):
        while byte:
            values[8 * at + (byte & -byte).bit_length() - 1] = None
            byte &= byte - 1
    return values


def _spans(offsets: list[int], data: str | bytes) -> list[Any]:
    if isinstance(data, bytes) or data.isascii():
        return [data[start:end] for start, end in pairwise(offsets)]
    encoded = data.encode()
    return [encoded[start:end].decode() for start, end in pairwise(offsets)]


def write(ty: tuple[int, int, int], values: list[Any]) -> types.Column:
    """`ty` is that of every value but the nulls. A decimal has the most digits."""
    nulls = sum(1 << at for at, value in enumerate(values) if value is None)
    return types.Column(
        types.ColumnType(*ty), nulls.to_bytes((nulls.bit_length() + 7) // 8, "little"), _layout(ty, values)
    )


def _layout(ty: tuple[int, int, int], values: list[Any]) -> types.Values:
    code, _, scale = ty
    if code in (TEXT, BYTES):
        cells = [(value or "").encode() for value in values] if code == TEXT else [value or b"" for value in values]
        offsets, data = list(accumulate(map(len, cells), initial=0)), b"".join(cells)
        return types.Values_Text((offsets, data.decode())) if code == TEXT else types.Values_Bytes((offsets, data))
    if code == BOOL:
        return types.Values_Bools(list(map(bool, values)))
    if code == FLOAT:
        return types.Values_Floats([0.0 if value is None else value for value in values])
    if code == DATE:
        return types.Values_Ints32([value.toordinal() - EPOCH_DAY if value else 0 for value in values])
    if code == TIMESTAMP:
        return types.Values_Ints64([micros(value) if value else 0 for value in values])
    if code == DECIMAL:
        return _wide([mantissa(value or 0, scale) for value in values])
    if code == UNIQUE:
        return _wide([value.int - _UUID_ZERO if value else 0 for value in values])
    return types.Values_Ints64([value or 0 for value in values])


def _wide(numbers: list[int]) -> types.Values:
    return types.Values_Ints128([half % _HALF for number in numbers for half in (number, number >> 64)])
