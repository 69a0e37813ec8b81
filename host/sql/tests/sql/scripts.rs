//! Runs each file in `files/` and `writing/` under several placements of the same rows.

use async_trait::async_trait;
use futures::TryStreamExt;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};
use wasmgrid_client::{CacheSpec, Error, Grid, Value};
use wasmgrid_node::testing::TestCluster;

use crate::{colocated, fill, replicated, spec};

const PEOPLE: [&str; 6] = [
    "1,Ada,SE,36,1.5,1990-12-10",
    "2,Bo,SE,41,1e-20,1985-01-31",
    "3,Cy,NO,,1e30,2000-02-29",
    "4,Di,,29,,9999-12-31",
    "5,Ed,XX,41,-0.0,",
    "6,Flo,NO,18,0.0,2008-06-01",
];
const ORDERS: [&str; 9] = [
    "10,1,9.99,pen,2026-01-01T10:00:00Z",
    "11,1,0.01,ink,2026-01-02T00:00:00Z",
    "12,1,,pen,",
    "20,2,100.00,desk,2026-02-01T23:59:59.999999Z",
    "30,3,5.50,ink,2026-02-03T08:00:00Z",
    "31,3,5.50,,2026-03-01T08:00:00Z",
    "50,5,-2.25,pen,2026-03-05T12:00:00Z",
    "70,7,1.00,lamp,2026-03-06T12:00:00Z",
    "71,7,2.00,lamp,2026-03-07T12:00:00Z",
];
const LANDS: [&str; 3] = ["SE,Sweden", "NO,Norway", "FI,Finland"];
const EXTREMES: [&str; 4] = [
    "1,9223372036854775807,99999999999999999999999999999999999999",
    "2,1,99999999999999999999999999999999999999",
    "3,-9223372036854775808,-99999999999999999999999999999999999999",
    "4,9223372036854775807,99999999999999999999999999999999999999",
];

fn placements() -> Vec<(&'static str, [CacheSpec; 4])> {
    let people = spec("People", "Id int, Name text, Land text, Age int, Score float, Born date", "Id");
    let columns = "OrderId int, PersonId int, Total decimal(12,2), \"Item Name\" text, Placed timestamp";
    let (by_order, by_person) = (spec("orders", columns, "OrderId"), spec("orders", columns, "PersonId,OrderId"));
    let (lands, extremes) =
        (spec("lands", "Code text, NAME text", "Code"), spec("far-out", "id int, n int, d decimal(38,0)", "id"));
    let apart = [people.clone(), by_order.clone(), lands.clone(), extremes.clone()];
    let star = [people.clone(), colocated(by_person.clone(), "People"), replicated(lands.clone()), extremes.clone()];
    let indexed =
        |spec: CacheSpec| CacheSpec { indexes: spec.columns.iter().map(|it| it.name.clone()).collect(), ..spec };
    vec![
        ("each by its own key", apart.clone()),
        ("placed alike by chance", [people.clone(), by_person, lands.clone(), extremes.clone()]),
        ("colocated, with lands replicated", star.clone()),
        ("the same, with every column indexed", star.map(indexed)),
        ("people replicated", [replicated(people), by_order, lands, extremes]),
        ("all replicated", apart.clone().map(replicated)),
        ("one partition each", apart.map(|spec| CacheSpec { partitions: Some(1), ..spec })),
    ]
}

#[tokio::test]
async fn every_file_passes_under_every_placement() {
    run_files("files", &[&[false, true]]).await;
}

#[tokio::test]
async fn every_file_that_writes_passes_under_every_placement() {
    run_files("writing", &[&[false], &[true]]).await;
}

/// The caches are filled anew for each round, which runs all files as if they were large, or not, or both.
async fn run_files(folder: &str, rounds: &[&[bool]]) {
    let cluster = TestCluster::start(3).await;
    let (grid, mut faults) = (cluster.grid(), Vec::new());
    for ((placement, specs), round) in placements().iter().flat_map(|it| rounds.iter().map(move |round| (it, round))) {
        for (spec, lines) in specs.iter().zip([&PEOPLE[..], &ORDERS, &LANDS, &EXTREMES]) {
            fill(&grid, spec, lines).await;
        }
        for &large in *round {
            let mut runner = Runner::new(|| async { Ok(Connection { grid: grid.clone(), large }) });
            for file in std::fs::read_dir(format!("{}/tests/sql/{folder}", env!("CARGO_MANIFEST_DIR"))).unwrap() {
                for record in sqllogictest::parse_file(file.unwrap().path()).unwrap() {
                    let fault = runner.run_async(record).await.err();
                    faults.extend(fault.map(|fault| format!("{placement}, large {large}: {fault}")));
                }
            }
            assert!(faults.is_empty(), "{}", faults.join("\n"));
        }
        for spec in specs.iter().rev() {
            grid.drop_cache(&spec.name).await.unwrap();
        }
    }
}

struct Connection {
    grid: Grid,
    large: bool,
}

#[async_trait]
impl AsyncDB for Connection {
    type Error = Error;
    type ColumnType = DefaultColumnType;

    /// A query that starts with `/* names */` gets its columns' names and types instead of its rows.
    async fn run(&mut self, text: &str) -> Result<DBOutput<DefaultColumnType>, Error> {
        let mut result = self.grid.sql(text).assume_large(self.large).stream().await?;
        let types = vec![DefaultColumnType::Any; result.columns().len()];
        if types.is_empty() {
            return Ok(DBOutput::StatementComplete(result.rows_changed().unwrap_or(0)));
        }
        if text.starts_with("/* names */") {
            return Ok(DBOutput::Rows {
                types,
                rows: result.columns().iter().map(|it| vec![it.to_string()]).collect(),
            });
        }
        let mut rows = Vec::new();
        while let Some(part) = result.try_next().await? {
            rows.extend(part.iter().map(|row| row.values().iter().map(Value::to_string).collect()));
        }
        Ok(DBOutput::Rows { types, rows })
    }

    async fn shutdown(&mut self) {}
}
