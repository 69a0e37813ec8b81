"""Conditions that the node tests, so that only the rows that pass enter the sandbox."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Condition(NamedTuple):
    """A test of one column, from `col`. A null passes only `is_null`."""

    column: str
    test: int
    values: tuple[Any, ...]


class Column:
    """Makes conditions."""

    def __init__(self, name: str) -> None:
        self._name = name

    def eq(self, value: object) -> Condition:
        return self.is_in([value])

    def ne(self, value: object) -> Condition:
        return self.is_not_in([value])

    def is_in(self, values: Iterable[object]) -> Condition:
        return Condition(self._name, 1, tuple(values))

    def is_not_in(self, values: Iterable[object]) -> Condition:
        return Condition(self._name, 2, tuple(values))

    def lt(self, value: object) -> Condition:
        return Condition(self._name, 3, (value,))

    def le(self, value: object) -> Condition:
        return Condition(self._name, 4, (value,))

    def gt(self, value: object) -> Condition:
        return Condition(self._name, 5, (value,))

    def ge(self, value: object) -> Condition:
        return Condition(self._name, 6, (value,))

    def is_null(self) -> Condition:
        return Condition(self._name, 7, ())

    def is_not_null(self) -> Condition:
        return Condition(self._name, 8, ())

    def starts_with(self, text: str) -> Condition:
        return Condition(self._name, 9, (text,))

    def ends_with(self, text: str) -> Condition:
        return Condition(self._name, 10, (text,))

    def contains(self, text: str) -> Condition:
        return Condition(self._name, 11, (text,))


def col(name: str) -> Column:
    """The column with this name, as in `orders.scan(col("total").ge(1000))`."""
    return Column(name)
