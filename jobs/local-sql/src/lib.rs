//! Runs a query over the job's scope and the replicated caches. The query is its argument.

use wasmgrid_sdk::{Context, Result, Row, export, job};

#[job]
fn local_sql(cx: &Context, query: String) -> Result<Vec<Row>> {
    cx.sql(&query).fetch()
}

export!(local_sql);
