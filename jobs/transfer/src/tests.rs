use wasmgrid_sdk::testing::Grid;

use super::*;

fn bank() -> Result<Grid> {
    let mut grid = Grid::new();
    grid.new_cache("accounts", "id int, balance decimal(4,2)").key(["id"]).create()?;
    grid.load("accounts", [(1, "10.00"), (2, "0.00"), (3, "99.99")])?;
    Ok(grid)
}

fn pay(grid: &Grid, from: i64, to: i64, amount: &str) -> Result<String> {
    let args = Transfer { from, to, amount: amount.parse()? };
    let after: Balances = grid.affinity_call_many::<transfer>("accounts", [from, to], args)?.value()?;
    Ok(format!("{} {}", after.from, after.to))
}

fn balances(grid: &Grid) -> Result<Vec<String>> {
    let mut accounts = grid.rows::<Account>("accounts")?;
    accounts.sort_by_key(|account| account.id);
    Ok(accounts.iter().map(|account| account.balance.to_string()).collect())
}

#[test]
fn money_moves_exactly_and_none_is_made() -> Result<()> {
    let grid = bank()?;
    assert_eq!(pay(&grid, 1, 2, "2.5")?, "7.50 2.50");
    assert_eq!(pay(&grid, 1, 1, "7.50")?, "7.50 7.50");
    assert_eq!(pay(&grid, 1, 2, "7.50")?, "0.00 10.00");
    assert_eq!(balances(&grid)?, ["0.00", "10.00", "99.99"]);
    Ok(())
}

#[test]
fn a_refused_transfer_changes_nothing() -> Result<()> {
    let grid = bank()?;
    for (from, to, amount, cause) in [
        (1, 2, "10.01", "not enough money"),
        (1, 1, "10.01", "not enough money"),
        (1, 99, "1", "no account 99"),
        (99, 1, "1", "no account 99"),
        (1, 2, "0", "above zero"),
        (2, 1, "-1", "above zero"),
        (1, 2, "0.001", "does not fit"),
        (1, 3, "0.01", "does not fit"),
    ] {
        assert!(pay(&grid, from, to, amount).is_err_and(|error| error.message().contains(cause)), "{cause}");
    }
    let one_key = grid.affinity_call::<transfer>("accounts", 1, Transfer { from: 1, to: 2, amount: Decimal::ONE });
    assert!(one_key.is_err_and(|error| error.message().contains("outside this job's scope")));
    assert_eq!(balances(&grid)?, ["10.00", "0.00", "99.99"]);
    Ok(())
}
