"""Jobs that the tests run, both in memory and on nodes."""

import random
import time
from collections import Counter
from decimal import Decimal
from typing import Any

from samples import COLUMNS
from wasmgrid.guest import AlreadyExists, Context, Transaction, col, job

calls: list[None] = []


@job(emits=dict(column.split(" ") for column in COLUMNS.split(", ")))
def echo(cx: Context) -> None:
    cache = cx.cache("kinds")
    for row in cache.scan():
        assert cache.get(row["id"]) == row
        cx.emit(row)


@job(writes=True)
def copy(tx: Transaction) -> None:
    for row in tx.cache("kinds").scan():
        tx.cache("copies").insert(row)


def merge(parts: list[Counter[int]]) -> Counter[int]:
    return sum(parts, Counter())


def top(totals: Counter[int], args: dict[str, int]) -> list[tuple[int, int]]:
    return totals.most_common(args["n"])


@job(reduce=merge, finish=top)
def residues(cx: Context) -> Counter[int]:
    batches = cx.cache("kinds", ["id"]).batches(col("id").lt(10))
    return Counter(number % 3 for batch in batches for number in batch["id"])


@job(reduce=sum)
def total(cx: Context) -> Decimal | int:
    return sum(row["w"] for row in cx.cache("kinds", ["w"]).scan(col("w").is_not_null()))


@job(writes=True)
def fail(tx: Transaction) -> float:
    kinds = tx.cache("kinds")
    try:
        kinds.insert({"id": tx.affinity_key})
    except AlreadyExists:
        kinds.delete(tx.affinity_key)
    return 1 / kinds.count()


@job
def remember(cx: Context) -> tuple[int, float]:
    calls.append(None)
    print("on", cx.node, end="")
    return len(calls), random.random()


@job
def query(cx: Context, args: str) -> Any:
    return cx.sql(args, cx.affinity_key)


@job
def misbehave(cx: Context, args: str) -> object:
    return eval(args, {"time": time, "cx": cx})
