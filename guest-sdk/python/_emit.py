"""Gathers the rows that a job emits into typed columns."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from ._cells import BYTES, DECIMAL, DIGITS_MAX, FLOAT, INT, NAMES, NULL, TEXT, Type, as_float, code_of, scale_of
from ._host import Host
from .errors import Refused

BATCH_ROWS = 2048
BATCH_CHARACTERS = 1 << 20
# The places of a decimal column that is not declared, unless a value needs more.
SCALE_DEFAULT = 9


class Emitter:
    def __init__(self, host: Host, declared: Mapping[str, Type]) -> None:
        self._host = host
        self._declared = declared
        self._names = tuple(declared)
        self._rows: list[tuple[Any, ...]] = []

    def add(self, row: Mapping[str, Any]) -> None:
        if tuple(row) == self._names:
            self._rows.append(tuple(row.values()))
        else:
            self._names = self._names or tuple(row)
            if row.keys() != set(self._names):
                raise Refused(
                    f"its rows have the columns ({', '.join(self._names)}), but it emitted ({', '.join(row)})"
                )
            self._rows.append(tuple(row[name] for name in self._names))
        if len(self._rows) >= BATCH_ROWS:
            self.flush()

    def flush(self) -> None:
        rows, self._rows = self._rows, []
        if rows:
            self._send(rows)

    def _send(self, rows: list[tuple[Any, ...]]) -> None:
        columns = [list(column) for column in zip(*rows, strict=True)]
        types = [self._settle(name, column) for name, column in zip(self._names, columns, strict=True)]
        texts = (column for column, ty in zip(columns, types, strict=True) if ty.code in (TEXT, BYTES))
        if len(rows) > 1 and sum(sum(map(len, filter(None, column))) for column in texts) > BATCH_CHARACTERS:
            self._send(rows[: len(rows) // 2])
            self._send(rows[len(rows) // 2 :])
        else:
            self._host.emit(list(self._names), [(code, precision, scale) for code, precision, scale in types], columns)

    def _settle(self, name: str, column: list[Any]) -> Type:
        """The type of these values, whose ints become floats if need be. The node fits it to a declared one."""
        codes = {code_of(kind) for kind in set(map(type, column))} - {NULL}
        if INT in codes and (FLOAT in codes or self._declared.get(name) == Type(FLOAT)):
            column[:] = map(as_float, column)
            codes = {code_of(kind) for kind in set(map(type, column))} - {NULL}
        if codes == {INT} and not all(-(2**63) <= value < 2**63 for value in filter(None, column)):
            return Type(DECIMAL, DIGITS_MAX, 0)
        if codes - {INT} == {DECIMAL}:
            least = self._declared[name].scale if name in self._declared else SCALE_DEFAULT
            scale = max([least, *(scale_of(value) for value in column if isinstance(value, Decimal))])
            if scale > DIGITS_MAX:
                raise Refused(f"the emitted column `{name}` has a decimal of {scale} places; round it")
            return Type(DECIMAL, DIGITS_MAX, scale)
        if len(codes) > 1:
            raise Refused(f"the emitted column `{name}` mixes {' and '.join(NAMES[code] for code in sorted(codes))}")
        return Type(codes.pop() if codes else TEXT)
