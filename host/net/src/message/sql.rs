//! Statements of SQL.

use wasmgrid_model::{GroupId, NodeId, PartitionId, Result, TransactionId, WriteId};
use wasmgrid_record::Batch;

use super::{AsOf, CallId, Lent, Response, Stay, Ticket, unexpected};
use crate::Role;

/// A request about statements. Clients send the first; the node that gets it coordinates, and sends the others.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum SqlRequest {
    /// Runs a statement. Answered by one or more [`SqlResponse::Rows`].
    Query(SqlQuery),
    /// Changes some rows of one partition, at its primary. Answered by [`SqlResponse::Edited`].
    Edit(SqlEdit),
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
        /// In the first answer, unless that is to a query outside a transaction.
        done: Option<Box<SqlDone>>,
    },
    /// The statement has done nothing, as it must be sent within a transaction to apply once.
    NeedsTransaction,
    /// The result does not fit the one answer that was wanted.
    Long,
    /// The statement is a `CALL`, for the client to make. Only it can repeat the call when a node is lost, and know that
    /// a writer applies once.
    Call(SqlCall),
    /// The next bytes of an Arrow IPC stream.
    Arrow(Vec<u8>),
    /// The rows are changed.
    Edited {
        /// Within a transaction, to be shown from now on.
        ticket: Option<Ticket>,
        /// How many, and what they return.
        answer: Vec<u8>,
    },
    /// An edit that may not wait has found its rows locked, and has done nothing.
    Held,
    /// What a node has done for a query.
    Work {
        /// The rows that it took from its snapshots, before filtering.
        rows_read: u64,
        /// The bytes of plans and rows that it sent to other nodes.
        bytes_sent: u64,
    },
}

/// A statement, as a client asks it.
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
    /// The transaction that it is part of. The request must then not be repeated if it goes unanswered.
    pub within: Option<Lent>,
    /// The same on every attempt, if it looks like a write and is in no transaction.
    pub write: Option<WriteId>,
    /// The moment at which it sees the rows.
    pub as_of: AsOf,
    /// Set where the call has no back-pressure.
    pub wants_one_answer: bool,
}

/// What a statement did.
#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlDone {
    /// PostgreSQL's name for it, such as `UPDATE` or `CREATE TABLE`.
    pub command: String,
    /// The rows that it wrote or removed, if it is a statement that does.
    pub count: Option<u64>,
    /// Remarks for its user.
    pub notices: Vec<String>,
    /// Where its transaction has taken steps by now.
    pub stays: Vec<Stay>,
}

/// A statement's work on some rows of one partition.
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlEdit {
    /// The partition.
    pub at: PartitionId,
    /// What is done with each row.
    pub edit: Vec<u8>,
    /// The rows, or their keys.
    pub rows: Batch,
    /// What it is part of.
    pub part_of: PartOf,
}

/// What a [`SqlEdit`] is part of.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum PartOf {
    /// Nothing: it has one row, and commits by itself.
    Nothing {
        /// The same on every attempt.
        write: WriteId,
        /// Whether it waits for its turn as long as a put does.
        waits: bool,
    },
    /// A transaction, as a step that locks the rows.
    Step(TransactionId, Option<Ticket>),
    /// A transaction that has locked them.
    Locked(TransactionId),
}

/// A `CALL`, with its arguments worked out.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct SqlCall {
    /// The job, as `NAME:FUNCTION`.
    pub job: String,
    /// A cache of the group that it runs over.
    pub cache: String,
    /// The affinity key as cells, if there is one.
    pub key: Vec<u8>,
    /// The job's arguments, which should be JSON.
    pub args: String,
    /// What makes a writer apply once, however often it is called.
    pub request_id: Option<String>,
    /// The job's time limit.
    pub timeout_micros: u64,
    /// The memory that each instance may take.
    pub memory_bytes: u64,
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
    /// The values of its parameters, encoded as its plan is.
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
    /// Whether a write looks for taken keys and orphans, or leaves that to its commit.
    pub checks_writes: bool,
}

impl SqlRequest {
    /// The least role that may send it. What a statement needs beyond that shows once it is parsed.
    pub fn role_needed(&self) -> Role {
        match self {
            Self::Query(SqlQuery { within: None, .. }) => Role::Reader,
            Self::Query(_) => Role::Writer,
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
