"""The types, error codes, time zones and catalogs that drivers count on. Every expected value is PostgreSQL 15's."""

import asyncio
import os
from collections.abc import Iterator
from datetime import UTC, date, datetime
from decimal import Decimal

import asyncpg
import psycopg
import pytest

URL = os.environ["DATABASE_URL"]
Db = psycopg.Connection[tuple[object, ...]]

PARAMETERS = {
    "select $1": "text",
    "select $1::int + 1, $2::numeric(5,2), $3::uuid[]": "int4 numeric uuid[]",
    "select 1 from samples where id = $1 and $2 < small and code = $3 and price > $4": "int4 int2 text numeric",
    "select 1 from samples where id = any($1) and ratio between $2 and $3": "int4[] float4 float4",
    "select 1 from samples where id in ($1, $2) and code like $3 limit $4 offset $5": "int4 int4 text int8 int8",
    "select coalesce($1, wall), substr(code, $2), at > $3 from samples": "timestamp int4 timestamptz",
    "select case when $1 then $2 else small end from samples": "bool int2",
    "select count(*) from samples having count(*) > $1 union select $2": "int8 int8",
    "select $1 in (select id from samples)": "int4",
    "insert into samples (id, code, price, wall) values ($1, $2, $3, $4)": "int4 varchar numeric timestamp",
    "update samples set small = $1, price = price * $2 where id = $3": "int2 numeric int4",
}
RESULTS = {
    "select 1, 3000000000, 1.5, 'a', null, true": "int4 int8 numeric text text bool",
    "select * from samples": "int4 int2 varchar(5) numeric(8,2) float4 timestamp timestamptz",
    "select count(*), count(*)::int, sum(id), max(small), array_agg(id) from samples": "int8 int4 int8 int2 int4[]",
    "select id + 1, small * small, ratio * 2, code || 'x', length(code) from samples": "int4 int2 float8 text int4",
    "select s.code, (select min(id) from samples) from (select * from samples) s": "varchar(5) int4",
    "select small, code from samples union select id, code from samples": "int4 varchar(5)",
    "select lag(small) over (), rank() over (), generate_series(1, 2) from samples": "int2 int8 int4",
    "update samples set small = 1 where false returning id, code": "int4 varchar(5)",
}
STATES = {
    "select 1 +": "42601",
    "select 1 from samples s, nowhere": "42P01",
    "select t.id from samples": "42P01",
    "select s.nothing from samples s": "42703",
    "select id from samples a, samples b": "42702",
    "select id, count(*) from samples": "42803",
    "select sum(code) from samples": "42883",
    "select 1 from samples where id": "42804",
    "insert into samples (id, small) values (9, true)": "42804",
    "select (select generate_series(1, 2))": "21000",
    "select id * 2000000000 from samples": "22003",
    "select current_setting('nothing')": "42704",
}


@pytest.fixture(scope="module")
def db() -> Iterator[Db]:
    with psycopg.connect(URL, autocommit=True) as db:
        db.execute("""create table samples (id integer primary key, small smallint, code varchar(5),
                      price numeric(8,2), ratio real, wall timestamp, at timestamptz)""")
        db.execute("""insert into samples select i, i, 'c', i, 0.1, '2024-07-01 02:00', '2024-07-01 02:00Z'
                      from generate_series(1, 20) i""")
        yield db
        db.execute("drop table samples")


def rows(db: Db, query: str, *values: object) -> list[tuple[object, ...]]:
    return db.execute(query.encode(), values or None).fetchall()


@pytest.mark.usefixtures("db")
def test_parameters_get_the_types_of_their_uses() -> None:
    async def inferred() -> dict[str, str]:
        db = await asyncpg.connect(URL)
        found = {query: " ".join(it.name for it in (await db.prepare(query)).get_parameters()) for query in PARAMETERS}
        assert await db.fetchval("select count(*) from samples where id = any($1)", [1, 2, 99]) == 2
        assert await db.fetchval("select sum(id * $1) / 4 from samples", 1) == 52
        assert await db.fetchval("select price * $1 from samples where id = 3", Decimal("0.125")) == Decimal("0.375")
        await db.close()
        return found

    assert asyncio.run(inferred()) == PARAMETERS


