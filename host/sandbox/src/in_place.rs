//! Runs short work on the thread that has its request, since a hand-off to a worker would cost more than the work.
//!
//! Work that runs past its slice, or needs what only a worker may do, is given up and done again on a worker. Nothing
//! has left the sandbox by then. Its job then stays on the workers for long enough that such losses are a small part
//! of the thread's time.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use wasmgrid_model::{Error, Result};

use crate::limits::GUEST_STACK_BYTES;
use crate::ticker::TICK;

/// Each short run earns a credit, up to this many, and each long one costs two. Work runs in place while it has any.
const CREDIT_MAX: u8 = 8;
/// A run that comes alone holds up no queue, and finds the processor's caches cold, so it may take this many times longer.
const LONE_TIMES: u32 = 5;
/// A job may lose one part in this many of a thread's time.
const LOSS_DIVISOR: u32 = 200;
/// It is not held to that until it owes this much, since the machine too can make a run slow.
const DEBT_MAX: Duration = Duration::from_millis(300);
/// The host's frames under and above a guest's.
const HOST_STACK_BYTES: usize = 256 << 10;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Whether one kind of a job's work has lately been short. Steady work only reads it, so threads can share it.
#[derive(Debug)]
pub(crate) struct Pace {
    /// None where no clock may be read: all work is then tried in place, with no slice.
    limits: Option<Limits>,
    credit: AtomicU8,
    /// When its losses will have been paid for, in microseconds since [`ORIGIN`].
    paid_at: AtomicU64,
    /// When the last run ended that could be short only by coming alone, on the same clock.
    slow_at: AtomicU64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The longest run that counts as short.
    pub short: Duration,
    /// The processor time after which a run in place is given up, at the next tick.
    pub slice: Duration,
}

#[derive(Clone, Copy)]
enum Attempt {
    None,
    Running { started: Instant, slice: Option<Duration> },
    GivenUp { at_fault: bool },
}

/// Ends this thread's attempt, even if it panics.
struct Ending;

thread_local! {
    static ATTEMPT: Cell<Attempt> = const { Cell::new(Attempt::None) };
    /// A recent reading of the thread's processor time, which takes a system call, and when it was made.
    static READING: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
}

impl Pace {
    pub fn new(limits: Option<Limits>) -> Self {
        Self { limits, credit: 0.into(), paid_at: 0.into(), slow_at: 0.into() }
    }

    /// Whether [`Pace::attempt`] is worth preparing for.
    pub fn is_short(&self) -> bool {
        self.limits.is_none() || self.credit.load(Relaxed) > 0
    }

    /// Does `work` on this thread, unless it has lately been long or turns out to need a worker.
    pub fn attempt<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let started = Instant::now();
        let has_stack = || stacker::remaining_stack().is_some_and(|bytes| bytes > GUEST_STACK_BYTES + HOST_STACK_BYTES);
        if let Some(Limits { slice, .. }) = self.limits {
            if !self.is_short() || self.paid_at.load(Relaxed) > micros(started + DEBT_MAX) || !has_stack() {
                return None;
            }
            if READING.get().is_none_or(|(at, _)| started - at > slice / 2) {
                READING.set(Some((started, processor_time())));
            }
        }
        let _ending = Ending;
        ATTEMPT.set(Attempt::Running { started, slice: self.limits.map(|limits| limits.slice) });
        let value = work();
        let (attempt, now) = (ATTEMPT.get(), Instant::now());
        match attempt {
            Attempt::GivenUp { at_fault } => {
                if at_fault {
                    self.charge(now);
                }
                self.credit.store(0, Relaxed);
                return None;
            }
            _ if attempt.has_overrun(now) => self.charge(now),
            _ => self.note(self.was_short(started, now)),
        }
        Some(value)
    }

    /// Does `work` on a worker, and learns whether it is short.
    pub fn time<T>(&self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let value = work();
        self.note(self.was_short(started, Instant::now()));
        value
    }

    fn was_short(&self, started: Instant, ended: Instant) -> bool {
        let (Some(Limits { short, .. }), time) = (self.limits, ended - started) else { return false };
        let came_alone = || micros(started) >= self.slow_at.swap(micros(ended), Relaxed) + time.as_micros() as u64 / 2;
        time <= short || time <= short * LONE_TIMES && came_alone()
    }

    fn note(&self, short: bool) {
        let credit = self.credit.load(Relaxed);
        let next = if short { CREDIT_MAX.min(credit + 1) } else { credit.saturating_sub(2) };
        if next != credit {
            self.credit.store(next, Relaxed);
        }
    }

    /// Counts a lost run as at least a tick, so that a job which always needs a worker is seldom tried.
    fn charge(&self, now: Instant) {
        let lost = READING.get().map_or(TICK, |(_, reading)| TICK.max(processor_time() - reading));
        let debt = (lost * LOSS_DIVISOR).as_micros() as u64;
        self.paid_at.store(self.paid_at.load(Relaxed).max(micros(now)) + debt, Relaxed);
        self.note(false);
    }
}

