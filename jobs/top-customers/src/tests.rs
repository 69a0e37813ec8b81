use wasmgrid_sdk::testing::Grid;

use super::*;

fn invoices(placed_by: &str) -> Result<Grid> {
    let mut grid = Grid::new();
    let columns = "invoice_id int, customer_id int, total decimal(12,2)";
    grid.new_cache("invoices", columns).key(["invoice_id", "customer_id"]).affinity(placed_by).create()?;
    grid.load("invoices", (0..300).map(|id| (id, id % 100, id % 50)))?;
    Ok(grid)
}

#[test]
fn the_largest_come_first_and_ties_go_to_the_lower_id() -> Result<()> {
    let grid = invoices("customer_id")?;
    let wanted =
        [(49, 147), (99, 147), (48, 144)].map(|(customer_id, total)| Revenue { customer_id, total: total.into() });
    assert_eq!(grid.broadcast::<top_customers>("invoices", Top { n: 3 })?.value::<Vec<Revenue>>()?, wanted);
    assert_eq!(grid.each_partition::<top_customers>("invoices", Top { n: 3 })?.value::<Vec<Revenue>>()?, wanted);
    Ok(())
}

#[test]
fn it_gives_ten_unless_told_otherwise() -> Result<()> {
    let grid = invoices("customer_id")?;
    for (args, count) in [(None, 10), (Some(Top { n: 0 }), 0), (Some(Top { n: usize::MAX }), 100)] {
        assert_eq!(grid.broadcast::<top_customers>("invoices", args)?.value::<Vec<Revenue>>()?.len(), count);
    }
    Ok(())
}

#[test]
fn invoices_placed_by_another_column_are_refused() -> Result<()> {
    let refused = invoices("invoice_id")?.broadcast::<top_customers>("invoices", ());
    assert!(refused.is_err_and(|error| error.message().contains("`customer_id` is marked #[affinity]")));
    Ok(())
}
