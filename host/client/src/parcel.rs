//! Rows in the form in which they travel.

use std::sync::LazyLock;

use wasmgrid_model::{Error, Result};
use wasmgrid_record::Batch;
use wasmgrid_store::Segment;

/// Some rows of one cache, for a program that only passes them on, as a backup does.
#[derive(Clone)]
pub enum Parcel {
    /// Sorted and encoded, as a node holds them.
    Sealed(Segment),
    /// In the columns that were asked for.
    Plain(Batch),
}

impl Parcel {
    /// How many rows it has.
    pub fn len(&self) -> usize {
        match self {
            Self::Sealed(segment) => segment.len(),
            Self::Plain(rows) => rows.len(),
        }
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// About the bytes that it takes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Sealed(segment) => segment.bytes(),
            Self::Plain(rows) => rows.bytes(),
        }
    }
}

pub(crate) static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

/// Encodes or decodes on another thread, so that the caller's goes on sending and receiving.
pub(crate) async fn convert<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::unavailable(format!("cannot convert rows: {error}")))
}
