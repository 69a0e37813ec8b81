//! Whether and when to repeat a request. No I/O: it is told the time.

use std::time::Duration;

use tokio::time::Instant;
use wasmgrid_model::{Error, ErrorKind, Result, Retry};

use crate::retry::{POLL_EVERY, Policy};
use crate::write_ids::Stamp;

/// The pause before the first retry. It doubles up to [`POLL_EVERY`], and a new map cuts it short.
const PAUSE_FIRST: Duration = Duration::from_millis(4);

/// The attempts so far at one request, or at one partition of a fan-out.
#[derive(Clone)]
pub(crate) struct Tries {
    pub(crate) stamp: Stamp,
    policy: Policy,
    timeout: Duration,
    started: Instant,
    /// Set by the first failure.
    deadline: Option<Instant>,
    pause: Duration,
    /// Whether an attempt at a write may have been applied.
    unanswered: bool,
}

impl Tries {
    pub(crate) fn new(policy: Policy, timeout: Duration, started: Instant, stamp: Stamp) -> Self {
        Self { stamp, policy, timeout, started, deadline: None, pause: PAUSE_FIRST, unanswered: false }
    }

    /// How long an attempt that starts `now` may stay silent.
    pub(crate) fn patience(&self, now: Instant) -> Duration {
        let left = self.deadline.map_or(self.timeout, |deadline| deadline.saturating_duration_since(now));
        // An attempt that is cut short hides the real cause, and leaves a write's outcome unknown.
        left.max(self.timeout / 4).saturating_add(self.policy.running)
    }

    /// Counts the time-out from `now` at the earliest, as the cluster showed then that it is at work.
    pub(crate) fn restart(&mut self, now: Instant) {
        self.started = self.started.max(now);
    }

    /// Whether every attempt was answered.
    pub(crate) fn is_settled(&self) -> bool {
        !self.unanswered
    }

    /// Takes in a failure. Returns the pause before the next attempt, or the error to give up with.
    pub(crate) fn failed(&mut self, error: Error, now: Instant) -> Result<Duration> {
        self.unanswered |= self.policy.writes && error.kind() == ErrorKind::OutcomeUnknown;
        let ran = now.saturating_duration_since(self.started).min(self.policy.running);
        let deadline = *self.deadline.get_or_insert(self.started + ran + self.timeout);
        match error.retry() {
            Retry::No => return Err(self.give_up(error)),
            Retry::Anew => return Err(self.give_up(error).with_retry(Retry::Anew)),
            Retry::Restamp(_) if self.unanswered => return Err(self.give_up(error)),
            _ if now >= deadline => {
                return Err(self.give_up(error.context(format_args!("gave up after {:?}", self.timeout))));
            }
            Retry::Restamp(micros) => self.stamp = Stamp::new(micros),
            Retry::Soon => {}
        }
        let pause = self.pause;
        self.pause = POLL_EVERY.min(pause * 2);
        Ok(pause)
    }

    /// The error as the caller gets it: a read changes nothing, and a write that once went unanswered may have.
    pub(crate) fn give_up(&self, error: Error) -> Error {
        let error = error.with_retry(Retry::No);
        match error.kind() {
            _ if self.unanswered => {
                error.with_kind(ErrorKind::OutcomeUnknown).context("the write may or may not have been applied")
            }
            ErrorKind::OutcomeUnknown => error.with_kind(ErrorKind::Unavailable),
            _ => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn tries(policy: Policy) -> (Tries, Instant) {
        let now = Instant::now();
        (Tries::new(policy, 10 * SECOND, now, Stamp::new(5)), now)
    }

    #[test]
    fn after_an_unanswered_write_every_failure_is_unknown() {
        for last in [Error::refused("no"), Error::unavailable("old").with_retry(Retry::Restamp(9))] {
            let (mut write, now) = tries(Policy::WRITE);
            let stamp = write.stamp;
            write.failed(Error::unanswered("silence"), now).unwrap();
            assert_eq!(write.failed(last, now).unwrap_err().kind(), ErrorKind::OutcomeUnknown);
            assert_eq!(write.stamp, stamp);
        }
    }

    #[test]
    fn a_write_that_was_always_answered_takes_a_new_stamp_and_keeps_its_error() {
        let (mut write, now) = tries(Policy::WRITE);
        write.failed(Error::unavailable("old").with_retry(Retry::Restamp(9)), now).unwrap();
        assert!(matches!(write.stamp.id(), wasmgrid_model::WriteId::Auto { stamp: 9, .. }));
        assert_eq!(write.failed(Error::refused("no"), now).unwrap_err(), Error::refused("no"));
    }

    #[test]
    fn a_read_gives_up_as_unavailable_with_the_last_cause() {
        let (mut read, now) = tries(Policy::READ);
        read.failed(Error::transient("moved"), now + 9 * SECOND).unwrap();
        let error = read.failed(Error::unanswered("silence"), now + 10 * SECOND).unwrap_err();
        assert_eq!(error, Error::unavailable("gave up after 10s: silence"));
    }

    #[test]
    fn the_time_that_a_job_ran_counts_once() {
        let (mut job, now) = tries(Policy::READ.running(30 * SECOND));
        job.failed(Error::transient("node died"), now + 25 * SECOND).unwrap();
        job.failed(Error::transient("node died"), now + 50 * SECOND).unwrap_err();
    }
}
