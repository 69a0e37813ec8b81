"""Declaring jobs, and running their steps."""

import decimal
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from ._cells import WIDE, parse_type
from ._context import Context, Transaction
from ._emit import Emitter
from ._host import Host
from ._json import dump_part, dumps, load_part
from .errors import Refused

Function = Callable[..., Any]


class Job:
    """A function that `job` has marked. Its arguments and results here are JSON."""

    def __init__(
        self,
        function: Function,
        writes: bool,
        reduce: Function | None,
        finish: Function | None,
        emits: Mapping[str, str],
    ) -> None:
        self.name = function.__name__
        self.__doc__ = function.__doc__
        if finish and not reduce:
            raise Refused(f"job `{self.name}` has `finish`, which needs `reduce`")
        kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(is_kind(function) for is_kind in kinds):
            raise Refused(f"job `{self.name}` must be a plain function, with no async or yield; `cx.emit` gives rows")
        self.writes = writes
        self.reduces = reduce is not None
        self.emits = {name: parse_type(text) for name, text in emits.items()}
        self._function = function
        self._takes_args = len(inspect.signature(function).parameters) > 1
        self._reduce = _with_args(reduce)
        self._finish = _with_args(finish)

    def run(self, host: Host, args: str | bytes) -> str:
        emitter = Emitter(host, self.emits)
        cx = (Transaction if self.writes else Context)(host, emitter)
        with decimal.localcontext(WIDE):
            result = self._function(cx, json.loads(args)) if self._takes_args else self._function(cx)
            emitter.flush()
        return dump_part(result) if self.reduces else dumps(result)

    def reduce(self, args: str | bytes, parts: Sequence[str | bytes]) -> str:
        with decimal.localcontext(WIDE):
            return dump_part(self._reduce(list(map(load_part, parts)), json.loads(args)))

    def finish(self, args: str | bytes, total: str | bytes) -> str:
        with decimal.localcontext(WIDE):
            return dumps(self._finish(load_part(total), json.loads(args)))


@overload
def job(function: Function, /) -> Job: ...
@overload
def job(
    *,
    writes: bool = False,
    reduce: Function | None = None,
    finish: Function | None = None,
    emits: Mapping[str, str] | None = None,
) -> Callable[[Function], Job]: ...
def job(
    function: Function | None = None,
    /,
    *,
    writes: bool = False,
    reduce: Function | None = None,
    finish: Function | None = None,
    emits: Mapping[str, str] | None = None,
) -> Job | Callable[[Function], Job]:
    """Makes a job of `f(cx)` or `f(cx, args)`.

    `reduce` merges a list of results, its own among them, into one. `finish` gets the last. Either gets the call's
    arguments too if it has a parameter named `args`. `emits` gives the name and type of each column that it emits.
    """

    def mark(function: Function) -> Job:
        return Job(function, writes, reduce, finish, emits or {})

    return mark(function) if function else mark


def _with_args(function: Function | None) -> Callable[[Any, Any], Any]:
    if function is None:
        return lambda value, _: value
    parameter = inspect.signature(function).parameters.get("args") if inspect.isfunction(function) else None
    if parameter and parameter.kind != parameter.VAR_POSITIONAL:
        return lambda value, args: function(value, args=args)
    return lambda value, _: function(value)
