//! Jobs that try the host: its limits, its scope rules and its writers. They run over `accounts` and `entries`.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

use wasmgrid_sdk::{Context, Decimal, Record, Result, Transaction, export, job};

#[derive(Record)]
struct Account {
    #[key]
    id: i64,
    balance: Decimal,
}

#[derive(Record)]
struct Entry {
    #[key]
    number: i64,
    #[key]
    #[affinity]
    account: i64,
}

fn add(parts: Vec<Decimal>) -> Decimal {
    parts.into_iter().sum()
}

#[job(reduce = add)]
fn total(cx: &Context) -> Result<Decimal> {
    Ok(cx.cache::<Account>("accounts")?.scan().map(|account| account.balance).sum())
}

/// Says that it has begun, and reads only when that many milliseconds have passed.
#[job]
fn total_after(cx: &Context, millis: i64) -> Result<Decimal> {
    cx.log("begun");
    let until = cx.now().micros() + millis * 1000;
    while cx.now().micros() < until {}
    total(cx)
}

/// Sets its account's balance to that of row 0 of `rates`, as that was before it said so and let these milliseconds pass.
#[job]
fn copy_rate(tx: &Transaction, millis: i64) -> Result<Decimal> {
    let balance = tx.cache::<Account>("rates")?.get(0)?.ok_or("no rate")?.balance;
    total_after(tx, millis)?;
    tx.cache("accounts")?.put(&Account { id: tx.affinity_key()?, balance })?;
    Ok(balance)
}

#[job]
fn exists(cx: &Context, id: i64) -> Result<bool> {
    Ok(cx.cache::<Account>("accounts")?.get(id)?.is_some())
}

#[job]
fn count(cx: &Context, cache: String) -> Result<u64> {
    Ok(cx.cache::<wasmgrid_sdk::Row>(&cache)?.len())
}

#[job]
fn between(cx: &Context, bounds: (Decimal, Decimal)) -> Result<Vec<i64>> {
    Ok(cx.cache::<Account>("accounts")?.range("balance", bounds.0..bounds.1)?.map(|account| account.id).collect())
}

#[job]
fn calls(_: &Context) -> Result<u32> {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    Ok(CALLS.fetch_add(1, Ordering::Relaxed) + 1)
}

/// Adds 1 to every balance, and then fails if the scope has a negative entry. Returns what it added.
#[job(reduce = add)]
fn bonus(tx: &Transaction) -> Result<Decimal> {
    let accounts = tx.cache::<Account>("accounts")?;
    let before = total(tx)?;
    for mut account in accounts.scan() {
        account.balance += Decimal::from(1);
        accounts.put(&account)?;
    }
    if tx.cache::<Entry>("entries")?.scan().any(|entry| entry.number < 0) {
        return Err("an entry has a negative number".into());
    }
    Ok(total(tx)? - before)
}

/// Opens the account that is the affinity key, if told to, and gives `account` an entry.
#[job]
fn enter(tx: &Transaction, args: (bool, i64)) -> Result<()> {
    let (open, account) = args;
    if open {
        tx.cache("accounts")?.insert(&Account { id: tx.affinity_key()?, balance: Decimal::from(0) })?;
    }
    tx.cache("entries")?.put(&Entry { number: 1, account })
}

/// Writes, and then misbehaves in the way that it is told to.
#[job]
fn write_then(tx: &Transaction, fault: String) -> Result<String> {
    bonus(tx)?;
    misbehave(tx, fault)
}

#[job]
fn misbehave(cx: &Context, fault: String) -> Result<String> {
    fn recurse(depth: u64) -> u64 {
        if black_box(true) { black_box(recurse(depth + 1)) + 1 } else { depth }
    }
    match fault.as_str() {
        "spin" => {
            cx.log("spinning");
            loop {
                black_box(());
            }
        }
        "scan" => loop {
            black_box(total(cx)?);
        },
        "log" => loop {
            cx.log("flood");
        },
        "recurse" => Ok(recurse(0).to_string()),
        "allocate" => Ok(black_box(vec![1u8; 1 << 30]).len().to_string()),
        "result" => Ok("x".repeat(9 << 20)),
        "panic" => panic!("a needle"),
        "error" => Err("second thoughts".into()),
        _ => raw::call(&fault),
    }
}

/// Calls the host as no SDK would.
mod raw {
    #[link(wasm_import_module = "wasmgrid:job/data@1.1.0")]
    unsafe extern "C" {
        #[link_name = "get"]
        fn host_get(cache: u32, key: *const u8, length: usize, answer: *mut [usize; 4]);
    }

    pub fn call(fault: &str) -> wasmgrid_sdk::Result<String> {
        let mut answer = [0; 4];
        let length = if fault == "length" { 1 << 30 } else { 0 };
        // SAFETY: the host writes at most four words, and checks the handle and the length itself.
        unsafe { host_get(77, [0].as_ptr(), length, &raw mut answer) };
        let [_, _, message, length] = answer;
        // SAFETY: no cache has that handle, so the answer is an error, and these are its message.
        let message = unsafe { std::slice::from_raw_parts(message as *const u8, length) };
        Err(String::from_utf8_lossy(message).into_owned().into())
    }
}

export!(total, total_after, copy_rate, exists, count, between, calls, bonus, enter, write_then, misbehave);
