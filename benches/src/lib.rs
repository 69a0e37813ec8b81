//! Benchmarks of wasmgrid.
