//! Jobs, their modules, and the list of running calls.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

pub use wasmgrid_model::JobInfo;
use wasmgrid_model::{CacheId, Emitted, Error, GroupId, NodeId, Trigger, WriteId};
use wasmgrid_record::Column;

use super::AsOf;
use crate::Role;

/// The size of a module.
pub const MODULE_BYTES_MAX: usize = 48 << 20;
/// The size of a call's arguments, as JSON.
pub const ARGS_BYTES_MAX: usize = 4 << 20;
/// The longest time limit that a call may ask for.
pub const JOB_TIMEOUT_MAX: Duration = Duration::from_secs(24 * 3600);

/// A request about jobs. Any that names a module may first be answered by [`JobResponse::SendModule`],
/// and any that runs a job by [`JobResponse::Log`] and [`JobResponse::Rows`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum JobRequest {
    /// Asks what a module exports. Answered by [`JobResponse::Jobs`].
    Describe(ModuleHash),
    /// The bytes that [`JobResponse::SendModule`] asked for. Answered by `Done`.
    Module(Vec<u8>),
    /// In place of that, only the module's [`Script`](wasmgrid_model::Script). Answered by `Done`, or by
    /// [`JobResponse::SendModule`] if the node lacks the interpreter.
    Script(Vec<u8>),
    /// Has the node compile and store a module that is about to be deployed. Answered by [`JobResponse::Jobs`].
    Keep(ModuleHash),
    /// Asks for a module that the node keeps. Answered by [`JobResponse::Source`].
    Source(ModuleHash),
    /// Runs the job of a trigger that is about to be made for a few keys, and commits nothing. Answered by
    /// [`JobResponse::Writes`].
    Trial(Trigger),
    /// Runs a job once, on the primary of its scope. Answered by one [`JobResponse::Part`].
    Run {
        /// What to run.
        call: JobCall,
        /// The partition.
        partition: u32,
        /// The affinity key that narrows the scope, as one cell.
        key: Option<Column>,
        /// Present if the job writes, and the same on every attempt.
        write: Option<WriteId>,
        /// Whether a job with a `reduce` also runs that and its `finish`.
        finish: bool,
    },
    /// Runs a writer once over the rows of several affinity keys, on the primary of their home. Answered by one
    /// [`JobResponse::Part`].
    RunOver {
        /// What to run.
        call: JobCall,
        /// The affinity keys.
        keys: Column,
        /// The same on every attempt.
        write: WriteId,
        /// Whether a job with a `reduce` also runs that and its `finish`.
        finish: bool,
    },
    /// Runs a job on the primary of these partitions. Answered by [`JobResponse::Part`]s and
    /// [`JobResponse::Failed`]s that cover them, then `Done`.
    Cover {
        /// What to run.
        call: JobCall,
        /// The partitions.
        partitions: Vec<u32>,
        /// Whether each partition is a scope of its own.
        each: bool,
        /// Present if the job writes, and the same on every attempt.
        write: Option<WriteId>,
        /// Whether the node may reduce its results to one.
        reduce: bool,
    },
    /// Asks any node to run a job over the whole group and to reduce the results. Answered by one
    /// [`JobResponse::Part`], which lists no partitions.
    Coordinate {
        /// What to run.
        call: JobCall,
        /// Whether each partition is a scope of its own.
        each: bool,
        /// Present if the job writes, and the same on every attempt.
        write: Option<WriteId>,
        /// Whether the answer lists the nodes, which makes it grow with the cluster.
        list_nodes: bool,
    },
    /// Lists the node's running calls. Answered by [`JobResponse::Calls`].
    List,
    /// Stops a call on this node. Answered by [`JobResponse::Cancelled`].
    Cancel(CallId),
    /// Asks a node to get a reader's results from the primaries of these partitions, and to reduce them without the
    /// job's `finish`. Answered by one [`JobResponse::Part`].
    Relay {
        /// What to run.
        call: JobCall,
        /// The partitions.
        partitions: Vec<u32>,
        /// Whether each partition is a scope of its own.
        each: bool,
    },
}

/// The answer to a [`JobRequest`].
#[derive(Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum JobResponse {
    /// The node lacks the module. The call goes on once [`JobRequest::Module`] has brought it.
    SendModule,
    /// What the module exports.
    Jobs(Vec<JobInfo>),
    /// The module's bytes.
    Source(Vec<u8>),
    /// The caches that a trial would have written.
    Writes(Vec<CacheId>),
    /// A line that the job logged.
    Log(LogLine),
    /// Rows that a run over these partitions emitted. They come before its result. A coordinator lists no partitions.
    Rows(Vec<u32>, Emitted),
    /// A result.
    Part(JobPart),
    /// These partitions have no result.
    Failed(Vec<u32>, Error),
    /// The running calls.
    Calls(Vec<CallInfo>),
    /// Whether the call was running there.
    Cancelled(bool),
}

/// The SHA-256 of a module's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct ModuleHash(pub [u8; 32]);

/// Names a job or query on every node that works on it. It is random, and written as 16 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct CallId(pub u64);

