//! The reference workload, for the demo, tests and benchmarks.
