//! Runs jobs: wasmtime, the module cache, limits and host functions.
