"""asyncpg, which prepares every statement and sends every value in binary."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import asyncpg
import pytest

from kinds import COLUMNS, COMPUTED, ROWS, SLOW, STORED

Db: TypeAlias = "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"


def pooled(check: Callable[[Db], Awaitable[None]]) -> Callable[[], None]:
    async def run() -> None:
        async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1) as pool, pool.acquire() as db:
            await check(db)

    return lambda: asyncio.run(run())


@pooled
async def test_every_type_comes_back(db: Db) -> None:
    for kind, values in (STORED | COMPUTED).items():
        for value in [*values, None]:
            assert await db.fetchval(f"select $1::{kind}", value) == value, kind


@pooled
async def test_every_type_is_stored_by_a_batch_and_by_copy(db: Db) -> None:
    await db.execute(f"create table asyncpg_kinds (id int primary key, {COLUMNS})")
    marks = ", ".join(f"${n + 1}" for n in range(len(ROWS[0])))
    await db.executemany(f"insert into asyncpg_kinds values ({marks})", ROWS)
    assert [tuple(row) for row in await db.fetch("select * from asyncpg_kinds order by id")] == ROWS
    await db.execute("delete from asyncpg_kinds")
    assert await db.copy_records_to_table("asyncpg_kinds", records=ROWS) == f"COPY {len(ROWS)}"
    found = await db.fetch("select * from asyncpg_kinds where id = any($1) order by id", list(range(9)))
    assert [tuple(row) for row in found] == ROWS


@pooled
async def test_a_batch_is_atomic(db: Db) -> None:
    await db.execute("create table asyncpg_batch (id int primary key)")
    with pytest.raises(asyncpg.UniqueViolationError):
        await db.executemany("insert into asyncpg_batch values ($1)", [(n % 5000,) for n in range(5001)])
    assert await db.fetchval("select count(*) from asyncpg_batch") == 0


@pooled
async def test_a_cursor_streams(db: Db) -> None:
    async with db.transaction(readonly=True):
        cursor = await db.cursor("select n from generate_series(1, 2000000000) n")
        assert [row["n"] for row in await cursor.fetch(2) + await cursor.fetch(1)] == [1, 2, 3]


@pooled
async def test_a_statement_is_prepared_again_after_ddl(db: Db) -> None:
    await db.execute("create table asyncpg_ddl (id int primary key)")
    await db.execute("insert into asyncpg_ddl values (1)")
    assert [tuple(row) for row in await db.fetch("select * from asyncpg_ddl")] == [(1,)]
    await db.execute("alter table asyncpg_ddl add column note text")
    assert [tuple(row) for row in await db.fetch("select * from asyncpg_ddl")] == [(1, None)]


@pooled
async def test_a_time_out_cancels(db: Db) -> None:
    with pytest.raises(TimeoutError):
        await db.fetchval(SLOW, timeout=0.3)
    assert await db.fetchval("select 1", timeout=60) == 1
