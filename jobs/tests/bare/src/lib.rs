//! A guest written from the WIT's comments, as one in another language would be. It shares no code with the host.
//!
//! `total` and `hit` work on `counters`, whose columns are `id int` (the key) and `hits int`. `transfer` works on
//! `balances`, whose columns are `account int` and `side int` (the key) and `amount int`.
#![cfg(target_family = "wasm")]

wit_bindgen::generate!({ path: "../../../wit", world: "module" });

use exports::wasmgrid::job::jobs::{Guest, Job, Json};
use wasmgrid::job::types::{ColumnType, Error, Field, Values};
use wasmgrid::job::{context, data};

const INT: u8 = 2;
const WRITES: u32 = 1;
const REDUCES: u32 = 2;
const FINISHES: u32 = 4;

struct Bare;

impl Guest for Bare {
    fn list_jobs() -> Vec<Job> {
        let jobs = [("total", REDUCES | FINISHES), ("hit", WRITES), ("transfer", WRITES)];
        jobs.map(|(name, marks)| Job { name: name.into(), marks }).into()
    }

    fn run(job: u32, _: Json) -> Result<Json, String> {
        let number = [total, hit, transfer][job as usize]();
        Ok(number.map_err(|error| error.message)?.to_string().into())
    }

    fn reduce(_: u32, _: Json, parts: Vec<Json>) -> Result<Json, String> {
        let numbers = parts.iter().map(|part| String::from_utf8_lossy(part).parse::<i64>());
        Ok(numbers.sum::<Result<i64, _>>().map_err(|error| error.to_string())?.to_string().into())
    }

    fn finish(_: u32, _: Json, total: Json) -> Result<Json, String> {
        Ok([&b"{\"hits\":"[..], &total, b"}"].concat())
    }
}

fn open(cache: &str, column: &str) -> Result<u32, Error> {
    let ty = ColumnType { code: INT, precision: 0, scale: 0 };
    data::open(cache, &[Field { name: column.into(), ty, marks: 0 }])
}

fn pack(number: i64) -> Vec<u8> {
    [&[INT][..], &number.to_le_bytes()].concat()
}

fn get(cache: u32, key: &[u8]) -> Result<Option<i64>, Error> {
    Ok(data::get(cache, key)?.strip_prefix(&[INT]).and_then(|bytes| bytes.try_into().ok()).map(i64::from_le_bytes))
}

/// The sum of the hits in the scope.
fn total() -> Result<i64, Error> {
    let (mut batch, mut sum) = (data::scan(open("counters", "hits")?)?, 0);
    loop {
        let Values::Ints64(hits) = &batch.columns[0].values else { unreachable!("an int column has this layout") };
        sum += hits.iter().sum::<i64>();
        if batch.rest == 0 {
            return Ok(sum);
        }
        batch = data::next(batch.rest)?;
    }
}

/// Adds one to the hits of the affinity key, which is also the row's key.
fn hit() -> Result<i64, Error> {
    let (counters, key) = (open("counters", "hits")?, context::affinity_key());
    let hits = get(counters, &key)?.unwrap_or(0) + 1;
    data::put(counters, &key, &pack(hits))?;
    Ok(hits)
}

/// Moves 1 from side 0 of the account to side 1, if it has both. Returns what it moved.
fn transfer() -> Result<i64, Error> {
    let balances = open("balances", "amount")?;
    let [from, to] = [0, 1].map(|side| [context::affinity_key(), pack(side)].concat());
    let (Some(less), Some(more)) = (get(balances, &from)?, get(balances, &to)?) else { return Ok(0) };
    data::put(balances, &from, &pack(less - 1))?;
    data::put(balances, &to, &pack(more + 1))?;
    Ok(1)
}

export!(Bare);
