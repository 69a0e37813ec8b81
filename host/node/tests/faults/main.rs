//! Real nodes and clients, on a simulated network, disk and clock, under faults.
//!
//! Each process has a tokio runtime of its own, with a paused clock, and all take turns on the test's thread. A seed
//! fixes all that happens, so a random run repeats exactly, as does a scripted test that is run by itself. A failure
//! prints its whole journal.
//!
//! `WASMGRID_SEEDS=7..8` picks the random runs, and `WASMGRID_LOG=debug` says more in the journal, and prints
//! it for every run.

mod catch_up;
mod certificates;
mod dealings;
mod entropy;
mod expiry;
mod feed;
mod fleet;
mod history;
mod journal;
mod leases;
mod lists;
mod members;
mod network;
mod process;
mod random;
mod scripted;
mod seeds;
mod sim;
mod snapshots;
mod tables;
mod traffic;
mod transactions;
mod triggers;
mod watchers;
