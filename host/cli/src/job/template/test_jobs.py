from decimal import Decimal

from wasmgrid.guest.testing import Grid

from jobs import big_spenders


def test_each_customer_counts_once() -> None:
    grid = Grid()
    columns = "invoice_id int, customer_id int, total decimal(12,2)"
    grid.create_cache("invoices", columns, key=["invoice_id", "customer_id"], affinity="customer_id")
    grid.load("invoices", [{"invoice_id": n, "customer_id": n % 10, "total": Decimal(n)} for n in range(20)])
    assert grid.broadcast(big_spenders, "invoices", {"at_least": "24"}).value == 3
