"""Runs jobs under pytest, on a grid in memory.

The store and the rules of scope and colocation are the cluster's own code, so a job that is refused here is refused
there. There is no sandbox and no SQL: time and memory are not limited, and globals outlive a call.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wasmgrid._native import TestGrid

from ._context import Cache, Row
from ._jobs import Job
from ._json import dumps, shown
from .errors import Refused

NODES = 3


@dataclass
class Results:
    """What a call gave."""

    _job: Job
    _args: str
    _parts: list[str]
    rows: list[Row]
    """The rows that it emitted."""

    @property
    def parts(self) -> list[Any]:
        """One result for each node, partition or key."""
        return [shown(json.loads(part)) for part in self._parts]

    @property
    def value(self) -> Any:
        """The one value that a caller gets."""
        parts = self._parts
        if not self._job.reduces:
            if len(parts) > 1:
                raise Refused(f"`{self._job.name}` has no reduce, so ask for its `parts`")
            return json.loads(parts[0])
        # Two at a time, so that a `reduce` which cannot take its own results fails here as well.
        while len(parts) > 1:
            parts = [self._job.reduce(self._args, parts[at : at + 2]) for at in range(0, len(parts), 2)]
        return json.loads(self._job.finish(self._args, parts[0]))


class Grid:
    """Caches in memory, spread over three nodes that exist only in name. A job's exception is raised as it is."""

    def __init__(self) -> None:
        self._grid = TestGrid()

    def create_cache(self, name: str, columns: str, **settings: object) -> None:
        """As the client's: `create_cache("orders", "id int, total decimal(12,2)", key="id")`."""
        self._grid.create_cache(name, columns, **settings)

    def load(self, cache: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._grid.load(cache, rows)

    def rows(self, cache: str) -> list[Row]:
        """All of a cache's rows, in no order."""
        run = self._grid.begin(cache, [], list(range(self._grid.partition_count(cache))), False, [])
        return list(Cache(run, cache, None).scan())

    def broadcast(self, job: Job, cache: str, args: object = None) -> Results:
        count = self._grid.partition_count(cache)
        if job.writes:
            raise Refused("a job that writes runs by affinity key or by partition")
        return self._call(job, cache, [([], range(node, count, NODES)) for node in range(min(NODES, count))], args)

    def each_partition(self, job: Job, cache: str, args: object = None) -> Results:
        return self._call(job, cache, [([], [at]) for at in range(self._grid.partition_count(cache))], args)

    def partition_call(self, job: Job, cache: str, partition: int, args: object = None) -> Results:
        return self._call(job, cache, [([], [partition])], args)

    def affinity_call(self, job: Job, cache: str, key: object, args: object = None) -> Results:
        return self.affinity_call_many(job, cache, [key], args)

    def affinity_call_many(self, job: Job, cache: str, keys: Sequence[object], args: object = None) -> Results:
        if len(keys) > 1 and not job.writes:
            raise Refused("several affinity keys are for a job that writes; call this one once for each key")
        return self._call(job, cache, [(keys, [])], args)

    def _call(
        self, job: Job, cache: str, scopes: list[tuple[Sequence[object], Sequence[int]]], args: object
    ) -> Results:
        results = Results(job, dumps(args), [], [])
        for keys, partitions in scopes:
            run = self._grid.begin(cache, list(keys), list(partitions), job.writes, list(job.emits.items()))
            results._parts.append(job.run(run, results._args))
            results.rows += self._grid.end(run)
        return results
