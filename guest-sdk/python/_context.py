"""The rows in a job's scope."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import Any

from ._cells import FLOAT, as_float, decode, encode
from ._emit import Emitter
from ._filter import Condition
from ._host import Columns, Host, Page
from .errors import Refused

Row = dict[str, Any]


class Cache:
    """A cache's rows in the job's scope. A key is one value, or a tuple with a value for each key column."""

    def __init__(self, host: Host, name: str, columns: Sequence[str] | None) -> None:
        self._host = host
        self._name = name
        self._handle = host.open(name, list(columns or ()))
        described = host.describe(self._handle)
        self._floats = {column.lower() for column, code, _ in described if code == FLOAT}
        self._affinity = next((column for column, _, places in described if places), None)
        self.columns = list(columns or (column for column, _, _ in described))

    def count(self) -> int:
        return self._host.count(self._handle)

    def get(self, key: object) -> Row | None:
        """The row with this key, if there is one. A key outside the scope is refused."""
        cells = self._host.get(self._handle, _key(key))
        return dict(zip(self.columns, decode(cells), strict=True)) if cells else None

    def scan(self, *conditions: Condition) -> Iterator[Row]:
        """Each row that passes all the conditions, in no order."""
        return _rows(self.columns, self._scan(conditions, grouped=False))

    def batches(self, *conditions: Condition) -> Iterator[dict[str, list[Any]]]:
        """The same rows as a list for each column, some at a time. This is several times faster."""
        return (dict(zip(self.columns, columns, strict=True)) for columns in self._scan(conditions, grouped=False))

    def by_affinity(self, *conditions: Condition) -> Iterator[tuple[Any, list[Row]]]:
        """Each affinity key, with all its rows that pass."""
        wanted = (self._affinity or "").lower()
        name = next((column for column in self.columns if column.lower() == wanted), None)
        if name is None:
            raise Refused(f"open `{self._name}` with its affinity column to go through it by that")
        groups = groupby(_rows(self.columns, self._scan(conditions, grouped=True)), itemgetter(name))
        return ((key, list(rows)) for key, rows in groups)

    def _scan(self, conditions: Sequence[Condition], grouped: bool) -> Iterator[Columns]:
        tests = [(name, test, encode(self._fit(name, it) for it in values)) for name, test, values in conditions]
        return _pages(self._host, self._host.scan(self._handle, tests, grouped))

    def _fit(self, column: str, value: object) -> object:
        return as_float(value) if column.lower() in self._floats else value


class WritableCache(Cache):
    """A cache as a writer has it. A write sets the columns that the row names, and leaves the others as they are."""

    def put(self, row: Mapping[str, Any]) -> None:
        self._host.put(*self._packed(row))

    def insert(self, row: Mapping[str, Any]) -> None:
        """As `put`, but raises `AlreadyExists` if the key does."""
        self._host.insert(*self._packed(row))

    def delete(self, key: object) -> bool:
        """Tells whether there was such a row."""
        return self._host.delete(self._handle, _key(key))

    def _packed(self, row: Mapping[str, Any]) -> tuple[int, bytes]:
        return self._host.open(self._name, list(row)), encode(map(self._fit, row, row.values()))


class Context:
    """What a job that only reads is given."""

    def __init__(self, host: Host, emitter: Emitter) -> None:
        self._host = host
        self._emitter = emitter

    def cache(self, name: str, columns: Sequence[str] | None = None) -> Cache:
        """Opens a cache of the job's group, or a replicated one. Only these columns enter the sandbox."""
        return Cache(self._host, name, columns)

    def sql(self, query: str, *parameters: object) -> list[Row]:
        """Runs a statement over the scope, with values for `$1`, `$2` and so on."""
        names, first = self._host.sql(query, encode(parameters))
        return list(_rows([name or "count" for name in names], _pages(self._host, first)))

    def emit(self, row: Mapping[str, Any]) -> None:
        """Streams a row to the caller. All of a call's rows have the same columns."""
        self._emitter.add(row)

    @property
    def affinity_keys(self) -> list[Any]:
        """The affinity keys that are the scope. There are none if it is whole partitions."""
        return decode(self._host.affinity_keys())

    @property
    def affinity_key(self) -> Any:
        """The one affinity key that is the scope."""
        keys = self.affinity_keys
        if len(keys) != 1:
            raise Refused(f"it takes one affinity key, but was called with {len(keys)}")
        return keys[0]

    @property
    def partitions(self) -> list[int]:
        return self._host.partitions()

    @property
    def node(self) -> str:
        return self._host.node()


class Transaction(Context):
    """What a writer is given. Its writes are committed as one when it returns, and dropped if it raises."""

    def cache(self, name: str, columns: Sequence[str] | None = None) -> WritableCache:
        return WritableCache(self._host, name, columns)


def _key(key: object) -> bytes:
    return encode(key if isinstance(key, tuple) else (key,))


def _pages(host: Host, page: Page) -> Iterator[Columns]:
    columns, rest = page
    try:
        while True:
            if columns[0]:
                yield columns
            if not rest:
                return
            cursor, rest = rest, 0
            columns, rest = host.next(cursor)
    finally:
        if rest:
            host.close(rest)


def _rows(names: list[str], pages: Iterator[Columns]) -> Iterator[Row]:
    def of_page(columns: Columns) -> list[Row]:
        # A column at a time, which takes half as long as making each row from its pairs.
        rows = list(map(dict.copy, repeat(dict.fromkeys(names), len(columns[0]))))
        for name, column in zip(names, columns, strict=True):
            for row, value in zip(rows, column, strict=True):
                row[name] = value
        return rows

    return chain.from_iterable(map(of_page, pages))
