use wasmgrid_sdk::testing::{Grid, Scope};

use super::*;

#[test]
fn it_sums_one_customer_alone() -> Result<()> {
    let mut grid = Grid::new();
    grid.new_cache("customers", "id int, name text, country text").key(["id"]).partitions(1).create()?;
    let invoices = grid.new_cache("invoices", "id int, customer_id int, total decimal(12,2)");
    invoices.key(["id", "customer_id"]).affinity("customer_id").colocate_with("customers").create()?;
    grid.load("customers", [(1, "One", "India"), (2, "Two", "Japan")])?;
    grid.load("invoices", [(11, 1, "1.50"), (12, 1, "2.25"), (21, 2, "100")])?;

    let wanted = Summary { name: "One".into(), country: "India".into(), invoices: 2, revenue: "3.75".parse()? };
    assert_eq!(grid.run("customers", Scope::key(1), customer_summary)?, wanted);
    let unknown = grid.run("customers", Scope::key(3), customer_summary);
    assert_eq!(unknown.unwrap_err().message(), "there is no customer 3");
    Ok(())
}
