//! Real nodes and clients, on a simulated network, disk and clock, under faults.
//!
//! Each process has a tokio runtime of its own, with a paused clock, and all take turns on the test's thread. A
//! seed fixes the faults and the requests. It does not fix Raft's election timers or TLS, so a failure may take a
//! few runs to repeat, and prints its whole journal at once.
//!
//! `WASMGRID_SEEDS=7..8` picks the random runs, and `WASMGRID_LOG=debug` says more in the journal.

mod history;
mod journal;
mod network;
mod process;
mod random;
mod scripted;
mod sim;
mod tables;
mod traffic;
