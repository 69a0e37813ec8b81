//! The threads that run guests.
//!
//! There is a seat for each core, and only a seated thread takes calls from the queue. A call that runs long, or
//! waits, gives up its seat and keeps its thread, so that the calls behind it go on.
//!
//! Waking a thread costs more than a short call. So calls that arrive together wake no more workers than they can keep
//! busy, their results go back together, and after a lone call the worker stays awake for the next.

mod pace;
mod running;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use wasmgrid_model::{Error, Result, let_others_run};

pub(crate) use self::pace::Pace;
use self::running::{RUNNING, Running, Standing};
pub(crate) use self::running::{drop_later, lower_priority, make_way, on_worker, step_aside};
use crate::limits::THREAD_STACK_BYTES;

/// How long a thread waits for work before it ends.
const IDLE_MAX: Duration = Duration::from_secs(10);

/// How long the last seated thread polls the queue after a lone call: enough for a caller to go round a few nodes.
const LINGER_TIME: Duration = Duration::from_micros(350);
/// A lingering thread whose core was taken for this long would answer sooner if it slept, and does so for a while.
const CROWDED_TIME: Duration = Duration::from_micros(500);
const CROWDED_PAUSE: Duration = Duration::from_millis(50);
/// Once the first of the results that wait together has waited this long, no more calls are run before they go.
const HELD_TIME_MAX: Duration = Duration::from_micros(500);
/// Another seat is filled once there is this much work for each that is taken.
const SHARE_TIME: Duration = Duration::from_micros(500);

type Task = Box<dyn FnOnce() -> Option<Delivery> + Send>;
/// Hands a task's result to its caller.
type Delivery = Box<dyn FnOnce() + Send>;

/// A pool of threads, started as they are needed.
pub(crate) struct Workers(Arc<Pool>);

struct Pool {
    seats: usize,
    /// Where the callers run.
    runtime: OnceLock<Handle>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with the time that it should take.
    queue: VecDeque<(Task, Duration)>,
    /// That time, for the queue and the seated threads' tasks together.
    backlog: Duration,
    seated: usize,
    aside: usize,
    /// Whether a seated thread is polling the queue.
    lingering: bool,
    crowded_until: Option<Instant>,
    /// The last to have worked is on top, since its caches are warm.
    idle: Vec<Thread>,
}

impl Workers {
    /// A pool with this many seats. With none, work runs on the caller's thread.
    pub fn new(seats: usize) -> Self {
        Self(Arc::new(Pool { seats, runtime: OnceLock::new(), state: Mutex::default() }))
    }

    /// Runs `work` on a worker. It is skipped if the future is dropped while it is queued.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        self.run_at(&Pace::default(), work).await
    }

    /// As [`Workers::run`], for work that may be too short to be worth a thread of its own.
    pub async fn run_at<T: Send + 'static>(
        &self,
        pace: &Pace,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.0.seats == 0 {
            return work();
        }
        self.0.runtime.get_or_init(Handle::current);
        let (sender, receiver) = oneshot::channel();
        let task = move || {
            let outcome = (!sender.is_closed()).then(work)?;
            Some(Box::new(move || drop(sender.send(outcome))) as Delivery)
        };
        if self.0.push(Box::new(task), pace.expected()) {
            let _waking = Waking(&self.0);
            let_others_run().await;
        }
        receiver.await.map_err(|_| Error::job_failed("the node could not run the job; its log has the cause"))?
    }
}

/// Fills a seat when dropped, so that a caller who goes away leaves no task stranded in the queue.
struct Waking<'a>(&'a Arc<Pool>);

impl Drop for Waking<'_> {
    fn drop(&mut self) {
        self.0.fill_seat(self.0.state.lock());
    }
}

impl Pool {
    /// Queues a task, and says whether a seat should be filled for it.
    fn push(&self, task: Task, expected: Duration) -> bool {
        let mut state = self.state.lock();
        state.queue.push_back((task, expected));
        state.backlog += expected;
        self.wants_thread(&state)
    }

    fn wants_thread(&self, state: &State) -> bool {
        state.seated < self.seats
            && state.queue.len() > usize::from(state.lingering)
            && state.backlog >= SHARE_TIME * state.seated as u32
    }

    /// Seats another thread if there is work for it.
    fn fill_seat(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if !self.wants_thread(&state) {
            return;
        }
        state.seated += 1;
        let idle = state.idle.pop();
        drop(state);
        match idle {
            Some(thread) => thread.unpark(),
            None => self.start_thread(),
        }
    }

