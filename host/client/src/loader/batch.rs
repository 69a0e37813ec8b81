//! One batch of a load, on its way to its partition.
//!
//! A large batch of whole rows is sealed here, once. It then travels, is logged and is kept by every copy in that form,
//! which is several times smaller, and spares the nodes nearly all work for each row.

use std::sync::Arc;

use tokio::sync::Semaphore;
use wasmgrid_model::{Change, ChangeKind, Error, ErrorKind, PartitionId, Result, SealedRows};
use wasmgrid_net::message::{DataRequest, Response, unexpected};
use wasmgrid_record::Batch;
use wasmgrid_routing::{Attempt, Policy, Route};
use wasmgrid_store::Segment;

use crate::parcel::convert;
use crate::{Parcel, UntypedCache};

/// Fewer rows would make a segment that is merged with others at once.
pub(super) const SEALED_ROWS_MIN: usize = 1024;

/// What a loader does with its rows.
#[derive(Clone, Debug)]
pub(super) struct Writer {
    pub cache: UntypedCache,
    pub kind: ChangeKind,
    pub columns: Vec<u16>,
    /// A permit for each batch that may be sealed at once.
    pub cores: Arc<Semaphore>,
}

/// A batch that was applied.
#[derive(Debug)]
pub(super) struct Written {
    /// How many rows it wrote or removed.
    pub rows: u64,
    pub sent_bytes: usize,
}

impl Writer {
    /// Whether a row replaces any other with its key, whole, which is what a segment does.
    pub fn replaces_rows(&self) -> bool {
        self.kind == ChangeKind::Put && self.columns.len() == self.cache.schema().stored().len()
    }

    pub fn change(&self, rows: Batch) -> Change {
        Change { cache: self.cache.definition().id, kind: self.kind, columns: self.columns.clone(), rows }
    }

    /// Hands the rows back if it fails.
    pub async fn write(&self, partition: u32, parcel: Parcel) -> Result<Written, (Error, Batch)> {
        let count = parcel.len() as u64;
        match parcel {
            Parcel::Sealed(segment) => {
                let outcome = self.load(partition, count, &segment.to_bytes()).await;
                outcome.map_err(|error| (error, self.unseal(&segment).expect("the segment fits the cache")))
            }
            Parcel::Plain(rows) => {
                let change = Arc::new(self.change(rows));
                let outcome = match self.seal(&change).await {
                    Some(sealed) => self.load(partition, count, &sealed).await,
                    None => self.write_plain(&change.rows).await,
                };
                outcome.map_err(|error| (error, Arc::unwrap_or_clone(change).rows))
            }
        }
    }

    pub fn unseal(&self, segment: &Segment) -> Result<Batch> {
        segment.rows(self.cache.schema(), &self.columns)
    }

    /// The rows as one segment, if they are fit for that. Any fault in them is reported by the plain write.
    async fn seal(&self, change: &Arc<Change>) -> Option<Vec<u8>> {
        if !self.replaces_rows() || change.rows.len() < SEALED_ROWS_MIN {
            return None;
        }
        let (cache, change) = (self.cache.definition().clone(), change.clone());
        let seal = move || {
            change.check(&cache).ok()?;
            let [segment] = Segment::seal_hastily(&cache.schema, &change.columns, &change.rows).try_into().ok()?;
            Some(Segment::to_bytes(&segment))
        };
        let _core = self.cores.acquire().await;
        convert(seal).await.ok()?
    }

    async fn write_plain(&self, rows: &Batch) -> Result<Written> {
        let written = self.cache.write_together(self.kind, &self.columns, rows).await?;
        Ok(Written { rows: written, sent_bytes: rows.bytes() })
    }

    /// `rows` counts those that a later one with the same key has pushed out of the segment, as a plain write does.
    async fn load(&self, partition: u32, rows: u64, segment: &[u8]) -> Result<Written> {
        let (cache, columns) = (self.cache.definition(), self.cache.schema().columns.len() as u16);
        let send = |attempt: Attempt| async move {
            let rows = SealedRows { cache: cache.id, columns, segment: segment.to_vec() };
            match attempt.call(DataRequest::Load { id: attempt.write_id(), partition, rows }).await? {
                Response::Done => Ok(()),
                _ => Err(unexpected().with_kind(ErrorKind::OutcomeUnknown)),
            }
        };
        let route = Route::Primary(PartitionId::new(cache.group, partition));
        self.cache.grid.router.retry(route, Policy::WRITE, send).await?;
        Ok(Written { rows, sent_bytes: segment.len() })
    }
}
