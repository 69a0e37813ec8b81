"""Races the Python clients of wasmgrid, Ignite and Hazelcast, and times jobs in Python. ../README.md has the method.

usage: clients.py [wasmgrid] [ignite] [hazelcast] [jobs]
"""

import asyncio
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import wasmgrid
from nodes import Nodes

ROWS = int(os.environ.get("ROWS", 1_000_000))
BATCH_ROWS = 10_000
CALLERS = 64
WARM_SECONDS, SECONDS = 5, 2
SETTINGS = {"partitions": 32, "backups": 1, "memory_only": True}
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[3] / "target")) / "peers"
JOBS = """
from wasmgrid.guest import job

@job
def name(cx): return cx.cache("people").get(cx.affinity_key)["name"]

@job(reduce=sum)
def rows(cx): return sum(row["id"] % 3 == 0 and row["name"].endswith("7") for row in cx.cache("people").scan())

@job(reduce=sum)
def columns(cx):
    batches = cx.cache("people").batches()
    return sum(id % 3 == 0 and name.endswith("7") for it in batches for id, name in zip(it["id"], it["name"]))
"""


def show(system: str, work: str, figure: float, unit: str) -> None:
    print(f"{system:<10}{work:<44}{figure:>12,.1f} {unit}", flush=True)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def latency(get: Callable[[int], object], warm: float = WARM_SECONDS) -> float:
    """The median, in microseconds."""
    for span in (warm, SECONDS):
        samples, end = [], time.perf_counter() + span
        while time.perf_counter() < end:
            samples.append(seconds_of(partial(get, random.randrange(ROWS))))
    return statistics.median(samples) * 1e6


async def rate(get: Callable[[int], Awaitable[object]]) -> float:
    async def caller(end: float) -> int:
        count = 0
        while time.perf_counter() < end:
            assert await get(random.randrange(ROWS))
            count += 1
        return count

    for span in (WARM_SECONDS, SECONDS):
        start = time.perf_counter()
        count = sum(await asyncio.gather(*(caller(start + span) for _ in range(CALLERS))))
    return count / (time.perf_counter() - start)