    fn start_thread(self: &Arc<Self>) {
        let pool = Arc::clone(self);
        let builder = thread::Builder::new().name("job".into()).stack_size(THREAD_STACK_BYTES);
        if let Err(error) = builder.spawn(move || pool.work()) {
            tracing::error!(%error, "cannot start a thread for jobs");
            let mut state = self.state.lock();
            state.seated -= 1;
            if state.seated == 0 {
                state.queue.clear();
                state.backlog = Duration::ZERO;
            }
        }
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            let (standing, tasks) = MutexGuard::unlocked(&mut state, || self.run_some());
            if standing == Standing::Seated {
                if tasks == 1 {
                    linger(&mut state);
                }
                if !state.queue.is_empty() {
                    continue;
                }
                state.seated -= 1;
            } else {
                state.aside -= 1;
                // Raising a thread's priority again takes a privilege.
                if standing == Standing::Lowered {
                    return;
                }
                if state.seated < self.seats {
                    state.seated += 1;
                    continue;
                }
            }
            if !wait_for_seat(&mut state) {
                return;
            }
        }
    }

    /// Runs tasks until there are none, or their results should go. Returns how it stands then, and how many it ran.
    fn run_some(self: &Arc<Self>) -> (Standing, usize) {
        let (start, mut tasks) = (Instant::now(), 0);
        let (pool, standing) = (Arc::clone(self), Standing::Seated);
        let (expected, held) = Default::default();
        let mut running = Running { pool, since: start, standing, expected, held, remains: None };
        while running.standing == Standing::Seated {
            let mut state = self.state.lock();
            state.backlog -= std::mem::take(&mut running.expected);
            let Some((task, expected)) = state.queue.pop_front_if(|_| running.since - start < HELD_TIME_MAX) else {
                break;
            };
            drop(state);
            running.expected = expected;
            running.remains = None;
            RUNNING.set(Some(running));
            // The panic hook has logged it, and the caller learns of it when the task's sender is dropped.
            let delivery = catch_unwind(AssertUnwindSafe(task)).ok().flatten();
            running = RUNNING.take().expect("it was set above");
            running.held.extend(delivery);
            (running.since, tasks) = (Instant::now(), tasks + 1);
        }
        self.deliver(running.held);
        (running.standing, tasks)
    }

    /// Tokio finishes all that follows from one wake by another thread before it looks at the next, which would give
    /// each answer a packet of its own. Callers that are woken from inside the runtime answer together.
    fn deliver(&self, held: Vec<Delivery>) {
        let runtime = self.runtime.get().filter(|_| held.len() > 1);
        let deliver = || held.into_iter().for_each(|deliver| deliver());
        match runtime {
            Some(runtime) => drop(runtime.spawn(async { deliver() })),
            None => deliver(),
        }
    }
}

/// Polls the queue for a moment, offering the core to other threads between looks.
fn linger(state: &mut MutexGuard<'_, State>) {
    let start = Instant::now();
    if state.seated > 1 || state.crowded_until.is_some_and(|until| start < until) {
        return;
    }
    state.lingering = true;
    let mut now = start;
    while state.queue.is_empty() && now - start < LINGER_TIME {
        now = MutexGuard::unlocked(state, || {
            thread::yield_now();
            Instant::now()
        });
    }
    state.lingering = false;
    if now - start > CROWDED_TIME {
        state.crowded_until = Some(now + CROWDED_PAUSE);
    }
}

/// Sleeps until `fill_seat` picks this thread, or says that it was idle for too long.
fn wait_for_seat(state: &mut MutexGuard<'_, State>) -> bool {
    let (me, since) = (thread::current(), Instant::now());
    state.idle.push(me.clone());
    loop {
        MutexGuard::unlocked(state, || thread::park_timeout(IDLE_MAX));
        let Some(place) = state.idle.iter().position(|thread| thread.id() == me.id()) else { return true };
        if since.elapsed() >= IDLE_MAX {
            state.idle.remove(place);
            return false;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicU64;

    use tokio::task::JoinSet;
    use wasmgrid_model::Retry;

    use super::*;
    use crate::limits::long_calls_max;

    #[tokio::test]
    async fn short_calls_pass_long_ones_up_to_the_limit() {
        let workers = Arc::new(Workers::new(1));
        let release = Arc::new(Barrier::new(long_calls_max(1) + 1));
        let mut long = JoinSet::new();
        for _ in 0..long_calls_max(1) {
            let (workers, release) = (Arc::clone(&workers), Arc::clone(&release));
            let (started, has_started) = oneshot::channel();
            let work = move || {
                lower_priority()?;
                started.send(()).unwrap();
                Ok(release.wait())
            };
            long.spawn(async move { workers.run(work).await });
            has_started.await.unwrap();
        }
        assert_eq!(workers.run(|| Ok(7)).await, Ok(7));
        assert_eq!(workers.run(step_aside).await.unwrap_err().retry(), Retry::Soon);
        release.wait();
        assert!(long.join_all().await.iter().all(Result::is_ok));
    }

    #[tokio::test]
    async fn quick_work_shares_a_thread_and_other_work_takes_every_seat() {
        let (workers, quick) = (Workers::new(2), Pace(AtomicU64::new(1000)));
        let thread = || workers.run_at(&quick, || Ok(thread::current().id()));
        let (first, second) = tokio::join!(thread(), thread());
        assert_eq!(first, second);

        let both = Arc::new(Barrier::new(2));
        let meet = |both: Arc<Barrier>| workers.run(move || Ok(both.wait().is_leader()));
        let (first, second) = tokio::join!(meet(both.clone()), meet(both));
        assert_ne!(first, second);
    }

    #[tokio::test]
    async fn a_panic_fails_its_own_call_only() {
        let workers = Workers::new(1);
        assert!(workers.run::<()>(|| panic!("on purpose")).await.is_err());
        assert_eq!(workers.run(|| Ok(7)).await, Ok(7));
    }
}
