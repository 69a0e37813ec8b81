//! The SDK as a job's author meets it, on the test grid.

mod emitting;
mod filters;
mod jobs;
mod reading;
#[cfg(feature = "sql")]
mod sql;
mod sums;
mod writing;

use wasmgrid_sdk::testing::Grid;
use wasmgrid_sdk::{Decimal, Record, Result};

#[derive(Debug, PartialEq, Record)]
struct Invoice {
    #[key]
    id: i64,
    #[affinity]
    customer_id: i64,
    total: Decimal,
}

/// Customers 0 to 9, each with invoices whose totals are their ids; `countries`, replicated; and `orders`, apart.
fn shop(invoices: i64) -> Grid {
    let mut grid = Grid::new();
    let mut fill = || {
        grid.new_cache("customers", "id int, name text").key(["id"]).partitions(4).create()?;
        let child = grid.new_cache("invoices", "id int, customer_id int, total decimal(12,2), note text");
        child.key(["id", "customer_id"]).affinity("customer_id").colocate_with("customers").index("total").create()?;
        grid.new_cache("countries", "code text").key(["code"]).replicated().create()?;
        grid.new_cache("orders", "customer_id int, id int")
            .key(["customer_id", "id"])
            .affinity("customer_id")
            .create()?;
        grid.load("customers", (0..10).map(|id| (id, format!("customer {id}"))))?;
        grid.load("countries", ["IN", "JP"])?;
        grid.load("invoices", (0..invoices).map(|id| (id, id % 10, id, None::<&str>)))
    };
    fill().unwrap();
    grid
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, cause: &str) {
    let Err(error) = result else { panic!("it worked, rather than fail with {cause:?}") };
    assert!(error.message().contains(cause), "{error:?} lacks {cause:?}");
}

/// Run with `TRYBUILD=overwrite` to accept changed messages.
#[test]
fn mistakes_get_clear_compile_errors() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
