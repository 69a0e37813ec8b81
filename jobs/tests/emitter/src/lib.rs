//! Jobs that emit rows. They run over `accounts`.

use wasmgrid_sdk::{Context, Decimal, Record, Result, Row, Transaction, Value, export, job};

#[derive(Record)]
struct Account {
    #[key]
    id: i64,
    #[decimal(12, 2)]
    balance: Decimal,
}

#[derive(Record)]
struct Line {
    number: i64,
    account: i64,
    #[decimal(12, 2)]
    amount: Decimal,
    note: String,
}

#[derive(Record)]
struct Loose {
    id: i64,
    value: Value,
}

fn add(parts: Vec<i64>) -> i64 {
    parts.into_iter().sum()
}

#[job(emits = Account)]
fn listed(cx: &Context) -> Result<()> {
    unlisted(cx)
}

#[job]
fn unlisted(cx: &Context) -> Result<()> {
    cx.cache::<Account>("accounts")?.scan().try_for_each(|account| cx.emit(&account))
}

/// Emits that many lines for each account, numbered from 0, and returns how many. After a negative number it fails.
#[job(reduce = add)]
fn spread(cx: &Context, each: i64) -> Result<i64> {
    let (mut line, mut count) = (Line { number: 0, account: 0, amount: Decimal::ZERO, note: String::new() }, 0);
    for Account { id, balance } in cx.cache::<Account>("accounts")?.scan() {
        (line.account, line.amount, line.note) = (id, balance, format!("account {id}"));
        for number in 0..each.abs() {
            line.number = number;
            cx.emit(&line)?;
        }
        count += each;
    }
    if each < 0 { Err("second thoughts".into()) } else { Ok(count) }
}

/// Adds 1 to each balance, and then does as `spread`.
#[job(reduce = add)]
fn pay(tx: &Transaction, each: i64) -> Result<i64> {
    let accounts = tx.cache::<Account>("accounts")?;
    for Account { id, balance } in accounts.scan() {
        accounts.put(&Account { id, balance: balance + Decimal::from(1) })?;
    }
    spread(tx, each)
}

/// Emits a row for each account, with the value that is listed for it, or null.
#[job]
fn loose(cx: &Context, values: Vec<(i64, Value)>) -> Result<()> {
    cx.cache::<Account>("accounts")?.scan().try_for_each(|Account { id, .. }| {
        let value = values.iter().find(|(listed, _)| *listed == id).map_or(Value::Null, |(_, value)| value.clone());
        cx.emit(&Loose { id, value })
    })
}

/// Emits a cache's rows, whatever their columns.
#[job]
fn copy(cx: &Context, cache: String) -> Result<()> {
    cx.cache::<Row>(&cache)?.scan().try_for_each(|row| cx.emit(&row))
}

/// Tries to copy account 7 into another cache, and elsewhere does nothing.
#[job(reduce = add)]
fn stray(tx: &Transaction, cache: String) -> Result<i64> {
    for account in tx.cache::<Account>("accounts")?.scan().filter(|account| account.id == 7) {
        tx.cache(&cache)?.put(&account)?;
    }
    Ok(0)
}

/// Runs a statement, emits the accounts as it leaves them, and returns its count.
#[job(emits = Account)]
fn edit(tx: &Transaction, statement: String) -> Result<u64> {
    let count = tx.sql(&statement).execute()?;
    unlisted(tx).map(|()| count)
}

export!(listed, unlisted, spread, pay, loose, copy, stray, edit);
