"""Python's values as the WIT's numbers, and as its `cells`."""

import decimal
import re
import struct
from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from .errors import Refused

NULL, BOOL, INT, FLOAT, DECIMAL, TEXT, BYTES, DATE, TIMESTAMP, UNIQUE = range(10)
DIGITS_MAX = 38
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EPOCH_DAY = EPOCH.toordinal()
MICROSECOND = timedelta(microseconds=1)
# Any sum or product of two stored decimals is exact in it. Python's own 28 digits would round them.
WIDE = decimal.Context(prec=2 * DIGITS_MAX + 2, rounding=decimal.ROUND_HALF_UP)

# A subclass before its base.
_CODES: dict[type, int] = {
    type(None): NULL,
    bool: BOOL,
    int: INT,
    float: FLOAT,
    Decimal: DECIMAL,
    str: TEXT,
    bytes: BYTES,
    bytearray: BYTES,
    datetime: TIMESTAMP,
    date: DATE,
    UUID: UNIQUE,
}
NAMES = ("null", "bool", "int", "float", "decimal", "text", "bytes", "date", "timestamp", "uuid")
_WIDTHS = {NULL: 0, BOOL: 1, INT: 8, FLOAT: 8, DECIMAL: 17, DATE: 4, TIMESTAMP: 8, UNIQUE: 16}


class Type(NamedTuple):
    """A column's type."""

    code: int
    precision: int = 0
    scale: int = 0


def parse_type(text: str) -> Type:
    if found := re.fullmatch(r"decimal\((\d\d?), ?(\d\d?)\)", text):
        return Type(DECIMAL, int(found[1]), int(found[2]))
    if text not in NAMES or NAMES.index(text) in (NULL, DECIMAL):
        raise Refused(
            f"{text!r} is not a type; use bool, int, float, decimal(p,s), text, bytes, date, timestamp or uuid"
        )
    return Type(NAMES.index(text))


def code_of(kind: type) -> int:
    code = _CODES.get(kind)
    if code is None:
        code = next((code for base, code in _CODES.items() if issubclass(kind, base)), None)
    if code is None:
        raise Refused(
            f"no column holds a {kind.__name__}; use bool, int, float, Decimal, str, bytes, date, datetime or UUID"
        )
    return code


def scale_of(value: Decimal) -> int:
    """The fewest places that hold it."""
    if not value.is_finite():
        raise Refused(f"{value} is not a number that a decimal column holds")
    _, digits, exponent = value.as_tuple()
    zeros = len(digits) - len(bytes(digits).rstrip(b"\0"))
    return max(0, -int(exponent) - zeros) if value else 0


def mantissa(value: Decimal | int, scale: int) -> int:
    """Its digits at a scale that holds it."""
    if scale > DIGITS_MAX or (value and Decimal(value).adjusted() + scale >= DIGITS_MAX):
        raise Refused(f"{value} has more than the {DIGITS_MAX} digits of a decimal; round it")
    return int(WIDE.scaleb(value, scale))


def micros(value: datetime) -> int:
    if value.utcoffset() is None:
        raise Refused(f"{value} has no time zone; give it one, such as datetime.UTC")
    return (value - EPOCH) // MICROSECOND


def as_float(value: object) -> object:
    """For a column of floats: an int becomes one if that loses nothing."""
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


def encode(values: Iterable[Any]) -> bytes:
    return b"".join(map(_encode, values))


def _encode(value: Any) -> bytes:
    code = code_of(type(value))
    if code == INT and -(2**63) <= value < 2**63:
        return struct.pack("<Bq", INT, value)
    if code in (INT, DECIMAL):
        scale = scale_of(Decimal(value))
        return bytes((DECIMAL, min(scale, 255))) + mantissa(value, scale).to_bytes(16, "little", signed=True)
    if code in (TEXT, BYTES):
        data: bytes = value.encode() if code == TEXT else value
        return struct.pack("<BI", code, len(data)) + data
    if code == FLOAT:
        return struct.pack("<Bd", code, value)
    if code == DATE:
        return struct.pack("<Bi", code, value.toordinal() - EPOCH_DAY)
    if code == TIMESTAMP:
        return struct.pack("<Bq", code, micros(value))
    if code == UNIQUE:
        return bytes((code, *value.bytes))
    return bytes((code, value) if code == BOOL else (code,))


def decode(cells: bytes) -> list[Any]:
    values, at = [], 0
    while at < len(cells):
        code, start = cells[at], at + 1
        if code in (TEXT, BYTES):
            start += 4
            at = start + int.from_bytes(cells[start - 4 : start], "little")
        else:
            at = start + _WIDTHS[code]
        values.append(_decode(code, cells[start:at]))
    return values


def _decode(code: int, data: bytes) -> Any:
    if code in (TEXT, BYTES):
        return data.decode() if code == TEXT else data
    if code == DECIMAL:
        return WIDE.scaleb(int.from_bytes(data[1:], "little", signed=True), -data[0])
    if code == FLOAT:
        return struct.unpack("<d", data)[0]
    if code == UNIQUE:
        return UUID(bytes=data)
    number = int.from_bytes(data, "little", signed=True)
    if code == DATE:
        return date.fromordinal(EPOCH_DAY + number)
    if code == TIMESTAMP:
        return EPOCH + number * MICROSECOND
    return number if code == INT else bool(number) if code == BOOL else None
