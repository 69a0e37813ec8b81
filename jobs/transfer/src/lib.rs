//! Moves money between two accounts. Call it with both ids as affinity keys.

use serde::{Deserialize, Serialize};
use wasmgrid_sdk::{Decimal, Record, Result, Transaction, export, job};

#[derive(Record)]
struct Account {
    #[key]
    id: i64,
    balance: Decimal,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Transfer {
    from: i64,
    to: i64,
    amount: Decimal,
}

/// The two balances afterwards.
#[derive(Deserialize, Serialize)]
struct Balances {
    from: Decimal,
    to: Decimal,
}

#[job]
fn transfer(tx: &Transaction, args: Transfer) -> Result<Balances> {
    let Transfer { from, to, amount } = args;
    if amount <= Decimal::ZERO {
        return Err(format!("the amount must be above zero, not {amount}").into());
    }
    let accounts = tx.cache::<Account>("accounts")?;
    let read =
        |id: i64| -> Result<Account> { Ok(accounts.get(id)?.ok_or_else(|| format!("there is no account {id}"))?) };
    let (mut source, mut target) = (read(from)?, read(to)?);
    if source.balance < amount {
        return Err(format!("not enough money: account {from} has {}, and {amount} is needed", source.balance).into());
    }
    if from != to {
        source.balance -= amount;
        target.balance += amount;
        accounts.put(&source)?;
        accounts.put(&target)?;
    }
    Ok(Balances { from: source.balance, to: target.balance })
}

export!(transfer);

#[cfg(test)]
mod tests;