def test_results_have_their_declared_types(db: Db) -> None:
    def types(query: str) -> str:
        return " ".join(column.type_display for column in db.execute(query.encode()).description or [])

    assert {query: types(query) for query in RESULTS} == RESULTS
    described = db.execute('select 1 as Plain, 2 as "Quoted", id, id from samples').description or []
    assert [column.name for column in described] == ["plain", "Quoted", "id", "id"]


def test_errors_have_their_codes(db: Db) -> None:
    def state(query: str) -> str | None:
        with pytest.raises(psycopg.Error) as caught:
            db.execute(query.encode())
        return caught.value.sqlstate

    assert {query: state(query) for query in STATES} == STATES


def test_a_value_is_assigned_as_its_column_needs(db: Db) -> None:
    insert = "insert into samples values (100.5, '7', 'abc     ', 1.005, 0.1, date '2024-01-02') returning *"
    wall = datetime.fromisoformat("2024-01-02")
    assert rows(db, insert) == [(101, 7, "abc  ", Decimal("1.01"), 0.1, wall, None)]
    db.execute("delete from samples where id = 101")


def test_each_session_has_its_own_time_zone(db: Db) -> None:
    days = "select at::date, count(*) from samples where wall::timestamptz >= at group by 1"
    by_key = "select at::text from samples where id = %s"
    with psycopg.connect(URL, autocommit=True) as other:
        for zone, day, text in [
            ("America/New_York", 30, "2024-06-30 22:00:00-04"),
            ("-3", 30, "2024-06-30 23:00:00-03"),
        ]:
            other.execute(f"set time zone '{zone}'".encode())
            for _ in range(7):  # psycopg prepares a statement on its sixth use
                assert rows(db, days) == [(date(2024, 7, 1), 20)]
                assert rows(other, days) == [(date(2024, 6, day), 20)]
                assert rows(db, by_key, 1) == [("2024-07-01 02:00:00+00",)]
                assert rows(other, by_key, 1) == [(text,)]
        other.execute("set time zone 'America/New_York'")
        series = "select max(t) from generate_series(timestamptz '2024-03-09', '2024-03-12', '1 day') t"
        assert rows(other, series) == [(datetime(2024, 3, 12, 4, tzinfo=UTC),)]
        update = "update samples set at = '2024-06-30 22:00', wall = wall where id = 2 returning at"
        assert rows(other, update) == [(datetime(2024, 7, 1, 2, tzinfo=UTC),)]


def test_each_session_has_its_own_settings(db: Db) -> None:
    query = "select current_setting('application_name'), pg_backend_pid(), current_user"
    with psycopg.connect(URL, autocommit=True, application_name="other") as other:
        for _ in range(7):
            assert rows(db, query) == [("", db.info.backend_pid, db.info.user)]
            assert rows(other, query) == [("other", other.info.backend_pid, other.info.user)]
        other.execute("set application_name = 'changed'")
        assert rows(other, query)[0][0] == "changed"


def test_now_is_the_transactions_start(db: Db) -> None:
    with db.transaction():
        times = [rows(db, "select distinct now(), statement_timestamp() from samples")[0] for _ in range(7)]
    assert (len({now for now, _ in times}), len({own for _, own in times})) == (1, 7)


def test_the_catalogs_follow_changes_and_hide_what_is_hidden(db: Db) -> None:
    columns = """select column_name, ordinal_position, to_regclass('keyless')::text from information_schema.columns
                 where table_name = 'keyless' order by 2"""
    for _ in range(7):
        assert rows(db, columns) == []
    db.execute("create table Keyless (A int, b int)")
    db.execute("alter table keyless add column c int")
    db.execute("alter table keyless drop column b")
    assert rows(db, columns) == [("a", 1, "keyless"), ("c", 3, "keyless")]
    assert rows(db, "select 1 from pg_index where indrelid = 'keyless'::regclass") == []
    db.execute("drop table keyless")
