//! Everything that travels between processes.
//!
//! The release before must read it all, and rkyv's layout cannot change. So a release only adds variants, boxed and at
//! the end, and raises [`VERSION`](wasmgrid_model::VERSION). It sends a new request once the map has that version, and
//! a new answer only to a new request. `wire.txt` holds it to that.

mod admin;
mod data;
mod feed;
mod job;
mod peer;
mod scan;
mod snapshot;
mod sql;
mod transaction;

pub use admin::*;
pub use data::*;
pub use feed::*;
pub use job::*;
pub use peer::*;
pub use scan::*;
pub use snapshot::*;
pub use sql::*;
pub use transaction::*;

/// What a client or node asks of a node. Large variants are boxed, as every message is as long as the longest.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Request {
    /// Reads and writes of rows.
    Data(DataRequest),
    /// Reads of whole partitions.
    Scan(Box<ScanRequest>),
    /// The map, the catalog and the cluster.
    Admin(Box<AdminRequest>),
    /// Jobs and their modules.
    Job(Box<JobRequest>),
    /// Queries.
    Sql(Box<SqlRequest>),
    /// Raft, leases and replication.
    Peer(Box<PeerRequest>),
    /// Snapshots.
    Hold(Hold),
    /// Transactions.
    Transaction(Box<TransactionRequest>),
    /// Change feeds.
    Feed(Box<FeedRequest>),
}

/// One item of an answer. A call gets any number of them, or an error, and the last is marked.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Response {
    /// Success, or the end of a stream, with nothing more to say.
    Done,
    /// Answers [`Request::Hold`] with the cluster's time, if the node knows it.
    Time(Option<i64>),
    /// Answers [`Request::Data`].
    Data(DataResponse),
    /// Answers [`Request::Scan`].
    Scan(Box<ScanResponse>),
    /// Answers [`Request::Admin`].
    Admin(Box<AdminResponse>),
    /// Answers [`Request::Job`].
    Job(Box<JobResponse>),
    /// Answers [`Request::Sql`].
    Sql(Box<SqlResponse>),
    /// Answers [`Request::Peer`].
    Peer(Box<PeerResponse>),
    /// Answers [`Request::Transaction`].
    Transaction(Box<TransactionResponse>),
    /// Answers [`Request::Feed`].
    Feed(Box<FeedResponse>),
}

macro_rules! wraps {
    ($($variant:ident($request:ty, $response:ty))*) => {$(
        impl From<$request> for Request {
            fn from(request: $request) -> Self {
                Self::$variant(request.into())
            }
        }

        impl From<$response> for Response {
            fn from(response: $response) -> Self {
                Self::$variant(response.into())
            }
        }
    )*};
}

wraps! {
    Data(DataRequest, DataResponse)
    Scan(ScanRequest, ScanResponse)
    Admin(AdminRequest, AdminResponse)
    Job(JobRequest, JobResponse)
    Sql(SqlRequest, SqlResponse)
    Peer(PeerRequest, PeerResponse)
    Transaction(TransactionRequest, TransactionResponse)
    Feed(FeedRequest, FeedResponse)
}

impl From<Hold> for Request {
    fn from(hold: Hold) -> Self {
        Self::Hold(hold)
    }
}

/// The error for an answer that does not belong to its request.
pub fn unexpected() -> wasmgrid_model::Error {
    wasmgrid_model::Error::unavailable("a node answered with the wrong kind of message; check that all run one release")
}
