"""Rows, values and frames."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import samples
import wasmgrid


@pytest.fixture
def kinds(grid: wasmgrid.Grid) -> wasmgrid.Cache:
    return grid.admin.create_cache("kinds", samples.COLUMNS, key="id", partitions=4)


def test_every_value_comes_back_by_every_way(grid: wasmgrid.Grid, kinds: wasmgrid.Cache) -> None:
    rows = samples.rows()
    for row in rows[:100]:
        kinds.put(row)
    kinds.put_all(rows[100:200])
    assert kinds.load(iter(rows[200:])) == 100
    assert [kinds.get(row["id"]) for row in rows] == rows
    assert kinds.get_all([7, -1, 7]) == [rows[7], None, rows[7]]
    assert samples.by_id(kinds.scan()) == rows
    assert grid.sql("select * from kinds order by id").to_list() == rows
    assert samples.by_id(row for table in grid.sql_stream("select * from kinds").tables() for row in table) == rows


@pytest.mark.parametrize("form", ["to_arrow", "to_pandas", "to_polars"])
def test_a_frame_that_was_read_loads_as_the_same_rows(kinds: wasmgrid.Cache, form: str) -> None:
    kinds.load(samples.rows())
    frame = getattr(kinds.scan().fetch(), form)()
    kinds.truncate()
    assert kinds.load(frame) == 300
    assert samples.by_id(kinds.scan()) == samples.rows()


def test_frames_as_users_have_them(kinds: wasmgrid.Cache) -> None:
    frame = pd.DataFrame({"ID": [1, 2, 3], "i": [5, None, 7], "f": [1, 2, 3], "d": [1, 2, 3], "b": None})
    frame["t"] = pd.Categorical(["a", "b", "a"])
    frame["at"] = pd.to_datetime(["2024-03-25 09:30"] * 3).tz_localize("Asia/Tokyo").as_unit("ns")
    kinds.load(frame.iloc[[2, 0, 1]].set_index("ID"))
    kinds.load(pl.DataFrame({"id": [2], "t": ["polars"]}, schema_overrides={"id": pl.UInt8}))
    row = kinds.get(2)
    assert row
    wanted = [None, 2.0, Decimal(2), "polars", datetime(2024, 3, 25, 0, 30, tzinfo=UTC)]
    assert [row[name] for name in ("i", "f", "d", "t", "at")] == wanted
    assert kinds.load(frame.iloc[[2, 0, 1]]) == 3


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("d", 0.5),
        ("d", Decimal("0.001")),
        ("d", Decimal("1E+10")),
        ("d", Decimal("NaN")),
        ("w", Decimal("1E+999999")),
        ("i", 2**63),
        ("i", 1.5),
        ("i", True),
        ("i", "1"),
        ("f", 2**53 + 1),
        ("t", "\ud800"),
        ("t", ["a"]),
        ("at", datetime(2024, 1, 1)),
        ("at", pd.Timestamp("2024-01-01 00:00:00.000000001", tz="UTC")),
        ("at", datetime.max.replace(tzinfo=timezone(-timedelta(hours=1)))),
        ("day", datetime(2024, 1, 1, tzinfo=UTC)),
    ],
)
def test_a_value_that_does_not_fit_is_refused(kinds: wasmgrid.Cache, column: str, value: object) -> None:
    with pytest.raises(wasmgrid.Refused, match=f"`{column}`"):
        kinds.put({"id": 1, column: value})
    assert kinds.count() == 0


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("d", pa.array([0.5])),
        ("d", pa.array([Decimal("0.001")])),
        ("i", pa.array([2**63], pa.uint64())),
        ("i", pa.array([1.5])),
        ("f", pa.array([2**53 + 1])),
        ("at", pa.array([0], pa.timestamp("us"))),
        ("at", pa.array([1], pa.timestamp("ns", "UTC"))),
        ("at", pa.array([2**62], pa.timestamp("s", "UTC"))),
        ("t", pa.array([[1]])),
    ],
)
def test_a_frame_with_a_late_fault_writes_nothing(kinds: wasmgrid.Cache, column: str, values: pa.Array) -> None:
    cells = pa.concat_arrays([pa.nulls(99_999, values.type), values])
    with pytest.raises(wasmgrid.Refused, match=f"`{column}`"):
        kinds.load(pa.table({"id": range(100_000), column: cells}))
    assert kinds.count() == 0


def test_conditions_and_errors(grid: wasmgrid.Grid, kinds: wasmgrid.Cache) -> None:
    assert kinds.put_if({"id": 1, "i": 1}, None)
    verdict = kinds.put_if({"id": 1, "i": 3}, {"i": 2})
    assert not verdict
    assert verdict.row == kinds.get(1)
    assert kinds.add(1, "i", 4) == 5
    with pytest.raises(wasmgrid.AlreadyExists):
        kinds.insert({"id": 1})
    with pytest.raises(wasmgrid.NotFound, match="kinds"):
        grid.cache("kind")
    with pytest.raises(wasmgrid.Refused, match="other columns"):
        kinds.put_all([{"id": 2, "i": 1}, {"id": 3, "f": 1.0}])
    assert [list(row.values()) for row in grid.sql("select 1 as a, 2 as a")] == [[1, 2]]
    assert grid.sql("update kinds set i = $1", 6).rows_changed == 1
    assert kinds.delete_if(1, {"i": 6})
    assert (kinds.delete(1), kinds.delete_all([1, 2])) == (False, 0)
    assert kinds.scan(["i"]).to_pandas().columns.tolist() == ["i"]
