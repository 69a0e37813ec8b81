//! Queries within a transaction: a node says what one reads, the transaction locks that, and then it runs.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use wasmgrid_model::Result;
use wasmgrid_net::message::{AsOf, SqlQuery, SqlRequest, SqlResponse, unexpected};
use wasmgrid_record::Batch;
use wasmgrid_routing::{Policy, Route};

use super::Transaction;
use super::parts::STEPS_AT_ONCE;
use crate::{Query, QueryStream};

impl Transaction {
    /// As [`Grid::sql`](crate::Grid::sql). The query sees the transaction's writes so far, and locks what it reads
    /// against other writers: the affinity keys that its conditions name, or else every partition of the cache.
    pub fn sql(&self, text: impl Into<String>) -> Query {
        let mut query = self.0.grid.sql(text);
        (query.request.as_of, query.within) = (AsOf::Within(self.0.id), Some(self.clone()));
        query
    }

    pub(crate) async fn stream(&self, mut query: Query) -> Result<QueryStream> {
        let start = async {
            self.lock_for(&mut query.request).await?;
            query.start().await
        };
        let QueryStream { columns, parts } = self.0.whole(start).await?;
        Ok(QueryStream { columns, parts: self.tend(parts) })
    }

    async fn lock_for(&self, query: &mut SqlQuery) -> Result<()> {
        let answer = self.0.grid.router.call(Route::Any, Policy::READ, |_| SqlRequest::Locks(query.clone())).await?;
        let SqlResponse::Locks(locks) = answer.into_sql()? else { return Err(unexpected()) };
        let steps: Vec<_> = locks.iter().map(|lock| self.0.lock(lock.clone())).collect();
        stream::iter(steps).buffer_unordered(STEPS_AT_ONCE).try_collect::<()>().await?;
        query.locked = locks;
        Ok(())
    }

    /// Reading rows is work of the transaction, which is not idle meanwhile and fails if that does.
    fn tend(&self, rows: BoxStream<'static, Result<Batch>>) -> BoxStream<'static, Result<Batch>> {
        let next = |(parts, mut rows): (Arc<super::Parts>, BoxStream<'static, Result<Batch>>)| async move {
            let batch = parts.whole(rows.try_next()).await?;
            Ok(batch.map(|batch| (batch, (parts, rows))))
        };
        stream::try_unfold((self.0.clone(), rows), next).fuse().boxed()
    }
}
