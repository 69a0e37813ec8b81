//! Raft's log, vote and snapshot: in memory at once, and on disk in the same order.
//!
//! Raft sends no heartbeat and grants no lease while a call of its storage lasts. So only a new vote, which must not be
//! given twice, waits for the disk.

mod file;
#[cfg(test)]
mod tests;

use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::sync::Arc;

use openraft::RaftLogReader;
use openraft::entry::RaftEntry;
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use wasmgrid_model::{Error, Result};

use self::file::{Contents, Edit, File};
use super::Types;
use crate::Env;
use crate::storage::{RAFT_FILE, Urgency, blocking, cannot_start, describe, unless_stalled};

/// The entries of one message, unless it has only one.
const MESSAGE_BYTES_MAX: usize = 1 << 20;

/// What Raft keeps. Clones share it, and the file closes after the last has gone.
#[derive(Clone)]
pub struct Storage {
    /// What the file will hold once the queue is empty.
    held: Arc<Mutex<Contents>>,
    queue: mpsc::UnboundedSender<Queued>,
    voting: watch::Sender<bool>,
}

enum Queued {
    Edit(Edit),
    /// Called once all before it is durable, and dropped if that never is.
    Then(Box<dyn FnOnce() + Send>),
}

/// Opens the file. If `fresh`, the node has never voted or held an entry, so a missing file is made.
pub async fn open(env: &Env, fresh: bool) -> Result<Storage> {
    let volume = env.volume.clone();
    let opened = blocking(&*env.volume, Urgency::Now, move || File::open(&*volume, fresh)).await;
    let (file, contents) = opened.map_err(|error| cannot_start(&*env.volume, RAFT_FILE, &error))?;
    let (queue, queued) = mpsc::unbounded_channel();
    env.vital.spawn("writing Raft's log", keep_writing(env.clone(), file, queued));
    Ok(Storage { held: Arc::new(Mutex::new(contents)), queue, voting: watch::Sender::new(false) })
}

/// Commits all that has gathered during one sync with the next. A failure ends the node.
async fn keep_writing(env: Env, mut file: File, mut queue: mpsc::UnboundedReceiver<Queued>) {
    let mut gathered = Vec::new();
    while queue.recv_many(&mut gathered, usize::MAX).await > 0 {
        let (mut edits, mut waiting) = (Vec::new(), Vec::new());
        for queued in gathered.drain(..) {
            match queued {
                Queued::Edit(edit) => edits.push(edit),
                Queued::Then(then) if edits.is_empty() => then(),
                Queued::Then(then) => waiting.push(then),
            }
        }
        if edits.is_empty() {
            continue;
        }
        let commit = move || file.commit(&edits).map(|()| file);
        file = match unless_stalled(blocking(&*env.volume, Urgency::Now, commit)).await {
            Ok(file) => file,
            Err(error) => {
                let cause = describe(&env.volume.path(RAFT_FILE), &error);
                let message = format!("{cause}; mend the disk or make room on it, then start the node again");
                return env.vital.fail(Error::unavailable(message));
            }
        };
        waiting.into_iter().for_each(|then| then());
    }
}

impl Storage {
    /// Replaces the state machine's snapshot, durably.
    pub async fn save_snapshot(&self, snapshot: Vec<u8>) -> io::Result<()> {
        self.edit(Edit::Snapshot(snapshot))?;
        self.synced().await
    }

    /// The state machine's last snapshot.
    pub fn load_snapshot(&self) -> Option<Vec<u8>> {
        self.held.lock().snapshot.clone()
    }

    /// Calls `then` once every edit so far is durable.
    pub fn when_synced(&self, then: impl FnOnce() + Send + 'static) -> io::Result<()> {
        self.queue.send(Queued::Then(Box::new(then))).map_err(|_| failed())
    }

    /// Returns once every edit so far is durable.
    pub async fn synced(&self) -> io::Result<()> {
        let (sender, synced) = oneshot::channel();
        self.when_synced(move || sender.send(()).unwrap_or_default())?;
        synced.await.map_err(|_| failed())
    }

    /// Whether a new vote is being stored.
    pub fn watch_voting(&self) -> watch::Receiver<bool> {
        self.voting.subscribe()
    }

    fn edit(&self, edit: Edit) -> io::Result<()> {
        let mut held = self.held.lock();
        held.apply(&edit);
        self.queue.send(Queued::Edit(edit)).map_err(|_| failed())
    }
}

fn failed() -> io::Error {
    io::Error::other("an earlier write of Raft's file failed")
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let held = self.held.lock();
        let from = held.entries.range((range.start_bound(), std::ops::Bound::Unbounded));
        let entries = from.take_while(|(index, _)| range.contains(index));
        Ok(entries.map(|(_, entry)| serde_json::from_slice(entry)).collect::<Result<_, _>>()?)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        let mut bytes = 0;
        let is_past = |(_, entry): &(_, &Vec<u8>)| {
            bytes += entry.len();
            bytes > MESSAGE_BYTES_MAX
        };
        let past = self.held.lock().entries.range(start..end.max(start)).find(is_past).map(|(&index, _)| index);
        self.try_get_log_entries(start..past.map_or(end, |past| past.max(start + 1))).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.held.lock().pointers.vote)
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let held = self.held.lock();
        let last = held.entries.values().next_back().map(|entry| serde_json::from_slice::<EntryOf<Types>>(entry));
        let last_log_id = last.transpose()?.map(|entry| entry.log_id()).or(held.pointers.purged);
        Ok(LogState { last_purged_log_id: held.pointers.purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        let known = self.held.lock().pointers.vote.is_some_and(|old| old.leader_id == vote.leader_id);
        self.edit(Edit::Vote(*vote))?;
        // That a vote has won is no new promise: a node that forgot it would refuse the same leaders.
        if known {
            return Ok(());
        }
        self.voting.send_replace(true);
        let synced = self.synced().await;
        self.voting.send_replace(false);
        synced
    }

    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.edit(Edit::Committed(committed))
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.held.lock().pointers.committed)
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
        I::IntoIter: Send,
    {
        let encode = |entry: EntryOf<Types>| Ok((entry.index(), serde_json::to_vec(&entry)?));
        let entries = entries.into_iter().map(encode).collect::<io::Result<_>>()?;
        self.edit(Edit::Append(entries))?;
        self.when_synced(move || callback.io_completed(Ok(())))
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.edit(Edit::Truncate(last.map_or(0, |last| last.index + 1)))
    }

    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.edit(Edit::Purge(last))
    }
}
