"""The parts of waiting that are Python's: coroutines for the native calls, and the loop of a transaction."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from . import _native
from .guest.errors import Refused

_inboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, "_native.Inbox"] = WeakKeyDictionary()


async def finish(pending: Any) -> Any:
    loop = asyncio.get_running_loop()
    inbox = _inboxes.get(loop)
    if inbox is None:
        inbox = _inboxes[loop] = _native.Inbox()
        loop.add_reader(inbox.fileno(), inbox.deliver)
    future = loop.create_future()
    pending.start(inbox, future)
    try:
        return await future
    except BaseException:
        pending.abort()
        raise


def transact(attempts: Any, work: Callable[[Any], object]) -> object:
    value, failure = None, None
    try:
        while (transaction := attempts.next(failure is None)) is not None:
            try:
                value, failure = work(transaction), None
                if inspect.isawaitable(value):
                    raise Refused("an async function needs a grid from `connect_async`")
            except Exception as error:
                failure = error
    finally:
        attempts.abandon()
    if failure is not None:
        raise failure
    return value


async def transact_async(attempts: Any, work: Callable[[Any], Awaitable[object]]) -> object:
    value, failure = None, None
    try:
        while (transaction := await attempts.next(failure is None)) is not None:
            try:
                value, failure = await work(transaction), None
            except Exception as error:
                failure = error
    finally:
        attempts.abandon()
    if failure is not None:
        raise failure
    return value
