use wasmgrid_sdk::testing::Grid;

use super::*;

#[test]
fn a_credit_is_exact_or_changes_nothing() -> Result<()> {
    let mut grid = Grid::new();
    grid.new_cache("accounts", "id int, owner text, balance decimal(12,2)").key(["id"]).create()?;
    grid.load("accounts", [(1, "One", "10.00")])?;

    assert_eq!(grid.affinity_call::<credit>("accounts", 1, "1.50")?.value::<String>()?, "11.50");
    for (id, amount, cause) in [(1, "0.001", "does not fit"), (1, "lots", "not a decimal"), (2, "1", "no account 2")] {
        assert!(
            grid.affinity_call::<credit>("accounts", id, amount).is_err_and(|error| error.message().contains(cause))
        );
    }
    assert_eq!(grid.rows::<Account>("accounts")?[0].balance.to_string(), "11.50");
    Ok(())
}
