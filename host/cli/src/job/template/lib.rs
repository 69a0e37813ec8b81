//! Test with `cargo test`. Run with `wasmgrid run . --cache invoices --broadcast --args '{"at_least": "100"}'`.

use serde::{Deserialize, Serialize};
use wasmgrid_sdk::{Context, Decimal, Record, Result, export, job};

/// The columns that the job reads. The cache may have more.
#[derive(Record)]
struct Invoice {
    total: Decimal,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
struct Filter {
    at_least: Decimal,
}

/// Runs on each node, over that node's rows.
#[job(reduce = add)]
fn revenue(cx: &Context, filter: Filter) -> Result<Decimal> {
    let totals = cx.cache::<Invoice>("invoices")?.scan().map(|invoice| invoice.total);
    Ok(totals.filter(|total| *total >= filter.at_least).sum())
}

/// Merges the nodes' results.
fn add(parts: Vec<Decimal>) -> Decimal {
    parts.iter().sum()
}

export!(revenue);

#[cfg(test)]
mod tests {
    use wasmgrid_sdk::testing::Grid;

    use super::*;

    #[test]
    fn small_invoices_are_left_out() -> Result<()> {
        let mut grid = Grid::new();
        grid.new_cache("invoices", "id int, total decimal(12,2)").key(["id"]).create()?;
        grid.load("invoices", [(1, "19.99"), (2, "100.00"), (3, "250.50")])?;

        let total: Decimal = grid.broadcast::<revenue>("invoices", Filter { at_least: 100.into() })?.value()?;
        assert_eq!(total.to_string(), "350.50");
        Ok(())
    }
}
