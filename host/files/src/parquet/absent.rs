//! Stands in for Parquet in a build without it, and says how to get it.

use std::fs::File;
use std::iter::Empty;

use anyhow::{Result, bail};
use wasmgrid_model::ColumnDef;
use wasmgrid_record::Batch;

use crate::chunk::Chunk;
use crate::progress::Meter;

const ABSENT: &str = "this wasmgrid was built without Parquet; use CSV or JSON Lines, or build it with its default \
                      features: `cargo install --locked --path host/cli`";

/// There is none.
pub enum Writer {}

impl Writer {
    pub fn new(_: File, _: &[ColumnDef]) -> Result<Self> {
        bail!(ABSENT)
    }

    pub fn batch(&mut self, _: &Batch) -> Result<()> {
        match *self {}
    }

    pub fn finish(self) -> Result<()> {
        match self {}
    }
}

pub fn read(_: File, _: Meter) -> Result<Empty<Result<Chunk>>> {
    bail!(ABSENT)
}
