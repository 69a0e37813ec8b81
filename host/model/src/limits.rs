//! Bounds on data, the catalog and transactions.

use std::time::Duration;

/// Columns in a cache.
pub const COLUMNS_MAX: usize = 1024;
/// Columns in a key.
pub const KEY_COLUMNS_MAX: usize = 16;
/// The length of a cache's, column's, node's or label's name.
pub const NAME_BYTES_MAX: usize = 128;
/// Caches in a cluster.
pub const CACHES_MAX: usize = 4096;
/// Views in a cluster.
pub const VIEWS_MAX: usize = 1024;
/// The query of a view.
pub const VIEW_BYTES_MAX: usize = 64 << 10;
/// The named indexes of a cache.
pub const INDEXES_MAX: usize = 256;
/// The text of a column's default.
pub const DEFAULT_BYTES_MAX: usize = 4 << 10;
/// The `n` of `varchar(n)`, as in PostgreSQL.
pub const VARCHAR_LENGTH_MAX: u32 = 10 << 20;
/// Partitions in a group.
pub const PARTITIONS_MAX: u32 = 4096;
/// Partitions in all groups together.
pub const CLUSTER_PARTITIONS_MAX: usize = 131_072;
/// Backups of a partition.
pub const BACKUPS_MAX: u32 = 15;
/// Nodes in a cluster.
pub const NODES_MAX: usize = 1024;
/// Users in a cluster.
pub const USERS_MAX: usize = 1024;
/// The cells of one row.
pub const ROW_BYTES_MAX: usize = 4 << 20;
/// The rows of one atomic write to a partition.
pub const WRITE_BYTES_MAX: usize = 16 << 20;
/// The length of a request id that the user chose.
pub const REQUEST_ID_BYTES_MAX: usize = 256;
/// The writes and locks of a transaction in one partition. With a full log before it, its entry still fits a message.
pub const TRANSACTION_PARTITION_BYTES_MAX: usize = 40 << 20;
/// The partitions that one transaction reads or writes.
pub const TRANSACTION_PARTITIONS_MAX: usize = 16_384;
/// Deployed jobs in a cluster.
pub const DEPLOYMENTS_MAX: usize = 256;
/// Triggers in a cluster.
pub const TRIGGERS_MAX: usize = 256;
/// Triggers on one cache.
pub const CACHE_TRIGGERS_MAX: usize = 16;
/// The affinity keys of one call of a job.
pub const JOB_KEYS_MAX: usize = 1024;
/// How long a transaction may hold locks in a partition.
pub const TRANSACTION_AGE_MAX: Duration = Duration::from_secs(600);
/// How long it may go without a request.
pub const TRANSACTION_IDLE_MAX: Duration = Duration::from_secs(60);
/// How long a primary keeps its locks without hearing from its caller.
pub const TRANSACTION_SILENCE_MAX: Duration = Duration::from_secs(3);
/// How long it waits for one lock.
pub const LOCK_WAIT_MAX: Duration = Duration::from_secs(30);
/// The watchers and near caches of one client connection. Each is a call to each node, of which 4,096 may be open.
pub const WATCHERS_MAX: usize = 2000;
