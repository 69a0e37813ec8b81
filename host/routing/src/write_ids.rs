//! The ids that make a repeated write apply once.

use parking_lot::Mutex;
use tokio::time::Instant;
use wasmgrid_model::WriteId;

/// A caller and its latest stamp. It has one write in flight at a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp {
    caller: u64,
    micros: u64,
}

/// Hands out stamps by the cluster's time, so that a wrong clock on the client does no harm.
#[derive(Default)]
pub(crate) struct WriteIds(Mutex<State>);

#[derive(Default)]
struct State {
    /// Partitions remember each caller for a while, so callers are used again. The last in is the first out.
    free: Vec<Stamp>,
    /// The cluster's time in microseconds, and when it was heard.
    heard: Option<(u64, Instant)>,
}

impl Stamp {
    /// The first stamp of a new caller.
    pub(crate) fn new(micros: u64) -> Self {
        Self { caller: random_id(), micros }
    }

    pub(crate) fn id(self) -> WriteId {
        WriteId::Auto { caller: self.caller, stamp: self.micros }
    }
}

impl WriteIds {
    pub(crate) fn set_time(&self, micros: u64) {
        self.0.lock().heard = Some((micros, Instant::now()));
    }

    pub(crate) fn micros(&self, now: Instant) -> u64 {
        self.0.lock().micros(now)
    }

    /// A stamp for a write that starts `now`.
    pub(crate) fn take(&self, now: Instant) -> Stamp {
        let mut state = self.0.lock();
        let micros = state.micros(now);
        let last = state.free.pop();
        drop(state);
        last.map_or_else(
            || Stamp::new(micros),
            |last| Stamp { micros: micros.max(last.micros.saturating_add(1)), ..last },
        )
    }

    /// Frees the caller of a write whose outcome is known. Any other write may still arrive, so its caller is not.
    pub(crate) fn give_back(&self, stamp: Stamp) {
        self.0.lock().free.push(stamp);
    }
}

impl State {
    fn micros(&self, now: Instant) -> u64 {
        self.heard.map_or(0, |(micros, at)| micros.saturating_add((now - at).as_micros() as u64))
    }
}

/// Not from `fastrand`: two programs that seed it alike would be taken for one caller.
pub(crate) fn random_id() -> u64 {
    getrandom::u64().expect("TLS has used the system's random source")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_caller_comes_back_with_a_higher_stamp_even_if_time_runs_back() {
        let (ids, now) = (WriteIds::default(), Instant::now());
        ids.set_time(1000);
        let (first, beside) = (ids.take(now), ids.take(now));
        assert_ne!(first.caller, beside.caller);
        ids.give_back(first);
        ids.set_time(10);
        assert_eq!(ids.take(now), Stamp { caller: first.caller, micros: 1001 });
    }
}
