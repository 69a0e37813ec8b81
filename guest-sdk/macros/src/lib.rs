//! The derive and attribute macros of the wasmgrid SDK.
