//! Group commit: one task writes all that was queued while it synced the last lot.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, interval, timeout};
use wasmgrid_model::Error;

use super::checkpoint::discard;
use super::format::describe;
use super::log::{EmptyFile, Log};
use super::volume::{Urgency, blocking};
use super::{LOG_FILE, Queue, Shared, Volume};

/// A write that takes this long means a broken disk.
const STALL_SECONDS_MAX: u32 = 30;
/// How often to look at the disk's free space, which others use too.
const SPACE_INTERVAL: Duration = Duration::from_millis(100);

/// Runs until the disk is closed and the queue is written, or a write fails.
pub(super) async fn write_log(shared: Arc<Shared>, log: Log) {
    if let Err(error) = write_until_closed(&shared, log).await {
        fail(&shared, &error);
    }
}

async fn write_until_closed(shared: &Arc<Shared>, mut log: Log) -> io::Result<()> {
    let (mut oldest, mut making) = (0, None);
    loop {
        let closing = shared.closing.is_cancelled();
        let (writes, obsolete, last, file_bytes) = {
            let Queue { writes, obsolete, ledger, freed, room } = &mut *shared.queue.lock();
            if std::mem::take(freed) {
                oldest = ledger.oldest();
            }
            (std::mem::take(writes), std::mem::take(obsolete), ledger.last, room.log_file_bytes(ledger.last))
        };
        let idle = writes.is_empty();
        if !idle {
            (log, ()) = with_log(shared, log, move |log, volume| log.commit(volume, writes, file_bytes)).await?;
            shared.synced.send_replace(last);
            remove(shared, obsolete.iter().map(|checkpoint| checkpoint.name()).collect());
        }
        if making.is_none() {
            making = log.next_file(file_bytes).map(|number| make_file(shared, number));
        }
        let made = making.take_if(|making| closing || !making.is_empty());
        if made.is_some() || log.has_unneeded(oldest) {
            let next = match made {
                Some(made) => Some(made.await.map_err(io::Error::other)??),
                None => None,
            };
            let unneeded;
            (log, unneeded) = with_log(shared, log, move |log, volume| log.trim(volume, oldest, next)).await?;
            remove(shared, unneeded);
        }
        if idle && closing {
            return Ok(());
        } else if idle {
            shared.closing.run_until_cancelled(shared.queued.notified()).await;
        }
    }
}

/// Makes the log's next file, which takes two syncs. Commits go on in the full one meanwhile.
fn make_file(shared: &Arc<Shared>, number: u64) -> oneshot::Receiver<io::Result<EmptyFile>> {
    let ((sender, made), owned, volume) = (oneshot::channel(), shared.clone(), shared.volume.clone());
    shared.tasks.spawn(async move {
        let create = blocking(&*owned.volume, Urgency::Now, move || EmptyFile::create(&*volume, number));
        let _ = sender.send(unless_stalled(create).await);
        owned.queued.notify_one();
    });
    made
}

/// Lends the log to a thread that may block.
async fn with_log<T: Send + 'static>(
    shared: &Shared,
    mut log: Log,
    work: impl FnOnce(&mut Log, &dyn Volume) -> io::Result<T> + Send + 'static,
) -> io::Result<(Log, T)> {
    let volume = shared.volume.clone();
    let lend = move || work(&mut log, &*volume).map(|result| (log, result));
    unless_stalled(blocking(&*shared.volume, Urgency::Now, lend)).await
}

/// Removes files beside the commits, which it would hold up, but not at low priority: a checkpoint may need the room.
fn remove(shared: &Shared, names: Vec<String>) {
    if !names.is_empty() {
        let volume = shared.volume.clone();
        let remove = move || names.iter().for_each(|name| discard(&*volume, name));
        shared.tasks.spawn(shared.volume.run(Urgency::Now, Box::new(remove)));
    }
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
