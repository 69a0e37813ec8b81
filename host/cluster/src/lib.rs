//! Raft, leases, replication, logs, checkpoints and rebalancing.
