"""The interpreter's exports. Importing this is part of building it, so what is imported here costs a call nothing."""

import gc
import importlib
import random
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import TypeVar

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports import jobs
from wit_world.imports import context, output, types

from .._jobs import Job
from .host import Log, Node
from .importer import Importer, pack_standard_library

T = TypeVar("T")
_WRITES, _REDUCES, _FINISHES = 1, 2, 4
_FRAMES_MAX = 25
# Some of these the standard library imports only when it needs them, which would be in every call.
_READY = """_strptime array bisect collections copy csv encodings.ascii encodings.cp437 encodings.latin_1 fractions
functools hashlib heapq math statistics string textwrap time unicodedata __future__"""

for _name in _READY.split():
    importlib.import_module(_name)

_importers = [Importer(pack_standard_library())]
_jobs: list[Job] = []
_log = Log()


class Startup(exports.Startup):
    def prepare(self, script: bytes) -> None:
        own = Importer(script)
        _importers.insert(0, own)
        sys.meta_path[:] = [*(finder for finder in sys.meta_path if finder is not PathFinder), *_importers]
        sys.stdout = sys.stderr = _log
        name = own.archive.comment.decode()
        if name in sys.modules:
            raise Err(f"{name}.py has the name of one of Python's modules; rename it")
        module = _guarded(lambda: importlib.import_module(name))
        _jobs.extend(dict.fromkeys(value for value in vars(module).values() if isinstance(value, Job)))
        if not _jobs:
            raise Err(f"{name}.py has no job; mark a function with `@job`, from `wasmgrid.guest`")
        own.native_wanted = None
        # A collection then leaves these pages unwritten, so that they need not be put back.
        gc.collect()
        gc.freeze()


class Jobs(exports.Jobs):
    def list_jobs(self) -> list[jobs.Job]:
        for at, job in enumerate(_jobs):
            output.declare(at, [types.Field(name, types.ColumnType(*ty), 0) for name, ty in job.emits.items()])
        return [jobs.Job(job.name, job.writes * _WRITES | job.reduces * (_REDUCES | _FINISHES)) for job in _jobs]

    def run(self, job: int, args: bytes) -> bytes:
        return _guarded(lambda: _jobs[job].run(Node(), args).encode())

    def reduce(self, job: int, args: bytes, parts: list[bytes]) -> bytes:
        return _guarded(lambda: _jobs[job].reduce(args, parts).encode())

    def finish(self, job: int, args: bytes, total: bytes) -> bytes:
        return _guarded(lambda: _jobs[job].finish(args, total).encode())


def _guarded(work: Callable[[], T]) -> T:
    # Every call starts from the same memory.
    random.seed(int.from_bytes(context.random(16)))
    try:
        return work()
    except BaseException as error:
        message = _describe(error)
    finally:
        _log.end_line()
    raise Err(message.encode(errors="replace").decode())


def _describe(error: BaseException) -> str:
    """The exception first, since a long message is cut, and then its frames in the job's own files."""
    native = _importers[0].native_wanted
    summary = "".join(traceback.format_exception_only(error)).strip()
    if native and isinstance(error, ImportError):
        summary = f"`{native.partition('.')[0]}` needs native code, which a job cannot run; use a pure-Python package"
    lines = [summary, "Traceback (most recent call last):"]
    for frame, number in list(traceback.walk_tb(error.__traceback__))[-_FRAMES_MAX:]:
        code = frame.f_code
        if source := _importers[0].lines(code.co_filename):
            lines += [
                f'  File "{code.co_filename}", line {number}, in {code.co_name}',
                f"    {source[number - 1].strip()}",
            ]
    cause = error.__cause__ and f"\nCaused by {''.join(traceback.format_exception_only(error.__cause__)).strip()}"
    return "\n".join(lines if len(lines) > 2 else lines[:1]) + (cause or "")
