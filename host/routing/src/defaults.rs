//! Completing new rows before they are routed, since a default may be part of their key.

use tokio::time::Instant;
use wasmgrid_model::{CacheDef, Result, timestamp_at};
use wasmgrid_net::message::{AdminRequest, AdminResponse, Response, unexpected};
use wasmgrid_record::{Batch, Timestamp};

use crate::{Policy, Route, Router};

impl Router {
    /// Gives `count` new rows, which hold these `columns`, a column for each default, identity and hidden key that they
    /// lack. It makes a round trip only when a block of identities runs out.
    pub async fn complete(
        &self,
        cache: &CacheDef,
        columns: &mut Vec<u16>,
        rows: &mut Batch,
        count: usize,
        now: Timestamp,
    ) -> Result<()> {
        let lacking = cache.defaults_left_out(columns).collect();
        cache.complete((columns, rows), lacking, count, now, |column| self.identities(cache, column, count)).await
    }

    /// The same for the key's columns alone, at the cluster's time. The primary knows which rows need the others.
    pub async fn complete_key(&self, cache: &CacheDef, columns: &mut Vec<u16>, rows: &mut Batch) -> Result<()> {
        // With no column, a batch cannot say how many rows it has.
        let count = if columns.is_empty() { 1 } else { rows.len() };
        let (lacking, now) =
            (cache.key_left_out(columns).collect(), timestamp_at(self.shared.ids.micros(Instant::now())));
        cache.complete((columns, rows), lacking, count, now, |column| self.identities(cache, column, count)).await
    }

    /// The first of `count` identities of a column, in a row, which nobody else gets.
    pub async fn identities(&self, cache: &CacheDef, column: u16, count: usize) -> Result<i64> {
        let fetch = |count| Box::pin(self.fetch_identities(cache, column, count));
        self.shared.identities.lock().await.take(cache, column, count as u64, fetch).await
    }

    async fn fetch_identities(&self, cache: &CacheDef, column: u16, count: u64) -> Result<i64> {
        // A repeat only leaves a gap, so it is as harmless as a read's.
        let answer = self.call(Route::Any, Policy::READ, |_| AdminRequest::Identities(cache.id, column, count)).await?;
        let Response::Admin(answer) = answer else { return Err(unexpected()) };
        if let AdminResponse::Identities(first) = *answer { Ok(first) } else { Err(unexpected()) }
    }
}
