//! Queries.

use wasmgrid_model::{GroupId, NodeId, PartitionId, Result};
use wasmgrid_record::Batch;

use super::{AsOf, CallId, Response, unexpected};
use crate::Role;

/// A request about queries. Clients send the first two; the node that gets it coordinates, and sends the others.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum SqlRequest {
    /// Runs a query. Answered by one or more [`SqlResponse::Rows`].
    Query(SqlQuery),
    /// Asks what a transaction must lock to run a query. Answered by [`SqlResponse::Locks`].
    Locks(SqlQuery),
    /// Pins the node's partitions of a query, and answers `Done`. The node's part in the query lasts until this call
    /// is dropped.
    Join(SqlTerms),
    /// Reads one queue of a stage. Answered by any number of [`SqlResponse::Arrow`].
    Read {
        /// The query.
        query: CallId,
        /// The stage.
        stage: u32,
        /// Which of its queues.
        queue: u32,
        /// Given if this is all that the node does for the query, which then saves the round trip of joining.
        terms: Option<SqlTerms>,
    },
    /// Runs the one stage of a query that reads few rows. Answered by one [`SqlResponse::Arrow`], or by an error if
    /// that is not quick.
    Short(SqlTerms),
    /// Asks a node that has joined what it has done so far. Answered by [`SqlResponse::Work`].
    Work(CallId),
}

/// The answer to a [`SqlRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum SqlResponse {
    /// Some of the result.
    Rows {
        /// The columns' names, in the first answer only.
        names: Vec<String>,
        /// The rows. There may be none.
        rows: Batch,
        /// Given with the whole result of a short query.
        home: Option<SqlHome>,
    },
    /// The result does not fit the one answer that was wanted.
    Long,
    /// The next bytes of an Arrow IPC stream.
    Arrow(Vec<u8>),
    /// In the order of their partitions.
    Locks(Vec<SqlLock>),
    /// What a node has done for a query.
    Work {
        /// The rows that it took from its snapshots, before filtering.
        rows_read: u64,
        /// The bytes of plans and rows that it sent to other nodes.
        bytes_sent: u64,
    },
}

/// A query, as a client asks it.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlQuery {
    /// The statement.
    pub text: String,
    /// The values of `$1`, `$2` and so on, packed as [`cells`](wasmgrid_record::cells).
    pub parameters: Vec<u8>,
    /// How long it may work, apart from waiting for its reader.
    pub timeout_micros: u64,
    /// The memory that it may take on each node.
    pub memory_bytes: u64,
    /// Plans as if every cache were large, so that tests reach the shuffles with few rows.
    pub assume_large: bool,
    /// Within a transaction, what has been locked for it.
    pub locked: Vec<SqlLock>,
    /// The moment at which it sees the rows.
    pub as_of: AsOf,
    /// Set where the call has no back-pressure.
    pub wants_one_answer: bool,
}

/// Where the rows of a query's text are likely to be.
#[derive(Clone, Copy, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlHome {
    /// A partition that it read this time.
    pub partition: PartitionId,
    /// The parameter, from 0, that was the affinity key.
    pub parameter: Option<u32>,
}

/// What all the nodes of one query agree on.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlTerms {
    /// The query.
    pub id: CallId,
    /// As in [`SqlQuery`].
    pub parameters: Vec<u8>,
    /// As in [`SqlQuery`].
    pub memory_bytes: u64,
    /// When it began, in microseconds since 1970.
    pub now_micros: i64,
    /// Its whole plan.
    pub plan: Vec<u8>,
    /// The node that runs what is not spread over the lanes.
    pub coordinator: NodeId,
    /// The streams in which each node runs a stage.
    pub lanes: u32,
    /// The nodes that have lanes, in the order of their queues, and the partitions that each reads, in order.
    pub nodes: Vec<(NodeId, Vec<PartitionId>)>,
    /// The replicated groups, of which each node reads its own copy.
    pub replicated: Vec<GroupId>,
    /// The moment at which they all read.
    pub as_of: AsOf,
}

/// What a query reads in one partition.
#[derive(Clone, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlLock {
    /// The partition.
    pub at: PartitionId,
    /// The hashes of the affinity keys, or none if it may read any row.
    pub keys: Option<Vec<u64>>,
}

impl SqlRequest {
    /// The least role that may send it.
    pub fn role_needed(&self) -> Role {
        match self {
            Self::Query(_) | Self::Locks(_) => Role::Reader,
            _ => Role::Node,
        }
    }
}

impl Response {
    /// The answer to a [`SqlRequest`], or an error if it is another.
    pub fn into_sql(self) -> Result<SqlResponse> {
        if let Self::Sql(response) = self { Ok(*response) } else { Err(unexpected()) }
    }
}
