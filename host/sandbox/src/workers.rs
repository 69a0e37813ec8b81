//! The threads that run guests.
//!
//! There is a seat for each core, and only a seated thread takes calls from the queue. A call that runs long, or
//! waits, gives up its seat and keeps its thread, so that the calls behind it go on.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use wasmgrid_model::{Error, Result};

use crate::limits::{LONG_CALLS_MAX, THREAD_STACK_BYTES};

/// How long a call may keep its seat.
const SEATED_MAX: Duration = Duration::from_millis(1);
/// How long a call may run at the priority of the node's other threads.
const FULL_PRIORITY_MAX: Duration = Duration::from_millis(20);
/// The niceness of a long call. It still gets a tenth of a busy core, which it needs to let go of the store's locks.
#[cfg(target_os = "linux")]
const LONG_CALL_NICENESS: i32 = 10;
/// How long a thread waits for work before it ends.
const IDLE_MAX: Duration = Duration::from_secs(10);

type Task = Box<dyn FnOnce() + Send>;

/// A pool of threads, started as they are needed.
pub(crate) struct Workers(Arc<Pool>);

struct Pool {
    seats: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Task>,
    seated: usize,
    aside: usize,
    /// The last to have worked is on top, since its caches are warm.
    idle: Vec<Thread>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Seated,
    Aside,
    Lowered,
}

/// The task that a worker is running.
struct Running {
    pool: Arc<Pool>,
    since: Instant,
    standing: Standing,
}

thread_local! {
    static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
}

impl Workers {
    /// A pool with this many seats. With none, work runs on the caller's thread.
    pub fn new(seats: usize) -> Self {
        Self(Arc::new(Pool { seats, state: Mutex::default() }))
    }

    /// Runs `work` on a worker. It is skipped if the future is dropped while it is queued.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        if self.0.seats == 0 {
            return work();
        }
        let (sender, receiver) = oneshot::channel();
        self.submit(Box::new(move || {
            if !sender.is_closed() {
                sender.send(work()).ok();
            }
        }));
        receiver.await.map_err(|_| Error::job_failed("the node could not run the job; its log has the cause"))?
    }

    fn submit(&self, task: Task) {
        let mut state = self.0.state.lock();
        state.queue.push_back(task);
        self.0.fill_seat(state);
    }
}

impl Pool {
    /// Seats another thread if there is work for it.
    fn fill_seat(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        if state.seated == self.seats || state.queue.is_empty() {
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
            }
        }
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            let Some(task) = state.queue.pop_front() else {
                state.seated -= 1;
                if wait_for_seat(&mut state) {
                    continue;
                }
                return;
            };
            let standing = MutexGuard::unlocked(&mut state, || self.run_task(task));
            if standing == Standing::Seated {
                continue;
            }
            state.aside -= 1;
            // Raising a thread's priority again takes a privilege.
            if standing == Standing::Lowered {
                return;
            }
            if state.seated < self.seats {
                state.seated += 1;
            } else if !wait_for_seat(&mut state) {
                return;
            }
        }
    }

    fn run_task(self: &Arc<Self>, task: Task) -> Standing {
        RUNNING.set(Some(Running { pool: Arc::clone(self), since: Instant::now(), standing: Standing::Seated }));
        // The panic hook has logged it, and the caller learns of it when the task's sender is dropped.
        catch_unwind(AssertUnwindSafe(task)).ok();
        RUNNING.take().map_or(Standing::Seated, |running| running.standing)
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

/// Whether this thread is a worker, and so may block.
pub(crate) fn on_worker() -> bool {
    RUNNING.with_borrow(Option::is_some)
}

/// Gives this thread's seat to another, before it waits or runs long.
pub(crate) fn step_aside() -> Result<()> {
    RUNNING.with_borrow_mut(|running| {
        let Some(Running { pool, standing: standing @ Standing::Seated, .. }) = running else { return Ok(()) };
        let mut state = pool.state.lock();
        if state.aside == LONG_CALLS_MAX {
            return Err(Error::transient(format!(
                "the node already runs its limit of {LONG_CALLS_MAX} long calls; try again, or stop some with `wasmgrid cancel`"
            )));
        }
        state.aside += 1;
        state.seated -= 1;
        *standing = Standing::Aside;
        pool.fill_seat(state);
        Ok(())
    })
}

/// Steps aside, and lets the node's other threads go first from now on.
pub(crate) fn lower_priority() -> Result<()> {
    step_aside()?;
    RUNNING.with_borrow_mut(|running| {
        if let Some(Running { standing: standing @ Standing::Aside, .. }) = running {
            *standing = Standing::Lowered;
            // Elsewhere a priority belongs to the whole process.
            #[cfg(target_os = "linux")]
            rustix::process::nice(LONG_CALL_NICENESS).ok();
        }
    });
    Ok(())
}

/// Makes way for other work as far as this thread's task must by now.
pub(crate) fn make_way(now: Instant) -> Result<()> {
    let elapsed = RUNNING.with_borrow(|running| running.as_ref().map_or(Duration::ZERO, |running| now - running.since));
    if elapsed >= FULL_PRIORITY_MAX {
        lower_priority()
    } else if elapsed >= SEATED_MAX {
        step_aside()
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use tokio::task::JoinSet;
    use wasmgrid_model::Retry;

    use super::*;

    #[tokio::test]
    async fn short_calls_pass_long_ones_up_to_the_limit() {
        let workers = Arc::new(Workers::new(1));
        let release = Arc::new(Barrier::new(LONG_CALLS_MAX + 1));
        let mut long = JoinSet::new();
        for _ in 0..LONG_CALLS_MAX {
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
    async fn a_panic_fails_its_own_call_only() {
        let workers = Workers::new(1);
        assert!(workers.run::<()>(|| panic!("on purpose")).await.is_err());
        assert_eq!(workers.run(|| Ok(7)).await, Ok(7));
    }
}
