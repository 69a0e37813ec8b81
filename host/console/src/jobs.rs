//! Deployed jobs, triggers and running calls.

use std::time::Instant;

use axum::Json;
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use wasmgrid_client::{Error, Job, Output, Scope};
use wasmgrid_files::parse_value;

use crate::query::Shown;
use crate::{Answer, State};

/// How much of a call's results is shown.
const RESULTS_BYTES_MAX: usize = 1 << 20;

#[derive(Deserialize)]
pub struct Call {
    job: String,
    cache: String,
    /// Without one, a job runs over all the rows.
    key: Option<String>,
    args: String,
}

#[derive(Deserialize)]
pub struct Running {
    id: String,
}

pub async fn list(shared: State) -> Answer {
    let grid = &shared.watched;
    let (deployed, triggers, calls) = tokio::try_join!(grid.deployments(), grid.triggers(), grid.running_calls())?;
    let jobs = deployed.iter().flat_map(|module| {
        module.jobs.iter().map(|job| {
            let name = format!("{}:{}", module.name, job.name);
            json!({ "name": name, "writes": job.writes, "hash": module.hash(), "bytes": module.bytes })
        })
    });
    let triggers = triggers.iter().map(|it| {
        json!({ "name": it.name, "cache": it.cache, "job": it.job, "state": it.state, "pending": it.pending_keys, "error": it.error })
    });
    let calls = calls.iter().map(|it| {
        let (id, kind, micros) = (it.id.to_string(), it.kind.to_string(), it.elapsed.as_micros() as u64);
        json!({ "id": id, "kind": kind, "what": it.what, "nodes": it.nodes, "micros": micros })
    });
    Ok(Json(
        json!({ "jobs": Vec::from_iter(jobs), "triggers": Vec::from_iter(triggers), "calls": Vec::from_iter(calls) }),
    ))
}

pub async fn run(shared: State, Json(Call { job, cache, key, args }): Json<Call>) -> Answer {
    let args: &RawValue = serde_json::from_str(if args.trim().is_empty() { "null" } else { &args })
        .map_err(|error| Error::refused(format!("the arguments are not JSON: {error}")))?;
    let (compute, job) = (shared.grid.compute([&cache]), Job::named(&job));
    let column = shared.grid.untyped(&cache).await?.schema().affinity_column().clone();
    let info = compute.broadcast(&job, args).describe().await?.clone();
    let scope = match key {
        Some(key) => Scope::AffinityKey(parse_value(column.ty, &key).map_err(|error| error.context(&column.name))?),
        None if info.writes => Scope::EachPartition,
        None => Scope::Broadcast,
    };
    let (start, mut outputs) = (Instant::now(), compute.call(scope, &job, args).outputs::<Box<RawValue>>(info.reduces));
    let (mut shown, mut results, mut result_bytes, mut row_bytes, mut read) =
        (Shown::default(), Vec::new(), 0, 0, (0, 0));
    while let Some(output) = outputs.try_next().await? {
        match output {
            Output::Rows(rows) => {
                row_bytes += rows.batch().bytes();
                shown.add(&rows);
            }
            Output::Result(part) => {
                read = (read.0 + part.rows_read, read.1 + part.bytes_read);
                result_bytes += part.result.get().len();
                let text = if result_bytes > RESULTS_BYTES_MAX { "(too large to show)" } else { part.result.get() };
                results.push(json!({ "text": text, "nodes": part.nodes }));
            }
        }
    }
    Ok(Json(json!({
        "results": results,
        "table": shown.json(),
        "rowsRead": read.0,
        "bytesRead": read.1,
        "bytesSent": result_bytes + row_bytes,
        "micros": start.elapsed().as_micros() as u64,
    })))
}

pub async fn cancel(shared: State, Json(Running { id }): Json<Running>) -> Answer {
    shared.grid.cancel(id.parse()?).await?;
    Ok(Json(json!({})))
}
