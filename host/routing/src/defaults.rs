//! Completing new rows before they are routed, since a default may be part of their key.

use wasmgrid_model::{CacheDef, Result};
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
        cache.complete((columns, rows), count, now, |column| self.identities(cache, column, count)).await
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
