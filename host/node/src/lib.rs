//! A wasmgrid node: puts the parts together and serves requests.
