"""Values of every type, for the checks of psycopg and asyncpg."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

STORED: dict[str, list[object]] = {
    "boolean": [True, False],
    "smallint": [-(2**15), 2**15 - 1],
    "integer": [-(2**31), 2**31 - 1],
    "bigint": [-(2**63), 2**63 - 1],
    "real": [1.5, -0.25],
    "double precision": [0.1, -1e300, 5e-324, float("inf")],
    "numeric(38,10)": [Decimal("-9999999999999999999999999999.9999999999"), Decimal("1E-10"), Decimal(0)],
    "numeric(38,0)": [Decimal("9" * 38), Decimal(10000)],
    "numeric(5,2)": [Decimal("-0.05"), Decimal("100.00")],
    "text": ["", "NULL", 'a\tb\\N\r\n"😀",{}', "\\."],
    "varchar(5)": ["Zoë"],
    "bytea": [b"", bytes(range(256))],
    "date": [date(2, 1, 1), date(9998, 12, 31)],
    "timestamp": [datetime.fromisoformat("1969-12-31 23:59:59.999999")],
    "timestamptz": [datetime(2024, 2, 29, 23, 59, 59, 100, UTC)],
    "uuid": [UUID(int=2**127 + 5)],
}
"""The types that a column can have."""

COMPUTED: dict[str, list[object]] = {
    "numeric": [Decimal("1.25"), Decimal("-12345678901234567890.5")],
    "time": [time(0, 0), time(23, 59, 59, 999999)],
    "interval": [timedelta(days=-3, microseconds=5), timedelta(0)],
    "integer[]": [[1, None, -3], []],
    "bigint[]": [[2**40]],
    "text[]": [["a b", "", None, "NULL", 'q"\\']],
    "double precision[]": [[0.5]],
    "numeric(5,2)[]": [[Decimal("1.5"), Decimal("2.25")]],
    "bytea[]": [[b"\0\\"]],
    "date[]": [[date(2020, 1, 2)]],
    "timestamptz[]": [[datetime(2020, 1, 2, 3, 4, 5, 6, UTC)]],
    "uuid[]": [[UUID(int=7)]],
}
"""Those that only expressions have."""

COLUMNS = ", ".join(f"c{at} {kind}" for at, kind in enumerate(STORED))
ROWS = [(n, *(values[n] if n < len(values) else None for values in STORED.values())) for n in range(5)]
SLOW = "select max(a * b % 1001) from generate_series(1, 1000000) a, generate_series(1, 1000000) b"
