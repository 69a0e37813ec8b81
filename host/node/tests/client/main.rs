//! The Rust client against three nodes.

mod caches;
mod colocation;
mod conditions;
mod deadlocks;
mod defaults;
mod expiry;
mod failover;
mod feed;
mod loading;
mod opening;
mod reference;
mod sealed;
mod slow_link;
mod together;
mod transactions;

use wasmgrid_client::{Cache, CacheConfig, Decimal, Error, ErrorKind, Grid, Module, Record, Result};

#[derive(Clone, Debug, PartialEq, Record)]
struct Customer {
    #[key]
    id: i64,
    name: String,
}

#[derive(Clone, Debug, PartialEq, Record)]
struct Invoice {
    #[key]
    invoice_id: i64,
    #[affinity]
    customer_id: i64,
    #[decimal(12, 2)]
    total: Decimal,
}

fn customer(id: i64) -> Customer {
    Customer { id, name: format!("Customer-{id}") }
}

fn invoice(invoice_id: i64, customer_id: i64) -> Invoice {
    Invoice { invoice_id, customer_id, total: Decimal::new(invoice_id.into(), 2) }
}

async fn customers(grid: &Grid) -> Cache<Customer> {
    grid.get_or_create(CacheConfig::new("customers").partitions(8).backups(1)).await.unwrap()
}

async fn invoices(grid: &Grid) -> Cache<Invoice> {
    grid.get_or_create(CacheConfig::new("invoices").colocate_with("customers")).await.unwrap()
}

fn bundled(name: &str) -> Module {
    Module::from_file(format!("{}/../../jobs/built/{name}.wasm", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Asserts that the call failed with this kind of error, and that its message has each of `words`.
#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.message().contains(word)), "{error:?} lacks one of {words:?}");
    error
}

/// A generator whose seed is printed, and is `WASMGRID_SEED` if that is set.
fn seeded() -> fastrand::Rng {
    let seed = std::env::var("WASMGRID_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("WASMGRID_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}
