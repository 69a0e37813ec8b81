//! Hands what a job gives to the session that called it.

use futures::TryStreamExt;
use tokio::sync::mpsc;
use tokio::time::timeout;
use wasmgrid_client::{QueryRows, QueryStream};
use wasmgrid_expr::from_column;
use wasmgrid_model::Result;

use crate::budget::Budget;
use crate::cluster::ask::{Caller, cancelled};
use crate::cluster::coordinator::{READER_WAIT_MAX, reader_is_slow};
use crate::cluster::outcome::Lot;
use crate::cluster::{Engine, Part, Rows};
use crate::threads::THREADS;

/// For results, which are all at hand.
pub async fn gather(stream: QueryStream) -> Result<Rows> {
    stream.map_ok(part).try_collect().await.map(Rows::all)
}

/// For emitted rows, which come no faster than they are read.
pub fn relay(engine: &Engine, stream: QueryStream, caller: Caller) -> Rows {
    let (budget, (reader, lots)) = (Budget::new(engine.cluster.memory(), caller.memory_bytes), mpsc::channel(1));
    let first = Lot { parts: Vec::new(), held: budget.nothing(), total: None };
    THREADS.spawn(async move {
        let last = tokio::select! {
            last = send_all(stream, &budget, &reader) => last,
            () = caller.cancel.cancelled() => Err(cancelled()),
            () = reader.closed() => return,
        };
        let _ = reader.send(last).await;
    });
    Rows::starting(first, lots, None)
}

/// Gives the lot that ends them.
async fn send_all(mut stream: QueryStream, budget: &Budget, reader: &mpsc::Sender<Result<Lot>>) -> Result<Lot> {
    let mut total = 0;
    while let Some(rows) = stream.try_next().await? {
        total += rows.len() as u64;
        let lot = Lot { held: budget.hold(rows.batch().bytes())?, parts: vec![part(rows)], total: None };
        timeout(READER_WAIT_MAX, reader.send(Ok(lot))).await.map_err(|_| reader_is_slow())?.map_err(|_| cancelled())?;
    }
    Ok(Lot { parts: Vec::new(), held: budget.nothing(), total: Some(total) })
}

fn part(rows: QueryRows) -> Part {
    Part::Arrays { rows: rows.len(), columns: rows.into_batch().columns.into_iter().map(from_column).collect() }
}
