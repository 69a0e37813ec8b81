//! The threads that run guests.
//!
//! There is a seat for each core, and only a seated thread takes calls from the queue. A call that runs long, or
//! waits, gives up its seat and keeps its thread, so that the calls behind it go on.

mod running;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use wasmgrid_model::{Error, Result};

use self::running::{RUNNING, Running, Standing};
pub(crate) use self::running::{carry_on, lower_priority, make_way, prepare_to_wait, step_aside};
use crate::limits::THREAD_STACK_BYTES;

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
        self.0.push(Box::new(move || {
            if !sender.is_closed() {
                sender.send(work()).ok();
            }
        }));
        receiver.await.map_err(|_| Error::job_failed("the node could not run the job; its log has the cause"))?
    }
}

impl Pool {
    fn push(self: &Arc<Self>, task: Task) {
        let mut state = self.state.lock();
        state.queue.push_back(task);
        self.fill_seat(state);
    }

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
            if let Some(task) = state.queue.pop_front() {
                let standing = MutexGuard::unlocked(&mut state, || self.run(task));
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
                    continue;
                }
            } else {
                state.seated -= 1;
            }
            if !wait_for_seat(&mut state) {
                return;
            }
        }
    }

    /// Runs a task, and returns how the thread stands after it.
    fn run(self: &Arc<Self>, task: Task) -> Standing {
        RUNNING.set(Some(Running { pool: Arc::clone(self), since: Instant::now(), standing: Standing::Seated }));
        // The panic hook has logged it, and the caller learns of it when the task's sender is dropped.
        catch_unwind(AssertUnwindSafe(task)).ok();
        RUNNING.take().expect("it was set above").standing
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
    async fn work_takes_every_seat() {
        let workers = Workers::new(2);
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
