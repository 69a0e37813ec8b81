"""The node's functions, through the WIT."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

from componentize_py_types import Err
from wit_world.imports import context, data, output, types

from .._host import Columns, Page
from ..errors import AlreadyExists, Error, NotFound, Refused
from . import columns as layouts

T = TypeVar("T")
_ERRORS = {1: NotFound, 2: AlreadyExists, 3: Refused}
_ANY_TYPE = types.ColumnType(0, 0, 0)
_AFFINITY = 2


def _call(function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except Err as failure:
        error = failure.value
    raise _ERRORS.get(error.code, Error)(error.message)


def _page(batch: types.Batch) -> Page:
    return list(map(layouts.read, batch.columns)), batch.rest


class Node:
    def open(self, name: str, columns: list[str]) -> int:
        # The bindings would trap.
        if not all(isinstance(text, str) for text in (name, *columns)):
            raise Refused("the name of a cache or a column is a str")
        return _call(data.open, name, [types.Field(column, _ANY_TYPE, 0) for column in columns])

    def describe(self, cache: int) -> list[tuple[str, int, bool]]:
        return [(it.name, it.ty.code, bool(it.marks & _AFFINITY)) for it in _call(data.describe, cache)]

    def count(self, cache: int) -> int:
        return _call(data.count, cache)

    def get(self, cache: int, key: bytes) -> bytes:
        return _call(data.get, cache, key)

    def scan(self, cache: int, conditions: list[tuple[str, int, bytes]], grouped: bool) -> Page:
        return _page(_call(data.scan_where, cache, [data.Condition(*it) for it in conditions], grouped))

    def sql(self, query: str, parameters: bytes) -> tuple[list[str], Page]:
        columns, first = _call(data.sql, str(query), parameters)
        return [column.name for column in columns], _page(first)

    def next(self, cursor: int) -> Page:
        return _page(_call(data.next, cursor))

    def close(self, cursor: int) -> None:
        data.close(cursor)

    def put(self, cache: int, row: bytes) -> None:
        _call(data.put, cache, b"", row)

    def insert(self, cache: int, row: bytes) -> None:
        _call(data.insert, cache, b"", row)

    def delete(self, cache: int, key: bytes) -> bool:
        return _call(data.delete, cache, key)

    def emit(self, names: list[str], types: list[tuple[int, int, int]], columns: Columns) -> None:
        output.emit(list(map(str, names)), list(map(layouts.write, types, columns)))

    def affinity_keys(self) -> bytes:
        return context.affinity_keys()

    def partitions(self) -> list[int]:
        return context.partitions()

    def node(self) -> str:
        return context.node()


class Log(io.TextIOBase):
    """Standard output and error. WASI's streams would cost the instance its place among the warm."""

    def __init__(self) -> None:
        self._begun = ""

    def write(self, text: str) -> int:
        *lines, self._begun = (self._begun + text).split("\n")
        for line in lines:
            context.log(line.encode(errors="replace").decode())
        return len(text)

    def end_line(self) -> None:
        if self._begun:
            self.write("\n")
