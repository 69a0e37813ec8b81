//! Folding a job's results into one as they come, so that few are held at a time.

use std::mem::take;

use wasmgrid_model::{Reservation, Result};
use wasmgrid_net::message::JobPart;

use super::Running;

/// Results are reduced once this many wait,
const WAITING_MAX: usize = 256;
/// or once those after the first are this large.
const WAITING_BYTES_MAX: usize = 4 << 20;

pub(super) struct Merge<'a> {
    running: &'a Running<'a>,
    waiting: Vec<String>,
    /// Everything but the result.
    total: JobPart,
    memory: Reservation,
}

impl<'a> Merge<'a> {
    pub fn new(running: &'a Running<'a>) -> Self {
        let memory = running.call.memory.reservation();
        Self { running, waiting: Vec::new(), total: JobPart::default(), memory }
    }

    pub async fn add(&mut self, part: JobPart) -> Result<()> {
        self.total.partitions.extend(part.partitions);
        self.total.nodes.extend(part.nodes);
        self.total.rows_read += part.rows_read;
        self.total.bytes_read += part.bytes_read;
        self.total.rows_emitted += part.rows_emitted;
        self.total.changed |= part.changed;
        self.memory.grow(part.result.len() as u64)?;
        self.waiting.push(part.result);
        if self.waiting.len() == WAITING_MAX || self.memory.bytes() as usize - self.waiting[0].len() > WAITING_BYTES_MAX
        {
            let merged = self.reduce(false).await?;
            self.memory.set(merged.len() as u64);
            self.waiting.push(merged);
        }
        Ok(())
    }

    /// The one result, after the job's `finish` if it is the `last`.
    pub async fn into_one(mut self, last: bool) -> Result<JobPart> {
        self.total.result = self.reduce(last).await?;
        self.total.nodes.sort_unstable();
        self.total.nodes.dedup();
        Ok(self.total)
    }

    async fn reduce(&mut self, last: bool) -> Result<String> {
        self.running.sandbox.reduce(&self.running.call, take(&mut self.waiting), last).await
    }
}
