//! Queries.

/// A request about queries.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum SqlRequest {
    /// Runs a query.
    Query(String),
}

/// The answer to a [`SqlRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum SqlResponse {
    /// Some of the result.
    Rows(wasmgrid_record::Batch),
}
