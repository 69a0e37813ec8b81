//! A guest written from the WIT's comments, as one in another language would be. It shares no code with the host.
//!
//! Both jobs work on `counters`, whose columns are `id int` (the key) and `hits int`.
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
        vec![Job { name: "total".into(), marks: REDUCES | FINISHES }, Job { name: "hit".into(), marks: WRITES }]
    }

    fn run(job: u32, _: Json) -> Result<Json, String> {
        let number = if job == 0 { total() } else { hit() };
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

fn open() -> Result<u32, Error> {
    let ty = ColumnType { code: INT, precision: 0, scale: 0 };
    data::open("counters", &[Field { name: "hits".into(), ty, marks: 0 }])
}

/// The sum of the hits in the scope.
fn total() -> Result<i64, Error> {
    let (mut batch, mut sum) = (data::scan(open()?)?, 0);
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
    let (counters, key) = (open()?, context::affinity_key());
    let hits = match data::get(counters, &key)?[..] {
        [INT, a, b, c, d, e, f, g, h] => i64::from_le_bytes([a, b, c, d, e, f, g, h]) + 1,
        _ => 1,
    };
    data::put(counters, &key, &[&[INT][..], &hits.to_le_bytes()].concat())?;
    Ok(hits)
}

export!(Bare);
