"""psycopg 3: values in both formats, COPY, and the session's rules."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import psycopg
import pytest
from psycopg.pq import TransactionStatus

from kinds import COLUMNS, COMPUTED, ROWS, SLOW, STORED

Db = psycopg.Connection[tuple[object, ...]]


def connect(**settings: str) -> Db:
    return psycopg.connect(psycopg.conninfo.make_conninfo(os.environ["DATABASE_URL"], **settings), autocommit=True)


@pytest.fixture
def db() -> Iterator[Db]:
    with connect() as db:
        yield db


def column(db: Db, query: str) -> list[object]:
    return [row[0] for row in db.execute(query)]


@contextmanager
def failing(state: str) -> Iterator[None]:
    with pytest.raises(psycopg.Error) as caught:
        yield
    assert caught.value.sqlstate == state, caught.value


@pytest.mark.parametrize("mark", ["%s", "%t", "%b"])
@pytest.mark.parametrize("binary", [False, True])
def test_every_type_comes_back(db: Db, mark: str, binary: bool) -> None:
    for kind, values in (STORED | COMPUTED).items():
        for value in [*values, None]:
            assert db.execute(f"select {mark}::{kind}", [value], binary=binary).fetchall() == [(value,)], kind


@pytest.mark.parametrize("layout", ["text", "csv", "binary"])
def test_every_type_goes_through_copy(db: Db, layout: str) -> None:
    table = f"psycopg_{layout}"
    db.execute(f"create table {table} (id int primary key, {COLUMNS})")
    db.cursor().executemany(f"insert into {table} values ({', '.join(['%s'] * len(ROWS[0]))})", ROWS)
    with db.cursor().copy(f"copy {table} to stdout (format {layout})") as out:
        dump = b"".join(out)
    db.execute(f"delete from {table}")
    with db.cursor().copy(f"copy {table} from stdin (format {layout})") as into:
        for at in range(0, len(dump), 7):
            into.write(dump[at : at + 7])
    for binary in (False, True):
        assert db.execute(f"select * from {table} order by id", binary=binary).fetchall() == ROWS


def test_copy_is_atomic_and_fills_defaults(db: Db) -> None:
    db.execute("create table psycopg_copy (id serial primary key, n int, tier text default 'basic')")
    for last, state in [("x\n", "22P02"), ("1\t2\n", "22P04"), ("3000000000\n", "22003")]:
        with failing(state), db.cursor().copy("copy psycopg_copy (n) from stdin") as into:
            into.write("1\n" * 100_000 + last)
    with pytest.raises(ZeroDivisionError), db.cursor().copy("copy psycopg_copy (n) from stdin") as into:
        into.write("1\n")
        raise ZeroDivisionError
    with db.cursor().copy("copy psycopg_copy (n) from stdin") as into:
        into.write("1\n2")
    assert db.execute("select n, tier from psycopg_copy order by id").fetchall() == [(1, "basic"), (2, "basic")]
    for statement in ["from '/dev/null'", "to '/dev/null'", "from program 'true'"]:
        with failing("42501"):
            db.execute(f"copy psycopg_copy {statement}")


def test_statements_sent_together_commit_together(db: Db) -> None:
    db.execute("create table psycopg_together (id int primary key)")
    with failing("22012"):
        db.execute("insert into psycopg_together values (1); select 1 / 0")
    with failing("22012"), db.pipeline():
        db.execute("insert into psycopg_together values (2)")
        db.execute("select 1 / 0")
    with failing("22012"):
        db.execute("insert into psycopg_together values (3); commit; insert into psycopg_together values (4 / 0)")
    db.execute("insert into psycopg_together values (5); begin; insert into psycopg_together values (6)")
    assert db.info.transaction_status == TransactionStatus.INTRANS
    db.execute("abort")
    assert column(db, "select id from psycopg_together") == [3]


def test_a_read_only_transaction_reads_one_snapshot(db: Db) -> None:
    db.execute("create table psycopg_snapshot (id int primary key)")
    db.execute("begin read only")
    assert column(db, "select count(*) from psycopg_snapshot") == [0]
    with connect() as other:
        other.execute("insert into psycopg_snapshot values (1)")
    assert column(db, "select count(*) from psycopg_snapshot") == [0]
    with failing("25006"):
        db.execute("delete from psycopg_snapshot")
    assert db.execute("commit").statusmessage == "ROLLBACK"


def test_savepoints_are_right_or_refused(db: Db) -> None:
    db.execute("create table psycopg_nested (id int primary key)")
    with db.transaction():
        with db.transaction():
            db.execute("insert into psycopg_nested values (1)")
        with db.transaction(force_rollback=True):
            assert column(db, "select id from psycopg_nested") == [1]
    db.execute("begin; savepoint a; insert into psycopg_nested values (2); rollback to a")
    assert column(db, "select id from psycopg_nested") == [1]
    db.execute("savepoint a; insert into psycopg_nested values (2)")
    with failing("0A000"):
        db.execute("rollback to a")
    db.execute("commit")
    assert column(db, "select id from psycopg_nested") == [1]


def test_ddl_stays_after_a_rollback_which_warns(db: Db) -> None:
    warnings: list[str | None] = []
    db.add_notice_handler(lambda notice: warnings.append(notice.sqlstate))
    db.execute("begin; create table psycopg_ddl (id int primary key); insert into psycopg_ddl values (1)")
    with failing("25001"):
        db.execute("drop table psycopg_ddl")
    db.execute("rollback")
    assert (warnings, column(db, "select id from psycopg_ddl")) == (["01000"], [])


def test_ddl_may_follow_reads_in_a_transaction(db: Db) -> None:
    db.execute("create table psycopg_read (id int primary key); create table psycopg_kept (id int primary key)")
    with failing("25001"):
        db.execute("select * from psycopg_read; alter table psycopg_read add column n int default 0")
    db.execute("select * from psycopg_read; drop table psycopg_read; insert into psycopg_kept values (1)")
    assert column(db, "select id from psycopg_kept") == [1]
    db.execute("select * from psycopg_kept; drop table psycopg_kept")


def test_a_write_whose_result_overflows_changes_nothing(db: Db) -> None:
    db.execute("create table psycopg_wide (id int primary key, n int); insert into psycopg_wide values (1, 1), (2, 1)")
    for write in ["update psycopg_wide set n = 2", "update psycopg_wide set n = 2 where id = 1"]:
        with failing("22003"):
            db.execute(f"{write} returning n * 2000000000")
    assert column(db, "update psycopg_wide set n = n + 1 where id = 1 returning n * 2") == [4]
    assert column(db, "select n from psycopg_wide order by id") == [2, 1]


def test_a_client_that_vanishes_rolls_back(db: Db) -> None:
    db.execute("create table psycopg_gone (id int primary key)")
    other = connect()
    other.execute("begin; insert into psycopg_gone values (1)")
    other.pgconn.send_query(SLOW.encode())
    other.pgconn.finish()
    db.execute("insert into psycopg_gone values (1)")
    idle = connect()
    idle.execute("set idle_in_transaction_session_timeout = 50; begin; delete from psycopg_gone")
    assert db.execute("update psycopg_gone set id = 1 where id = 1").rowcount == 1
    idle.close()


def test_settings_take_effect_or_are_refused() -> None:
    with connect(options="-c TimeZone=Asia/Kolkata") as db:
        moment = datetime(2024, 1, 1, tzinfo=UTC)
        assert db.execute("select %s, %s::text", [moment, moment]).fetchall() == [(moment, "2024-01-01 05:30:00+05:30")]
        db.execute("begin; set time zone 'Europe/Oslo'; rollback; begin; set local timezone = 'UTC'; commit")
        assert column(db, "show timezone") == [db.info.parameter_status("TimeZone")] == ["Asia/Kolkata"]
        assert column(db, "select set_config('app.tenant', '7', false)") == ["7"]
        assert column(db, "select current_setting('app.tenant')") == ["7"]
        for setting, state in [
            ("datestyle = 'German'", "0A000"),
            ("nothing = 1", "42704"),
            ("timezone = 'x'", "22023"),
        ]:
            with failing(state):
                db.execute(f"set {setting}")
        db.execute("set statement_timeout = '1s'")
        with failing("57014"):
            db.execute(SLOW)
        db.execute("discard all")
        assert column(db, "show statement_timeout") == ["0"]


def test_a_statement_is_listed_and_can_be_cancelled_by_its_id(db: Db) -> None:
    with connect(port=os.environ["OTHER_PGPORT"]) as other:

        def cancel() -> None:
            while not (calls := column(other, "select call_id from sys.calls where what like 'select max(a%'")):
                pass
            os.spawnl(os.P_WAIT, os.environ["WASMGRID"], "wasmgrid", "cancel", str(calls[0]))

        thread = threading.Thread(target=cancel, daemon=True)
        thread.start()
        with failing("57014"):
            db.execute(SLOW)
        thread.join()
