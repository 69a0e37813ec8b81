//! SQL within a transaction. The transaction is lent to the node that runs a statement, which takes the steps that it needs.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use wasmgrid_model::Result;
use wasmgrid_net::message::{AsOf, unexpected};
use wasmgrid_record::Batch;

use super::Transaction;
use crate::{Query, QueryStream};

impl Transaction {
    /// As [`Grid::sql`](crate::Grid::sql). The statement sees the transaction's writes so far, and locks what it reads
    /// against other writers: the affinity keys that its conditions name, or else every partition of the cache.
    /// If it fails, so does the transaction.
    pub fn sql(&self, text: impl Into<String>) -> Query {
        let mut query = self.0.grid.sql(text);
        (query.request.as_of, query.within) = (AsOf::Now, Some(self.clone()));
        query
    }

    pub(crate) async fn stream(&self, mut query: Query) -> Result<QueryStream> {
        let start = async {
            let (lent, _others_wait) = self.0.lend().await?;
            query.request.within = Some(lent);
            let mut stream = query.start().await?.ok_or_else(unexpected)?;
            let stays = std::mem::take(&mut stream.done.stays);
            // The statement may have used a cache that is newer than this client's map.
            let map = self.0.grid.map();
            if stays.iter().any(|stay| !map.groups.contains_key(&stay.at.group)) {
                Box::pin(self.0.grid.refresh()).await?;
            }
            self.0.take_over(stays)?;
            Ok(stream)
        };
        let stream = self.0.whole(start).await?;
        Ok(QueryStream { parts: self.tend(stream.parts), ..stream })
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
