//! Group commit: one task writes all that was queued while it synced the last lot.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval, timeout};
use wasmgrid_model::Error;

use super::checkpoint::discard;
use super::database::Database;
use super::format::describe;
use super::volume::{Urgency, blocking};
use super::{LOG_FILE, Queue, Shared, log};

/// A write that takes this long means a broken disk.
const STALL_SECONDS_MAX: u32 = 30;
/// How often to look at the disk's free space, which others use too.
const SPACE_INTERVAL: Duration = Duration::from_millis(100);

/// Runs until the disk is closed and the queue is written, or a write fails.
pub(super) async fn write_log(shared: Arc<Shared>, database: Database) {
    let database = Arc::new(database);
    let (mut oldest, mut trimming) = (0, false);
    loop {
        let closing = shared.closing.is_cancelled();
        let (writes, obsolete, last) = {
            let Queue { writes, obsolete, ledger, freed, .. } = &mut *shared.queue.lock();
            if std::mem::take(freed) {
                oldest = ledger.oldest();
            }
            (std::mem::take(writes), std::mem::take(obsolete), ledger.last)
        };
        if writes.is_empty() && (closing || !trimming) {
            if closing {
                break;
            }
            shared.closing.run_until_cancelled(shared.queued.notified()).await;
            continue;
        }
        let database = database.clone();
        let commit = move || database.commit(last, |transaction| log::write(transaction, writes, last, oldest));
        match unless_stalled(blocking(&*shared.volume, Urgency::Now, commit)).await {
            Ok(more) => trimming = more,
            Err(error) => return fail(&shared, &error),
        }
        shared.synced.send_replace(last);
        if !obsolete.is_empty() {
            let volume = shared.volume.clone();
            let remove = move || obsolete.iter().for_each(|checkpoint| discard(&*volume, &checkpoint.name()));
            // The next checkpoint may need the room.
            shared.tasks.spawn(shared.volume.run(Urgency::Now, Box::new(remove)));
        }
    }
    // redb commits once more as it closes.
    shared.volume.run(Urgency::Now, Box::new(move || drop(database))).await;
}

/// Keeps the count of free bytes fresh.
pub(super) async fn watch_space(shared: Arc<Shared>) {
    let mut ticks = interval(SPACE_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while shared.closing.run_until_cancelled(ticks.tick()).await.is_some() {
        if let Err(error) = shared.measure_space().await {
            return fail(&shared, &error);
        }
    }
}

/// Fails if the disk stalls. It counts seconds one by one, so that a pause of the whole process is not taken for that.
pub(crate) async fn unless_stalled<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let mut work = pin!(work);
    for _ in 0..STALL_SECONDS_MAX {
        if let Ok(result) = timeout(Duration::from_secs(1), &mut work).await {
            return result;
        }
    }
    Err(io::Error::new(io::ErrorKind::TimedOut, format!("a write took more than {STALL_SECONDS_MAX} s")))
}

fn fail(shared: &Shared, error: &io::Error) {
    let cause = describe(&shared.volume.path(LOG_FILE), error);
    let message = format!("{cause}; mend the disk or make room on it, then start the node again");
    shared.failure.send_replace(Some(Error::unavailable(message)));
}
