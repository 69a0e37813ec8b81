"""What calls give, beside plain values and tables."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

if TYPE_CHECKING:
    from ._native import Table

T = TypeVar("T")
Row = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    """Whether a write's condition held, which is also its truth. If not, `row` is the row as it was found."""

    applied: bool
    row: Row | None

    def __bool__(self) -> bool:
        return self.applied


class _Buffered(Generic[T]):
    def __init__(self, source: Any) -> None:
        self._source = source
        self._items: deque[T] = deque()

    def _take(self) -> bool:
        piece = self._source.take()
        self._items.extend(piece or ())
        return piece is not None


class Stream(_Buffered[T]):
    """Items as they arrive. They are all there only if it ends without an exception. Dropping it stops the work."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while not self._items:
            self._source.fill()
            if not self._take():
                raise StopIteration
        return self._items.popleft()


class AsyncStream(_Buffered[T]):
    """As `Stream`, for `async for`. A wait that is cancelled loses no item."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            await self._source.fill()
            if not self._take():
                raise StopAsyncIteration
        return self._items.popleft()


class Rows(Stream[Row]):
    """Rows as they arrive. Read them in one way: as dicts, as `tables`, or all at once."""

    def tables(self) -> Iterator["Table"]:
        """Some rows at a time, in bounded memory."""
        while True:
            self._source.fill()
            if (table := self._source.take()) is None:
                return
            if table:
                yield table

    def fetch(self) -> "Table":
        table: Table = self._source.gather()
        return table

    def to_pandas(self) -> Any:
        return self.fetch().to_pandas()


class AsyncRows(AsyncStream[Row]):
    """As `Rows`, awaited."""

    async def tables(self) -> AsyncIterator["Table"]:
        while True:
            await self._source.fill()
            if (table := self._source.take()) is None:
                return
            if table:
                yield table

    async def fetch(self) -> "Table":
        table: Table = await self._source.gather()
        return table

    async def to_pandas(self) -> Any:
        return (await self.fetch()).to_pandas()
