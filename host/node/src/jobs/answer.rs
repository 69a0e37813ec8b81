//! What a partition remembers of a writer's call, to answer a repeat of it.
//!
//! That is its result, after a byte of flags if any is set. No JSON begins with such a byte.

use wasmgrid_model::{Error, ErrorKind, Result};
use wasmgrid_net::message::JobPart;
use wasmgrid_sandbox::Outcome;
use wasmgrid_scope::Read;

use super::Running;

const UNCHANGED: u8 = 1;
const EMITTED: u8 = 2;

/// What to remember of a run.
pub(super) fn answer(outcome: &Outcome) -> Vec<u8> {
    let flags = u8::from(outcome.changes.is_empty()) * UNCHANGED + u8::from(outcome.held.count > 0) * EMITTED;
    [&[flags][..usize::from(flags != 0)], outcome.result.as_bytes()].concat()
}

impl Running<'_> {
    /// The result of a call that was committed before. Its rows are not kept, so a caller who wants them gets an error.
    pub(super) fn recalled(&self, mut answer: Vec<u8>, partitions: Vec<u32>) -> Result<JobPart> {
        let has_flags = answer.first().is_some_and(|&first| first <= UNCHANGED | EMITTED);
        let flags = if has_flags { answer.remove(0) } else { 0 };
        if flags & EMITTED != 0 && self.outlet.is_some() {
            let job = &self.call.export().name;
            let message = format!("job `{job}` was committed by an earlier call or attempt, whose rows are not kept");
            return Err(Error::new(ErrorKind::Partial, message));
        }
        let taken = |_| Error::refused("the write's id was used for something else; pick another");
        let result = String::from_utf8(answer).map_err(taken)?;
        Ok(JobPart { changed: flags & UNCHANGED == 0, ..self.part(result, partitions, Read::default()) })
    }
}
