"""Rows of every type, at the edges of each and by lot."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

COLUMNS = (
    "id int, b bool, i int, f float, d decimal(12,2), w decimal(38,10), t text, y bytes, day date, at timestamp, u uuid"
)
_FIRST, _LAST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


def rows(count: int = 300) -> list[dict[str, Any]]:
    lot = random.Random(1)
    span = (_LAST - _FIRST) // timedelta(microseconds=1)

    def choices() -> dict[str, list[object]]:
        return {
            "b": [False, True],
            "i": [-(2**63), 2**63 - 1, 0, lot.getrandbits(62)],
            "f": [float("inf"), -0.5, 0.0, lot.random()],
            "d": [Decimal("-9999999999.99"), Decimal(0), Decimal(f"{lot.randrange(10**12)}E-2")],
            "w": [Decimal(f"-{'9' * 38}E-10"), Decimal("1E+27"), Decimal(f"{lot.randrange(10**38)}E-10")],
            "t": ["", "plain", "é漢\U0001f600\0" * lot.randrange(4)],
            "y": [b"", lot.randbytes(lot.randrange(9))],
            "day": [date.min, date.max, date(1970, 1, 1), date.fromordinal(lot.randrange(1, 3_000_000))],
            "at": [_FIRST, _LAST, _FIRST + timedelta(microseconds=lot.randrange(span))],
            "u": [UUID(int=0), UUID(int=2**128 - 1), UUID(int=lot.getrandbits(128))],
        }

    return [{"id": n} | {name: lot.choice([*some, None]) for name, some in choices().items()} for n in range(count)]


def by_id(found: Any) -> list[dict[str, Any]]:
    return sorted(found, key=lambda row: row["id"])
