//! The streams and timers that a guest holds, and what it prints and waits for through them.

use std::mem::take;
use std::time::Duration;

use wasmgrid_model::{Error, Result};
use wasmtime::component::Resource;

use super::nanoseconds;
use crate::instance::State;
use crate::limits::{LOG_BYTES_MAX, WASI_HANDLES_MAX};
use crate::{in_place, workers};

/// A sleeping guest is woken this often, to see whether its call must stop.
const NAP: Duration = Duration::from_millis(10);

/// What an instance has of WASI.
#[derive(Default)]
pub(crate) struct Io {
    /// By the host's number for each. It never shrinks.
    handles: Vec<Option<Held>>,
    /// The lines that standard output and standard error have begun.
    begun: [Vec<u8>; 2],
}

/// The one host type behind all of WASI's resources. Wasmtime still keeps a guest from passing one for another.
pub(super) struct Handle;

pub(super) type Owned = Resource<Handle>;

#[derive(Clone, Copy)]
pub(super) enum Held {
    Input,
    /// With its place in [`Io::begun`].
    Output(usize),
    /// With the time at which it is ready, on the monotonic clock.
    Timer(u64),
}

impl Io {
    /// Whether the guest has ever held a handle. Wasmtime's table of those cannot be put back, and the numbers that it
    /// gives out would show a later call what this one did.
    pub fn was_used(&self) -> bool {
        !self.handles.is_empty()
    }

    pub(super) fn open(&mut self, held: Held) -> Result<Owned> {
        in_place::need_worker()?;
        let number = self.handles.iter().position(Option::is_none).unwrap_or(self.handles.len());
        if number == WASI_HANDLES_MAX {
            return Err(Error::job_failed(format!(
                "it holds more than the limit of {WASI_HANDLES_MAX} streams and timers; drop those that it has used"
            )));
        }
        self.handles.resize(self.handles.len().max(number + 1), None);
        self.handles[number] = Some(held);
        Ok(Resource::new_own(number as u32))
    }

    pub(super) fn close(&mut self, number: u32) {
        self.handles.get_mut(number as usize).and_then(Option::take);
    }

    /// When a pollable is ready.
    pub(super) fn due(&self, pollable: &Owned) -> u64 {
        if let Some(Held::Timer(due)) = self.get(pollable) { due } else { 0 }
    }

    fn get(&self, handle: &Owned) -> Option<Held> {
        *self.handles.get(handle.rep() as usize)?
    }
}

impl State {
    /// Logs the lines that the guest began to print and did not end.
    pub fn end_lines(&mut self) -> Result<()> {
        (0..self.io.begun.len())
            .try_for_each(|at| if self.io.begun[at].is_empty() { Ok(()) } else { self.end_line(at) })
    }

    pub(super) fn print(&mut self, stream: &Owned, bytes: &[u8]) -> Result<()> {
        let Some(Held::Output(at)) = self.io.get(stream) else {
            return Err(Error::job_failed("it wrote to something that is not its standard output or error"));
        };
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let ended = piece.strip_suffix(b"\n");
            self.io.begun[at].extend_from_slice(ended.unwrap_or(piece));
            // The log refuses a line that long.
            if ended.is_some() || self.io.begun[at].len() > LOG_BYTES_MAX {
                self.end_line(at)?;
            }
        }
        Ok(())
    }

    /// Sleeps until some of these are ready, and gives their positions.
    pub(super) fn poll(&self, pollables: &[Owned]) -> Result<Vec<u32>> {
        let dues = || pollables.iter().map(|pollable| self.io.due(pollable));
        let first = dues().min().ok_or_else(|| Error::job_failed("it waited for an empty list of events"))?;
        loop {
            self.check()?;
            let now = nanoseconds();
            if first <= now {
                return Ok((0..).zip(dues()).filter(|&(_, due)| due <= now).map(|(at, _)| at).collect());
            }
            workers::prepare_to_wait()?;
            std::thread::sleep(NAP.min(Duration::from_nanos(first - now)));
        }
    }

    fn end_line(&mut self, at: usize) -> Result<()> {
        let line = take(&mut self.io.begun[at]);
        self.write_log(String::from_utf8_lossy(&line).into_owned())
    }
}
