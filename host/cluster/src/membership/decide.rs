//! The leader works out what commands do to the map, and Raft logs only that. So nodes of two releases, which might
//! place copies or check a cache differently, cannot come to different maps.

use std::io;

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
        let mut batch = Vec::new();
        loop {
            while batch.is_empty() && self.0.agenda.waiting.lock().is_empty() {
                self.0.agenda.arrived.notified().await;
            }
            let term = self.leading_term();
            let deposed = async {
                let mut metrics = self.0.raft.server_metrics();
                while self.leading_term() == term && metrics.changed().await.is_ok() {}
            };
            let decided = async {
                if term.is_some() {
                    self.apply_whole_log().await;
                }
                batch.append(&mut self.0.agenda.waiting.lock());
                batch.retain(|(_, caller)| !caller.is_closed());
                self.decide(batch.iter().map(|(command, _)| command.clone()).collect(), term.ok_or_else(no_leader)?)
                    .await
            };
            let outcomes = tokio::select! {
                biased;
                outcomes = decided => outcomes,
                () = deposed => Err(Error::unanswered("the leader has changed")),
            };
            if let Some(outcomes) = outcomes.unwrap_or_else(|error| Some(vec![Err(error); batch.len()])) {
                batch.drain(..).zip(outcomes).for_each(|((_, caller), outcome)| drop(caller.send(outcome)));
            }
        }
    }

    /// A decision that was made sooner would be void.
    async fn apply_whole_log(&self) {
        let last = self.0.raft.metrics().borrow_watched().last_log_index.unwrap_or(0);
        let _ = self.0.committed.clone().wait_for(|map| map.index >= last).await;
    }

    /// None if another entry came first. A refusal is logged too, with no change, since only that shows that it was made
    /// by the newest map.
    async fn decide(&self, commands: Vec<Command>, term: u64) -> Result<Option<Vec<Result<u64>>>> {
        if commands.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let map = self.0.committed.borrow().clone();
        let partitions: usize = map.groups.values().map(|group| group.partitions.len()).sum();
        let in_place = partitions * map.members.len() <= IN_PLACE_WORK_MAX;
        let work = move || Decision::of(&commands, &map, term);
        let (decision, outcomes) = match in_place {
            true => work(),
            false => tokio::task::spawn_blocking(work).await.map_err(|error| Error::unavailable(error.to_string()))?,
        };
        let written = self.0.raft.client_write(Command::Decided(decision)).await;
        let written = written.map_err(|error| Error::unanswered(error.to_string()))?;
        let at_index = |outcome: Result<()>| outcome.map(|()| written.log_id.index);
        Ok(written.data.is_ok().then(|| outcomes.into_iter().map(at_index).collect()))
    }
}