def race(system: str, load: Callable[[], object], read: Callable[[], Any], get: Callable[[int], object]) -> None:
    show(system, "loading a frame", seconds_of(load) * 1e3, "ms")
    start = time.perf_counter()
    frame = read()
    show(system, "reading it back", (time.perf_counter() - start) * 1e3, "ms")
    assert (len(frame), frame["id"].sum()) == (ROWS, ROWS * (ROWS - 1) // 2)
    show(system, "a get", latency(get), "µs")


def batches(frame: pd.DataFrame) -> Iterator[dict[int, str]]:
    for start in range(0, ROWS, BATCH_ROWS):
        part = frame.iloc[start : start + BATCH_ROWS]
        yield dict(zip(part["id"].tolist(), part["name"].tolist(), strict=True))


@contextlib.contextmanager
def peer(setup: str) -> Iterator[None]:
    """The nodes that the Java race starts. Each ends with its input."""
    system, variant = setup.split("-")
    path = f"{BUILT / setup / 'classes'}:{(BUILT / setup / 'classpath').read_text()}"
    java = Path(os.environ["JAVA_HOME"], "bin", "java") if "JAVA_HOME" in os.environ else "java"
    command = [
        str(java),
        f"@{Path(__file__).parents[1] / 'jvm.options'}",
        "-cp",
        path,
        f"{system}.Driver",
        variant,
        "node",
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for number in "012":
            quiet = subprocess.DEVNULL
            stack.enter_context(
                subprocess.Popen([*command, number], cwd=folder, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
            )
        time.sleep(15)
        yield


def ours(frame: pd.DataFrame) -> None:
    async def concurrent(nodes: Nodes) -> float:
        async with wasmgrid.connect_async(nodes.addresses, nodes.credentials) as grid:
            return await rate((await grid.cache("people")).get)

    with tempfile.TemporaryDirectory() as folder, Nodes(Path(folder)) as nodes:
        people = wasmgrid.connect(nodes.addresses, nodes.credentials).admin.create_cache(
            "people", "id int, name text", key="id", **SETTINGS
        )
        race("wasmgrid", lambda: people.load(frame), lambda: people.scan().to_pandas(), people.get)
        show("wasmgrid", f"gets, {CALLERS} in flight", asyncio.run(concurrent(nodes)), "a second")


def ignite(frame: pd.DataFrame) -> None:
    import pyignite
    from pyignite.datatypes.prop_codes import PROP_BACKUPS_NUMBER, PROP_NAME, PROP_WRITE_SYNCHRONIZATION_MODE

    addresses = [("127.0.0.1", 27800 + number) for number in range(3)]

    async def concurrent() -> float:
        client = pyignite.AioClient(partition_aware=True)
        async with client.connect(addresses):
            return await rate((await client.get_cache("people")).get)

    client = pyignite.Client(partition_aware=True)
    with peer("ignite-plain"), client.connect(addresses):
        people = client.create_cache({PROP_NAME: "people", PROP_BACKUPS_NUMBER: 1, PROP_WRITE_SYNCHRONIZATION_MODE: 0})
        race(
            "ignite",
            lambda: [people.put_all(batch) for batch in batches(frame)],
            lambda: pd.DataFrame(list(people.scan(page_size=BATCH_ROWS)), columns=["id", "name"]),
            people.get,
        )
        show("ignite", f"gets, {CALLERS} in flight", asyncio.run(concurrent()), "a second")


def hazelcast(frame: pd.DataFrame) -> None:
    from hazelcast import HazelcastClient
    from hazelcast.asyncio import HazelcastClient as AsyncClient

    members = [f"127.0.0.1:{25701 + number}" for number in range(3)]
    settings = {"cluster_name": "race", "cluster_members": members, "is_big_endian": sys.byteorder == "big"}

    async def concurrent() -> float:
        client = await AsyncClient.create_and_start(**settings)
        figure = await rate((await client.get_map("people")).get)
        await client.shutdown()
        return figure

    with peer("hazelcast-binary"):
        client = HazelcastClient(**settings)
        people = client.get_map("people")
        race(
            "hazelcast",
            lambda: [sent.result() for sent in [people.put_all(batch) for batch in batches(frame)]],
            lambda: pd.DataFrame(list(people.entry_set().result()), columns=["id", "name"]),
            people.blocking().get,
        )
        client.shutdown()
        show("hazelcast", f"gets, {CALLERS} in flight", asyncio.run(concurrent()), "a second")


def jobs(frame: pd.DataFrame) -> None:
    with tempfile.TemporaryDirectory() as folder, Nodes(Path(folder)) as nodes:
        grid, file = wasmgrid.connect(nodes.addresses, nodes.credentials), Path(folder, "timed.py")
        people = grid.admin.create_cache("people", "id int, name text", key="id", **SETTINGS)
        people.load(frame)
        for work in ("the first run on a cluster", "from an edit to the result"):
            file.write_text(f"# {work}{JOBS}")
            run = partial(nodes.run, "run", f"{file}:columns", "--cache", "people", "--broadcast")
            show("jobs", work, seconds_of(run), "s")
        grid.admin.deploy("timed", wasmgrid.Module(file))
        compute = grid.compute("people")
        show("jobs", "a warm affinity call", latency(lambda key: compute.affinity_call(key, "timed:name"), 1), "µs")
        for job in ("rows", "columns"):
            times = [seconds_of(partial(compute.broadcast, f"timed:{job}")) for _ in range(3)]
            show("jobs", f"a scan as {job}", statistics.median(times) * 1e3, "ms")

        def count(rows: Any) -> int:
            return sum(row["id"] % 3 == 0 and row["name"].endswith("7") for row in rows)

        held = people.scan().fetch().to_list()
        assert count(held) == compute.broadcast("timed:rows") == compute.broadcast("timed:columns")
        show("jobs", "CPython, over dicts that it holds", seconds_of(lambda: count(held)) * 1e3, "ms")
        show("jobs", "CPython, over the client's scan", seconds_of(lambda: count(people.scan())) * 1e3, "ms")


if __name__ == "__main__":
    parts = {"wasmgrid": ours, "ignite": ignite, "hazelcast": hazelcast, "jobs": jobs}
    ids = random.Random(1).sample(range(ROWS), ROWS)
    for name in sys.argv[1:] or parts:
        parts[name](pd.DataFrame({"id": ids, "name": [f"Customer-{id}" for id in ids]}))
