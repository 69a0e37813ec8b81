//! Jobs and their modules.

/// A request about jobs.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum JobRequest {
    /// Lists the running calls.
    List,
}

/// The answer to a [`JobRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum JobResponse {
    /// A line that the job logged.
    Log(String),
}
