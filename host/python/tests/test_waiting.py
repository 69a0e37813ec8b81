"""Transactions, feeds, threads, asyncio, signals and forks."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import wasmgrid
from nodes import Nodes, wait_for

SLOW = "select count(*) from generate_series(1, 100000000000)"


@pytest.fixture
def accounts(grid: wasmgrid.Grid) -> wasmgrid.Cache:
    cache = grid.admin.create_cache("accounts", "id int, cents int", key="id", partitions=4, keep_changes="1m")
    cache.load({"id": n, "cents": 100} for n in range(4))
    return cache


def test_transactions_from_many_threads_lose_nothing(grid: wasmgrid.Grid, accounts: wasmgrid.Cache) -> None:
    def transfer(n: int) -> Callable[[wasmgrid.Transaction], int]:
        def work(tx: wasmgrid.Transaction) -> int:
            for key, cents in ((n % 4, -1), ((n + 1) % 4, 2)):
                row = tx.get(accounts, key)
                assert row
                tx.put(accounts, row | {"cents": row["cents"] + cents})
            return n

        return work

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(grid.transaction, map(transfer, range(80)))) == list(range(80))
    assert [row["cents"] for row in accounts.scan()] == [120] * 4


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_rolls_back(grid: wasmgrid.Grid, accounts: wasmgrid.Cache, kind: type[BaseException]) -> None:
    def work(tx: wasmgrid.Transaction) -> None:
        assert tx.delete(accounts, 0)
        assert tx.sql("update accounts set cents = 0").rows_changed == 3
        raise kind

    with pytest.raises(kind):
        grid.transaction(work)
    assert accounts.add(0, "cents", 1) == 101


def test_a_snapshot_a_feed_and_a_near_cache(grid: wasmgrid.Grid, accounts: wasmgrid.Cache) -> None:
    snapshot, near, feed = grid.snapshot(), accounts.near(30), accounts.watch(initial=True, where="id < 2")
    *initial, mark = islice(feed, 3)
    assert sorted(event["row"]["id"] for event in initial) == [0, 1]
    accounts.delete_all([1, 3])
    changes = (event for event in islice(accounts.watch(after=mark["position"], where="id < 2"), 20) if "row" in event)
    assert next(changes) == {"change": "delete", "row": {"id": 1, "cents": 100}}
    near.sync()
    assert (near.get(0), near.get(1), near.count()) == ({"id": 0, "cents": 100}, None, 2)
    assert (snapshot.count(accounts), snapshot.get(accounts, 1)) == (4, {"id": 1, "cents": 100})

    grid.admin.drop_cache("accounts")
    for _ in range(2):
        with pytest.raises(wasmgrid.NotFound):
            list(islice(feed, 20))


def test_ctrl_c_stops_a_query_while_other_threads_run(grid: wasmgrid.Grid) -> None:
    def interrupt() -> None:
        wait_for(grid.admin.running_calls)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        grid.sql(SLOW, timeout=120)
    wait_for(lambda: not grid.admin.running_calls(), 30)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_must_connect_again(nodes: Nodes, accounts: wasmgrid.Cache) -> None:
    if (child := os.fork()) == 0:
        code = 1
        try:
            signal.alarm(30)
            with pytest.raises(wasmgrid.Refused, match="fork"):
                accounts.get(0)
            wasmgrid.connect(nodes.addresses, nodes.credentials).cache("accounts").put({"id": 0, "cents": 1})
            code = 0
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert accounts.get(0) == {"id": 0, "cents": 1}


@pytest.mark.usefixtures("accounts")
def test_asyncio(nodes: Nodes) -> None:
    async def use() -> None:
        async with wasmgrid.connect_async(nodes.addresses, nodes.credentials) as grid:
            cache = await grid.cache("accounts")
            sums = await asyncio.gather(*(cache.add(0, "cents", 1) for _ in range(200)))
            assert sorted(sums) == list(range(101, 301))
            assert len([row async for row in cache.scan()]) == len(await cache.scan().fetch()) == 4
            with pytest.raises(wasmgrid.AlreadyExists):
                await asyncio.create_task(cache.insert({"id": 0}))

            async def empty(tx: wasmgrid.AsyncTransaction) -> bool:
                return await tx.delete(cache, 3)

            assert await grid.transaction(empty)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(grid.sql(SLOW), 0.2)

            # Waits that are given up, at any moment, drop no change.
            feed, deadline = await cache.watch(), time.monotonic() + 60
            seen: list[int] = []
            writes = asyncio.gather(*(cache.put({"id": n}) for n in range(10, 210)))
            while len(seen) < 200 and time.monotonic() < deadline:
                try:
                    event = await asyncio.wait_for(anext(feed), 0.0005)
                except TimeoutError:
                    continue
                seen += [event["row"]["id"]] if "row" in event else []
            await writes
            assert sorted(seen) == list(range(10, 210))

    asyncio.run(use())


def test_admin(nodes: Nodes, grid: wasmgrid.Grid, accounts: wasmgrid.Cache) -> None:
    admin = grid.admin
    assert [node["state"] for node in admin.status()] == ["up"] * 3
    assert accounts.locate(1)["primary"] in ("n1", "n2", "n3")
    admin.add_user("app", "reader")
    assert admin.users() == [{"name": "app", "role": "reader"}]
    admin.drop_user("app")
    admin.alter_cache("accounts", keep_changes=None)
    with pytest.raises(wasmgrid.Refused, match="keep"):
        accounts.watch()
    cards = admin.create_cache("cards", "id int", key="id", colocate_with="accounts", affinity="id", allow_orphans=True)
    cards.load([{"id": 1}, {"id": 9}])
    assert [(it["key"], it["fault"]) for it in grid.verify("cards", "id", "accounts")] == [((9,), "no_parent")]
    with wasmgrid.connect(nodes.addresses, nodes.credentials.with_name("reader.pem")) as reader:
        with pytest.raises(wasmgrid.Refused):
            reader.admin.drop_cache("cards")
        assert reader.cache("cards").count() == 2
