//! The leader works out what commands do to the map, and Raft logs only that. So nodes of two releases, which might
//! place copies or check a cache differently, cannot come to different maps.

use std::io;
use std::sync::Arc;

use openraft::async_runtime::WatchReceiver;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::{Notify, oneshot};
use wasmgrid_model::{ClusterMap, Error, MapChange, Result, VERSION, check_version};

use super::Membership;
use super::command::Command;
use super::propose::no_leader;

/// With more partitions times nodes, placing them could hold up a heartbeat.
const IN_PLACE_WORK_MAX: usize = 50_000;

/// What a leader has made of some commands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// The term and index of the entry that it was meant to be. As any other it follows another map, and is void.
    entry: (u64, u64),
    /// The cluster's version after it.
    version: u32,
    /// A [`MapChange`]. It is passed on unread, since a leader sends it to every node.
    change: Box<RawValue>,
}

/// The commands that wait while a decision is being committed. The next takes them all.
#[derive(Default)]
pub(super) struct Agenda {
    waiting: parking_lot::Mutex<Vec<(Command, oneshot::Sender<Result<u64>>)>>,
    arrived: Notify,
}

impl Decision {
    /// With the outcome of each command.
    pub fn of(commands: &[Command], old: &ClusterMap, term: u64) -> (Self, Vec<Result<()>>) {
        let mut map = ClusterMap { index: old.index + 1, ..old.clone() };
        let outcomes = commands.iter().map(|command| command.clone().apply(&mut map, term)).collect();
        let change = serde_json::value::to_raw_value(&MapChange::between(old, &map)).expect("its keys suit JSON");
        (Self { entry: (term, map.index), version: map.version, change }, outcomes)
    }

    /// Refuses one that this release may not understand.
    pub fn check(&self) -> Result<()> {
        check_version(VERSION, self.version)
    }

    /// Its change and the size of that, unless it is void as the entry with this term and index.
    pub fn read(&self, entry: (u64, u64)) -> io::Result<Option<(MapChange, usize)>> {
        if entry != self.entry {
            return Ok(None);
        }
        self.check().map_err(io::Error::other)?;
        Ok(Some((serde_json::from_str(self.change.get())?, self.change.get().len())))
    }
}

impl Membership {
    /// Commits a command as the leader, however long that takes.
    pub(super) async fn commit(&self, command: Command) -> Result<u64> {
        let (sender, outcome) = oneshot::channel();
        self.0.agenda.waiting.lock().push((command, sender));
        self.0.agenda.arrived.notify_one();
        outcome.await.unwrap_or_else(|_| Err(Error::unanswered("the node is stopping")))
    }

    pub(super) async fn keep_deciding(self) {
        loop {
            self.0.agenda.arrived.notified().await;
            let waiting = std::mem::take(&mut *self.0.agenda.waiting.lock());
            let (commands, callers): (Vec<_>, Vec<_>) = waiting.into_iter().filter(|(_, it)| !it.is_closed()).unzip();
            if commands.is_empty() {
                continue;
            }
            let outcomes = self.decide(commands.into()).await.unwrap_or_else(|error| vec![Err(error); callers.len()]);
            callers.into_iter().zip(outcomes).for_each(|(caller, outcome)| drop(caller.send(outcome)));
        }
    }

    /// A refusal is logged too, with no change, since only that shows that it was made by the newest map.
    async fn decide(&self, commands: Arc<[Command]>) -> Result<Vec<Result<u64>>> {
        loop {
            let term = self.leading_term().ok_or_else(no_leader)?;
            let (map, commands) = (self.0.committed.borrow().clone(), commands.clone());
            let partitions: usize = map.groups.values().map(|group| group.partitions.len()).sum();
            let in_place = partitions * map.members.len() <= IN_PLACE_WORK_MAX;
            let work = move || Decision::of(&commands, &map, term);
            let (decision, outcomes) = match in_place {
                true => work(),
                false => tokio::task::spawn_blocking(work).await.map_err(|it| Error::unavailable(it.to_string()))?,
            };
            let deposed = async {
                let mut metrics = self.0.raft.server_metrics();
                while self.leading_term() == Some(term) && metrics.changed().await.is_ok() {}
            };
            let written = tokio::select! {
                biased;
                written = self.0.raft.client_write(Command::Decided(decision)) => written,
                () = deposed => return Err(Error::unanswered("the leader has changed")),
            };
            let written = written.map_err(|error| Error::unanswered(error.to_string()))?;
            if written.data.is_ok() {
                return Ok(outcomes.into_iter().map(|outcome| outcome.map(|()| written.log_id.index)).collect());
            }
        }
    }
}
