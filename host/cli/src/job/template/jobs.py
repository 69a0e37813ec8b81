"""Jobs that run where the rows are: `wasmgrid run jobs.py --cache invoices --broadcast`."""

from decimal import Decimal

from wasmgrid.guest import Context, job


@job(reduce=sum)
def big_spenders(cx: Context, args: dict[str, str] | None) -> int:
    """How many customers have spent at least so much. Each one's invoices are all in one place."""
    at_least = Decimal((args or {}).get("at_least", "1000"))
    invoices = cx.cache("invoices", ["customer_id", "total"])
    return sum(sum(row["total"] for row in rows) >= at_least for _, rows in invoices.by_affinity())
