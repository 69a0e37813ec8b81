//! Adds to an account's balance. Call it with the account's id as the affinity key, and the amount as its argument.

use wasmgrid_sdk::{Decimal, Record, Result, Transaction, export, job};

#[derive(Record)]
struct Account {
    #[key]
    id: i64,
    balance: Decimal,
}

#[job]
fn credit(tx: &Transaction, amount: Decimal) -> Result<Decimal> {
    let accounts = tx.cache::<Account>("accounts")?;
    let id = tx.affinity_key::<i64>()?;
    let mut account = accounts.get(id)?.ok_or_else(|| format!("there is no account {id}"))?;
    account.balance += amount;
    accounts.put(&account)?;
    Ok(account.balance)
}

export!(credit);

#[cfg(test)]
mod tests;
