//! The Rust client of wasmgrid.
