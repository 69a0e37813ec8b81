"""The Python client of wasmgrid, a data grid that ships code to the data. Start with `connect` or `connect_async`."""

from collections.abc import Generator, Iterable
from os import PathLike
from typing import Any

from . import _native
from ._native import (
    Admin,
    AsyncAdmin,
    AsyncCache,
    AsyncCall,
    AsyncCompute,
    AsyncGrid,
    AsyncNearCache,
    AsyncSnapshot,
    AsyncTransaction,
    Cache,
    Call,
    Compute,
    Grid,
    Job,
    Module,
    NearCache,
    Snapshot,
    Table,
    Transaction,
)
from ._streams import AsyncRows, AsyncStream, Row, Rows, Stream, Verdict
from .guest.errors import (
    AlreadyExists,
    Conflict,
    Error,
    JobFailed,
    NotFound,
    OutcomeUnknown,
    Partial,
    Refused,
    Unavailable,
)

__all__ = [
    "Admin",
    "AlreadyExists",
    "AsyncAdmin",
    "AsyncCache",
    "AsyncCall",
    "AsyncCompute",
    "AsyncGrid",
    "AsyncNearCache",
    "AsyncRows",
    "AsyncSnapshot",
    "AsyncStream",
    "AsyncTransaction",
    "Cache",
    "Call",
    "Compute",
    "Conflict",
    "Error",
    "Grid",
    "Job",
    "JobFailed",
    "Module",
    "NearCache",
    "NotFound",
    "OutcomeUnknown",
    "Partial",
    "Refused",
    "Row",
    "Rows",
    "Snapshot",
    "Stream",
    "Table",
    "Transaction",
    "Unavailable",
    "Verdict",
    "connect",
    "connect_async",
]


def connect(
    addresses: str | Iterable[str] | None = None,
    credentials: str | PathLike[str] | None = None,
    *,
    timeout: float | None = None,
) -> Grid:
    """Connects through any of these nodes, each a `host:port`. One connection serves all of a process's threads.

    What is left out comes from WASMGRID_ADDRESS and WASMGRID_CREDENTIALS, or else from `wasmgrid dev`. `timeout` is
    how many seconds each request is tried.
    """
    grid: Grid = _native.open(addresses, credentials, timeout, False)
    return grid


class connect_async:
    """As `connect`, for asyncio. Await it, or use it in `async with`."""

    def __init__(
        self,
        addresses: str | Iterable[str] | None = None,
        credentials: str | PathLike[str] | None = None,
        *,
        timeout: float | None = None,
    ) -> None:
        self._arguments = addresses, credentials, timeout

    def __await__(self) -> Generator[Any, None, AsyncGrid]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncGrid:
        grid: AsyncGrid = await _native.open(*self._arguments, True)
        self._close = grid.close
        return grid

    async def __aexit__(self, *failure: object) -> None:
        await self._close()
