//! Queries.

use wasmgrid_model::{GroupId, NodeId, PartitionId, Result};
use wasmgrid_record::Batch;

use super::{CallId, Response, unexpected};
use crate::Role;

/// A request about queries. Clients send the first; the node that gets it coordinates, and sends the others.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum SqlRequest {
    /// Runs a query. Answered by one or more [`SqlResponse::Rows`].
    Query(SqlQuery),
    /// Pins the node's partitions of a query, and answers `Done`. The node's part in the query lasts until this call
    /// is dropped.
    Join(SqlTerms),
    /// Gives a node that has joined its task in one stage. Answered by `Done`.
    Task {
        /// The task.
        key: SqlTask,
        /// How many tasks the stage has.
        tasks: u32,
        /// The stage's plan, in DataFusion's protobuf.
        plan: Vec<u8>,
    },
    /// Reads one output of a task. Answered by any number of [`SqlResponse::Arrow`].
    Execute {
        /// The task.
        key: SqlTask,
        /// Which of its outputs.
        output: u32,
        /// How its rows are dealt to its outputs.
        head: SqlHead,
    },
    /// Runs a plan over some of the node's own partitions. Answered by any number of [`SqlResponse::Arrow`].
    Leaf {
        /// The query, which the node need not have joined.
        terms: SqlTerms,
        /// The plan, in DataFusion's protobuf.
        plan: Vec<u8>,
        /// The partitions.
        partitions: Vec<PartitionId>,
    },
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
    },
    /// The next bytes of an Arrow IPC stream.
    Arrow(Vec<u8>),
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
    /// The nodes, in the order of each stage's tasks, and the partitions that each reads, in order.
    pub nodes: Vec<(NodeId, Vec<PartitionId>)>,
    /// The replicated groups, of which each node reads its own copy.
    pub replicated: Vec<GroupId>,
}

/// Names one task of one stage of a query.
#[derive(Clone, Copy, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlTask {
    /// The query.
    pub query: CallId,
    /// The stage.
    pub stage: u32,
    /// The task's number in it.
    pub task: u32,
}

/// How a task deals its rows to its outputs.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum SqlHead {
    /// As they come.
    Plain,
    /// Each reading task gets them all. There are this many outputs.
    Broadcast(u32),
    /// By this partitioning, in DataFusion's protobuf.
    Repartition(Vec<u8>),
}

impl SqlRequest {
    /// The least role that may send it.
    pub fn role_needed(&self) -> Role {
        match self {
            Self::Query(_) => Role::Reader,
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