/// A job, its arguments and its limits.
#[derive(Clone, Debug, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct JobCall {
    /// The call.
    pub id: CallId,
    /// The module.
    pub module: ModuleHash,
    /// Where that is to be had.
    pub origin: Origin,
    /// The job's name in the module.
    pub job: String,
    /// The group that it runs over.
    pub group: GroupId,
    /// Its arguments, as JSON.
    pub args: Vec<u8>,
    /// How long a node may work on it, once it has the module.
    pub timeout_micros: u64,
    /// The memory that each instance may take.
    pub memory_bytes: u64,
    /// The moment at which a job that only reads sees the rows.
    pub as_of: AsOf,
    /// Where the rows that it emits go.
    pub rows: RowsTo,
}

/// Where the rows that a job emits go.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum RowsTo {
    /// Nowhere, so a job that emits any fails.
    Nobody,
    /// To the caller.
    Caller,
    /// Into the cache with this name, from the nodes that run the job.
    Cache(String),
}

/// Where a node gets the module of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum Origin {
    /// From the caller, if it lacks it.
    Caller,
    /// From the cluster, which keeps it because it is deployed or lately was.
    Kept,
    /// Whatever the call's hash, it is the one that the deployment with this id has now.
    Named(u32),
}

/// A line that a job logged.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct LogLine {
    /// The name of the node that it ran on.
    pub node: String,
    /// What it said. This may hold any character, so escape it for a terminal.
    pub text: String,
}

/// A job's result for some partitions.
#[derive(Clone, Debug, Default, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct JobPart {
    /// The result, as JSON.
    pub result: String,
    /// The partitions that it covers.
    pub partitions: Vec<u32>,
    /// The nodes that it was computed on.
    pub nodes: Vec<NodeId>,
    /// The rows that crossed into the sandbox.
    pub rows_read: u64,
    /// Their size.
    pub bytes_read: u64,
    /// The rows that it emitted.
    pub rows_emitted: u64,
    /// Whether it wrote any row, or put any that it emitted into a cache.
    pub changed: bool,
}

/// A job, query or transaction that a node is working on.
#[derive(Clone, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub struct CallInfo {
    /// Its id.
    pub id: CallId,
    /// Which of those it is.
    pub kind: CallKind,
    /// The job's name, the start of the query, or where the transaction stands.
    pub what: String,
    /// How long it has run there.
    pub elapsed_micros: u64,
    /// The transactions whose locks it waits for there.
    pub waits_for: Vec<CallId>,
}

/// What a call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
pub enum CallKind {
    /// A job.
    Job,
    /// A SQL query.
    Query,
    /// A transaction.
    Transaction,
}

impl JobRequest {
    /// The call that it makes, if any.
    pub fn call_mut(&mut self) -> Option<&mut JobCall> {
        match self {
            Self::Run { call, .. }
            | Self::RunOver { call, .. }
            | Self::Cover { call, .. }
            | Self::Relay { call, .. }
            | Self::Coordinate { call, .. } => Some(call),
            _ => None,
        }
    }

    /// The least role that may send it. A node runs a job that writes only for a request that needs a writer.
    pub fn role_needed(&self) -> Role {
        match self {
            Self::Run { write: Some(_), .. }
            | Self::Cover { write: Some(_), .. }
            | Self::Coordinate { write: Some(_), .. }
            | Self::RunOver { .. }
            | Self::Cancel(_) => Role::Writer,
            Self::Run { call, .. } | Self::Cover { call, .. } | Self::Coordinate { call, .. } if call.loads() => {
                Role::Writer
            }
            Self::Keep(_) | Self::Trial(_) => Role::Admin,
            _ => Role::Reader,
        }
    }
}

impl JobCall {
    /// Its time limit.
    pub fn timeout(&self) -> Duration {
        Duration::from_micros(self.timeout_micros)
    }

    /// Whether it puts the rows that it emits into a cache.
    pub fn loads(&self) -> bool {
        matches!(self.rows, RowsTo::Cache(_))
    }

    /// Refuses a call whose arguments or time limit are past their limits.
    pub fn check(&self) -> Result<(), Error> {
        if self.args.len() > ARGS_BYTES_MAX {
            return Err(Error::refused(format!(
                "the arguments are larger than the limit of {} MiB; put the data in a cache",
                ARGS_BYTES_MAX >> 20
            )));
        }
        if self.timeout() > JOB_TIMEOUT_MAX {
            return Err(Error::refused(format!("a job's time limit is at most {JOB_TIMEOUT_MAX:?}")));
        }
        Ok(())
    }
}

impl ModuleHash {
    /// The hash of a module, unless it is too large.
    pub fn of(bytes: &[u8]) -> Result<Self, Error> {
        if bytes.len() > MODULE_BYTES_MAX {
            return Err(Error::refused(format!(
                "the component is larger than the limit of {} MiB; build it optimised and stripped, as `wasmgrid job build` does",
                MODULE_BYTES_MAX >> 20
            )));
        }
        let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
        Ok(Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes")))
    }
}

impl fmt::Display for ModuleHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl CallId {
    /// A new id.
    pub fn random() -> Self {
        Self(fastrand::u64(..))
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for CallId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let id = u64::from_str_radix(text, 16).map(Self);
        id.map_err(|_| Error::refused(format!("{text:?} is not a call's id; `wasmgrid ps` lists them")))
    }
}

impl fmt::Display for CallKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Job => "job",
            Self::Query => "query",
            Self::Transaction => "transaction",
        })
    }
}
