//! The task on this worker's thread, and how it makes way for others when it runs long or waits.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmgrid_model::{Error, Result};

use super::Pool;
use crate::in_place;
use crate::limits::long_calls_max;

/// How long a call may keep its seat.
const SEATED_MAX: Duration = Duration::from_millis(1);
/// How long a call may run at the priority of the node's other threads.
const FULL_PRIORITY_MAX: Duration = Duration::from_millis(20);
/// The niceness of a long call. It still gets a tenth of a busy core, which it needs to let go of the store's locks.
#[cfg(target_os = "linux")]
const LONG_CALL_NICENESS: i32 = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Seated,
    Aside,
    Lowered,
}

/// The task that a worker is running.
pub(super) struct Running {
    pub pool: Arc<Pool>,
    pub since: Instant,
    pub standing: Standing,
}

thread_local! {
    pub(super) static RUNNING: RefCell<Option<Running>> = const { RefCell::new(None) };
}

/// Fails unless this thread is a worker, which may then block without holding up other calls.
pub(crate) fn prepare_to_wait() -> Result<()> {
    in_place::need_worker_this_time()?;
    if RUNNING.with_borrow(Option::is_none) {
        return Err(Error::refused("a job cannot wait on a node that has no threads for jobs"));
    }
    step_aside()
}

/// Whether this thread's task may go on to another call, which then counts as a new one: only if none is queued.
pub(crate) fn carry_on() -> bool {
    RUNNING.with_borrow_mut(|running| {
        let Some(Running { pool, since, standing: Standing::Seated }) = running else { return false };
        *since = Instant::now();
        pool.state.lock().queue.is_empty()
    })
}

/// Gives this thread's seat to another, before it waits or runs long.
pub(crate) fn step_aside() -> Result<()> {
    RUNNING.with_borrow_mut(|running| {
        let Some(Running { pool, standing: standing @ Standing::Seated, .. }) = running else {
            return Ok(());
        };
        let mut state = pool.state.lock();
        if state.aside == long_calls_max(pool.seats) {
            return Err(Error::transient(format!(
                "the node already runs its limit of {} long calls; try again, or stop some with `wasmgrid cancel`",
                state.aside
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
