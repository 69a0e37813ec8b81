//! The entries of wasmgrid and Valkey in the race. `benches/peers/run` starts it, and it takes the steps of
//! `java/race/Race.java`.

mod connection;
mod meter;
mod transfers;
mod valkey;
mod wasmgrid;

use std::error::Error;
use std::time::Duration;

use wasmgrid_workload::{self as workload, Customer, INVOICES_EACH};

use meter::Meter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NODES: usize = 3;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [system, sizes, warm, time, repeats] = &arguments[..] else {
        return Err("usage: race SYSTEM SIZES WARM_SECONDS SECONDS REPEATS; benches/peers/run passes these".into());
    };
    let (warm, time) = (Duration::try_from_secs_f64(warm.parse()?)?, Duration::try_from_secs_f64(time.parse()?)?);
    let meters = |version: &str| -> Result<Vec<Meter>> {
        sizes
            .split(',')
            .map(|size| Ok(Meter { version: version.into(), customers: size.parse()?, warm, time }))
            .collect()
    };
    match system.as_str() {
        "wasmgrid" if std::env::var("RACE_ONLY").is_ok_and(|only| only == "feed") => {
            wasmgrid::race_feed(&meters(env!("CARGO_PKG_VERSION"))?, repeats.parse()?)
        }
        "wasmgrid" => wasmgrid::race(&meters(env!("CARGO_PKG_VERSION"))?, repeats.parse()?),
        "valkey" => valkey::race(&meters(&valkey::version()?)?),
        _ => Err(format!("there is no system {system}; there are wasmgrid and valkey").into()),
    }
}

fn customer(id: i64) -> Customer {
    let (country, country_code) = (workload::home_country(id).into(), workload::country(id).0.into());
    Customer { id, name: format!("Customer-{id}"), country, country_code }
}

/// What a timed put writes.
fn renamed(id: i64) -> Customer {
    Customer { id, name: format!("Renamed-{id}"), country: "India".into(), country_code: "IN".into() }
}

fn revenue(id: i64) -> i64 {
    (1..=INVOICES_EACH).map(|seq| workload::invoice_total(id, seq)).sum()
}
