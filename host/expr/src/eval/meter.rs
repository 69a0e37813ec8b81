//! Bounds on what one run builds, and on how long it goes unchecked.

use std::cell::Cell;

use wasmgrid_model::{Error, Result, SqlState};

use crate::fail;

/// Work between two checks. A unit is a row or a byte, and takes some nanoseconds.
const WORK_PER_CHECK: usize = 1 << 17;

/// The caller's limits on one run of a [`Program`](crate::Program).
pub struct Meter<'a> {
    /// The text, bytes and arrays that it may build.
    pub bytes_max: usize,
    /// Asked every few milliseconds of work. An error ends the run.
    pub check: &'a dyn Fn() -> Result<()>,
}

/// Why a run gave no result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// An expression failed, or the meter's check did.
    Failed(Error),
    /// It would build more than `bytes_max`. Fewer rows at a time may fit.
    TooLarge(Error),
}

/// What a run has used of its [`Meter`].
pub(crate) struct Budget<'a> {
    meter: &'a Meter<'a>,
    built: Cell<usize>,
    work: Cell<usize>,
    too_large: Cell<bool>,
    interrupted: Cell<bool>,
}

impl<'a> Budget<'a> {
    pub fn new(meter: &'a Meter<'a>) -> Self {
        Self { meter, built: 0.into(), work: 0.into(), too_large: false.into(), interrupted: false.into() }
    }

    #[inline]
    pub fn work(&self, units: usize) -> Result<()> {
        self.work.set(self.work.get().saturating_add(units));
        if self.work.get() < WORK_PER_CHECK { Ok(()) } else { self.check() }
    }

    #[cold]
    fn check(&self) -> Result<()> {
        self.work.set(0);
        (self.meter.check)().inspect_err(|_| self.interrupted.set(true))
    }

    /// Fails unless a value of this size may still be built.
    #[inline]
    pub fn room(&self, bytes: usize) -> Result<()> {
        // Arrow's offsets have 32 bits.
        let bytes_max = self.meter.bytes_max.min(i32::MAX as usize);
        if bytes <= bytes_max - self.built.get() {
            return Ok(());
        }
        self.too_large.set(true);
        Err(fail(format!(
            "a query's functions build at most {} MiB of text for one row; use shorter values",
            bytes_max >> 20
        ))
        .with_state(SqlState::PROGRAM_LIMIT_EXCEEDED))
    }

    /// Counts a value as built.
    #[inline]
    pub fn spend(&self, bytes: usize) -> Result<()> {
        self.room(bytes)?;
        self.built.set(self.built.get() + bytes);
        self.work(bytes)
    }

    /// Whether a limit has ended the run, which `try_cast` must not take for a bad value.
    pub fn is_spent(&self) -> bool {
        self.too_large.get() || self.interrupted.get()
    }

    pub fn stop(&self, error: Error) -> Stop {
        if self.too_large.get() { Stop::TooLarge(error) } else { Stop::Failed(error) }
    }
}
