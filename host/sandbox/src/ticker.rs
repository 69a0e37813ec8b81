//! The thread that interrupts running guests, so that their limits can be checked, and drops idle instances.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use wasmtime::Engine;

use crate::limits::WARM_IDLE_MAX;
use crate::thread_number;

/// The time between interruptions.
pub(crate) const TICK: Duration = Duration::from_millis(1);
/// It goes on for this many ticks with no guest running, so that a run of short calls seldom has to wake it.
const IDLE_TICKS_MAX: u32 = 100;
/// The second sweep drops what was idle at the first.
const SWEEP_EVERY: Duration = Duration::from_millis(WARM_IDLE_MAX.as_millis() as u64 / 2);

/// Advances an engine's epoch while a guest runs, and sleeps otherwise.
pub(crate) struct Ticker {
    shared: Arc<Shared>,
    thread: Thread,
}

#[derive(Default)]
struct Shared {
    /// The guests that are running, counted apart so that threads do not contend.
    running: [CachePadded<AtomicUsize>; 32],
    asleep: AtomicBool,
    stopped: AtomicBool,
}

/// Keeps the ticker going until it is dropped.
pub(crate) struct Ticking<'a>(&'a AtomicUsize);

impl Ticker {
    /// `sweep` is called every few seconds, until it says that nothing is left and no guest runs.
    pub fn start(engine: Engine, sweep: impl Fn() -> bool + Send + 'static) -> std::io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let theirs = Arc::clone(&shared);
        let thread = thread::Builder::new().name("job-ticker".into()).spawn(move || theirs.tick(&engine, sweep))?;
        Ok(Self { shared, thread: thread.thread().clone() })
    }

    pub fn keep_going(&self) -> Ticking<'_> {
        let running = &self.shared.running[thread_number() % self.shared.running.len()];
        running.fetch_add(1, SeqCst);
        if self.shared.asleep.load(SeqCst) && self.shared.asleep.swap(false, SeqCst) {
            self.thread.unpark();
        }
        Ticking(running)
    }
}

impl Shared {
    fn tick(&self, engine: &Engine, sweep: impl Fn() -> bool) {
        let (mut idle_ticks, mut swept) = (0, Instant::now());
        while !self.stopped.load(SeqCst) {
            thread::sleep(TICK);
            engine.increment_epoch();
            if swept.elapsed() >= SWEEP_EVERY {
                sweep();
                swept = Instant::now();
            }
            idle_ticks = if self.is_idle() { idle_ticks + 1 } else { 0 };
            if idle_ticks == IDLE_TICKS_MAX {
                self.sleep(&sweep);
                idle_ticks = 0;
            }
        }
    }

    /// Returns when a guest starts, or perhaps sooner.
    fn sleep(&self, sweep: impl Fn() -> bool) {
        // Either a guest that starts now sees this flag, or the check below sees the guest.
        self.asleep.store(true, SeqCst);
        while self.is_idle() {
            let since = Instant::now();
            thread::park_timeout(SWEEP_EVERY);
            if since.elapsed() < SWEEP_EVERY || !self.asleep.load(SeqCst) || self.stopped.load(SeqCst) {
                break;
            }
            if !sweep() {
                thread::park();
                break;
            }
        }
        self.asleep.store(false, SeqCst);
    }

    fn is_idle(&self) -> bool {
        self.running.iter().all(|running| running.load(SeqCst) == 0)
    }
}

impl Drop for Ticking<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        self.thread.unpark();
    }
}
