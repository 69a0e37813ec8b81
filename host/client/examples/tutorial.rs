//! The program of `docs/tutorial.md`. It makes its caches in the cluster that `WASMGRID_ADDRESS` and
//! `WASMGRID_CREDENTIALS` name, and drops them again.

use futures::TryStreamExt;
use serde_json::{Value, json};
use wasmgrid_client::{AffinityKey, CacheConfig, Credentials, Decimal, ErrorKind, Grid, Keyed, Module, Record, Result};

#[derive(Record)]
struct Customer {
    #[key]
    id: i64,
    name: String,
    country: String,
    country_code: String,
}

#[derive(Record)]
struct Invoice {
    #[key]
    invoice_id: i64,
    #[affinity]
    customer_id: i64,
    #[decimal(12, 2)]
    total: Decimal,
    genre_code: String,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let setting = |name| std::env::var(name).map_err(|_| format!("set {name}; `wasmgrid dev` prints it"));
    let (addresses, file) = (setting("WASMGRID_ADDRESS")?, setting("WASMGRID_CREDENTIALS")?);
    let grid = Grid::connect(addresses.split(','), Credentials::from_file(file)?).await?;
    Ok(run(&grid).await?)
}

/// Runs each step in turn.
pub async fn run(grid: &Grid) -> Result<()> {
    on_the_type(grid).await?;
    at_the_call(grid).await?;
    on_the_cache(grid).await?;
    break_it(grid).await?;
    ship_the_compute(grid).await?;
    replicate_the_dimensions(grid).await?;
    for name in ["countries", "genres", "refunds", "payments", "notes", "invoices", "customers"] {
        grid.drop_cache(name).await?;
    }
    Ok(())
}

async fn on_the_type(grid: &Grid) -> Result<()> {
    let customers = grid.create::<Customer>(CacheConfig::new("customers").partitions(32).backups(1)).await?;
    let invoices = grid.create::<Invoice>(CacheConfig::new("invoices").colocate_with("customers")).await?;

    let mut loader = customers.loader();
    for id in 1..=100 {
        let (country, code) = if id % 2 == 0 { ("Japan", "JP") } else { ("India", "IN") };
        let name = format!("Customer-{id}");
        loader.put(&Customer { id, name, country: country.into(), country_code: code.into() }).await?;
    }
    loader.finish().await?;

    let rows = (1..=100).flat_map(|customer_id| {
        [(1, "JAZZ"), (2, "ROCK"), (3, "JAZZ")].map(|(n, genre)| Invoice {
            invoice_id: 10 * customer_id + n,
            customer_id,
            total: Decimal::from(customer_id * n),
            genre_code: genre.into(),
        })
    });
    invoices.put_all(rows).await?;

    assert_eq!(invoices.locate((471, 47))?, customers.locate(47)?);
    println!("customer 47 and their invoices: {:?}", customers.locate(47)?);
    Ok(())
}

async fn at_the_call(grid: &Grid) -> Result<()> {
    #[derive(Record)]
    struct Note {
        text: String,
    }

    let config = CacheConfig::new("notes").colocate_with("customers");
    let notes = grid.create::<Keyed<i64, i64, Note>>(config).await?;
    let key = AffinityKey::new(1, 47);
    notes.put(&Keyed::new(key, Note { text: "prefers email".into() })).await?;
    assert_eq!(notes.get(key).await?.map(|note| note.value.text), Some("prefers email".into()));
    Ok(())
}

async fn on_the_cache(grid: &Grid) -> Result<()> {
    #[derive(Record)]
    struct Payment {
        payment_id: i64,
        customer_id: i64,
        amount: Decimal,
    }

    let config = CacheConfig::new("payments").key(["payment_id", "customer_id"]).affinity("customer_id");
    let payments = grid.create::<Payment>(config.colocate_with("customers")).await?;
    payments.put(&Payment { payment_id: 9001, customer_id: 47, amount: Decimal::from(47) }).await?;
    Ok(())
}

async fn break_it(grid: &Grid) -> Result<()> {
    #[derive(Record)]
    struct Refund {
        #[affinity] // the wrong field
        refund_id: i64,
        #[key]
        customer_id: i64,
    }

    let config = CacheConfig::new("refunds").colocate_with("customers");
    let refunds = grid.create::<Refund>(config.clone()).await?;
    let refund = Refund { refund_id: 5001, customer_id: 47 };
    let error = refunds.put(&refund).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused);
    println!("caught at the first write: {error}");

    grid.drop_cache("refunds").await?;
    grid.create::<Refund>(config.allow_orphans()).await?.put(&refund).await?;
    let summary = grid.verify("refunds", "customer_id", "customers").await?.finish().await?;
    assert_eq!(summary.misplaced, 1);
    Ok(())
}

async fn ship_the_compute(grid: &Grid) -> Result<()> {
    let top_customers = bundled("top-customers")?.job("top_customers");
    let compute = grid.compute(["customers", "invoices"]);

    let top: Value = compute.broadcast(&top_customers, &json!({"n": 1})).reduce().await?;
    assert_eq!(top, json!([{"customer_id": 100, "total": "600.00"}]));

    let parts = compute.each_partition(&top_customers, &json!({"n": 1})).parts::<Value>();
    assert_eq!(parts.try_collect::<Vec<_>>().await?.len(), 32);

    let summary: Value = compute.affinity_call(47, &bundled("customer-summary")?.only_job(), &()).await?;
    assert_eq!(summary, json!({"name": "Customer-47", "country": "India", "invoices": 3, "revenue": "282.00"}));
    println!("top: {top}\nsummary: {summary}");
    Ok(())
}

async fn replicate_the_dimensions(grid: &Grid) -> Result<()> {
    #[derive(Record)]
    struct Named {
        #[key]
        code: String,
        name: String,
    }

    let named = |(code, name): (&str, &str)| Named { code: code.into(), name: name.into() };
    let countries = grid.create::<Named>(CacheConfig::new("countries").replicated()).await?;
    countries.put_all([("IN", "India"), ("JP", "Japan")].map(named)).await?;
    let genres = grid.create::<Named>(CacheConfig::new("genres").replicated()).await?;
    genres.put_all([("JAZZ", "Jazz"), ("ROCK", "Rock")].map(named)).await?;

    let star_report = bundled("star-report")?.only_job();
    let report: Vec<Value> = grid.compute(["invoices"]).broadcast(&star_report, &()).reduce().await?;
    assert_eq!(report[0], json!({"country": "Japan", "genre": "Jazz", "revenue": "10200.00"}));
    println!("first in the star report: {}", report[0]);
    Ok(())
}

/// One of the example jobs that are checked in, built.
fn bundled(name: &str) -> Result<Module> {
    Module::from_file(format!("{}/../../jobs/built/{name}.wasm", env!("CARGO_MANIFEST_DIR")))
}
