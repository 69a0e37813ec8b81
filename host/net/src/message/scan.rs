//! Reads of whole partitions.

/// A read of whole partitions, sent to their primary.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum ScanRequest {
    /// Counts rows.
    Len(wasmgrid_model::CacheId),
}

/// The answer to a [`ScanRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum ScanResponse {
    /// How many rows there are.
    Len(u64),
}