impl Attempt {
    /// By the processor's time, since a thread that has to wait for a core is not held up by its guest.
    fn has_overrun(self, now: Instant) -> bool {
        let Self::Running { started, slice: Some(slice) } = self else { return false };
        now - started > slice && READING.get().is_none_or(|(_, reading)| processor_time() - reading > slice)
    }
}

impl Drop for Ending {
    fn drop(&mut self) {
        ATTEMPT.set(Attempt::None);
    }
}

/// Fails if this thread runs a job in place, and has that job run again on a worker. Call it before anything that
/// waits, or that could be seen outside the sandbox.
pub fn need_worker() -> Result<()> {
    give_up(true)
}

/// As [`need_worker`], for a cause that is not the job's.
pub(crate) fn need_worker_this_time() -> Result<()> {
    give_up(false)
}

/// Fails if this thread's attempt must end.
pub(crate) fn check() -> Result<()> {
    match ATTEMPT.get() {
        Attempt::None => Ok(()),
        attempt @ Attempt::Running { .. } if !attempt.has_overrun(Instant::now()) => Ok(()),
        _ => need_worker(),
    }
}

fn give_up(at_fault: bool) -> Result<()> {
    match ATTEMPT.get() {
        Attempt::None => return Ok(()),
        Attempt::Running { .. } => ATTEMPT.set(Attempt::GivenUp { at_fault }),
        Attempt::GivenUp { .. } => {}
    }
    Err(Error::unavailable("the job needs a worker"))
}

fn processor_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn micros(time: Instant) -> u64 {
    time.saturating_duration_since(*ORIGIN).as_micros() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trusted(slice: Duration) -> Pace {
        let pace = Pace::new(Some(Limits { short: Duration::from_secs(60), slice }));
        assert_eq!(pace.attempt(|| 7), None);
        pace.time(|| ());
        pace
    }

    #[test]
    fn a_job_that_is_short_and_endless_by_turns_loses_a_bounded_part_of_the_thread() {
        let (pace, started, mut lost) = (trusted(TICK), Instant::now(), 0);
        for _ in 0..1000 {
            let spin = || {
                lost += 1;
                while check().is_ok() {}
            };
            assert_eq!(pace.attempt(spin), None);
            pace.time(|| ());
        }
        assert!(lost > 0 && TICK * LOSS_DIVISOR * (lost - 1) <= DEBT_MAX + started.elapsed(), "{lost}");
        assert_eq!(need_worker(), Ok(()));
    }

    #[test]
    fn a_slower_run_is_short_only_if_it_comes_alone() {
        let pace = Pace::new(Some(Limits { short: TICK, slice: TICK }));
        let runs = [(10, 14), (15, 19), (19, 20), (22, 26), (40, 46)];
        let short = runs.map(|(start, end)| pace.was_short(*ORIGIN + TICK * start, *ORIGIN + TICK * end));
        assert_eq!(short, [true, false, true, true, false]);
    }

    #[test]
    fn time_without_a_core_is_not_the_jobs() {
        let slice = Duration::from_millis(20);
        let wait = || {
            std::thread::sleep(2 * slice);
            check()
        };
        assert_eq!(trusted(slice).attempt(wait), Some(Ok(())));
    }

    #[test]
    fn an_attempt_that_was_given_up_has_no_result_even_if_it_goes_on() {
        assert_eq!(trusted(TICK).attempt(|| need_worker().is_err()), None);
    }
}
