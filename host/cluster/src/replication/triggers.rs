//! What a primary gives the task that runs a trigger: the keys that are due, and turns in which to strike them off.

use std::collections::BTreeMap;

use wasmgrid_model::{EntryKind, Error, PartitionId, Result, affinity_hash};
use wasmgrid_net::message::Backlog;
use wasmgrid_record::{Value, ValueRef};
use wasmgrid_store::Snapshot;

use super::replica::Keys;
use super::writes::Writer;
use super::{Begun, Replication, Turn};
use crate::storage::DueKeys;

/// One trigger's keys in one partition. All its methods fail unless this node serves the partition.
pub struct Agenda<'a> {
    pub(crate) replication: &'a Replication,
    pub(crate) at: PartitionId,
    pub(crate) trigger: u32,
}

impl Replication {
    /// See [`Cluster::backlogs`](crate::Cluster::backlogs).
    pub fn backlogs(&self) -> Vec<(u32, Backlog)> {
        let (map, mut backlogs) = (self.map(), BTreeMap::<u32, Backlog>::new());
        let groups: Vec<_> = map.triggers.values().filter_map(|it| Some(map.cache(it.cache).ok()?.group)).collect();
        for copy in self.copies_where(|copy| groups.contains(&copy.at.group)) {
            let driven = copy.driven.lock();
            for list in driven.replica.state.due.lists().iter().filter(|_| driven.replica.is_serving()) {
                backlogs.entry(list.trigger).or_default().add(&list.backlog());
            }
        }
        backlogs.into_iter().collect()
    }
}

impl Agenda<'_> {
    /// How many keys are due.
    pub async fn backlog(&self) -> Result<Backlog> {
        self.with_keys(|keys| keys.backlog()).await
    }

    /// Returns when a key may be pending.
    pub async fn when_pending(&self) -> Result<()> {
        let _ = self.with_keys(DueKeys::when_pending).await?.await;
        Ok(())
    }

    /// Up to `count` of the pending or the `failing` keys, going round from the one `after`.
    pub async fn next(&self, failing: bool, after: ValueRef<'_>, count: usize) -> Result<Vec<Value>> {
        self.with_keys(|keys| keys.next(failing, after, count)).await
    }

    /// Counts a key as failing, until it changes again or is struck off.
    pub async fn set_aside(&self, key: ValueRef<'_>, error: &Error) -> Result<()> {
        self.with_keys(|keys| keys.set_aside(key, error)).await
    }

    /// Waits for the turn on these keys. Its commit strikes off those that it is given.
    pub async fn begin(&self, keys: &[Value], holder: &str) -> Result<Turn> {
        let only = if let [key] = keys { Some(key.as_ref()) } else { None };
        let keys = Keys::of(keys.iter().map(|key| affinity_hash(key.as_ref())));
        match self.replication.take_turn(self.at, keys, Writer::Trigger(self.trigger), holder.to_owned().into()).await?
        {
            Begun::Turn(mut turn) => turn.look_at_all(only).await.map(|()| turn),
            Begun::Done(_) => unreachable!("only a caller's write is remembered"),
        }
    }

    /// Rows that have every write from before the trigger.
    pub async fn rows_so_far(&self) -> Result<Snapshot> {
        // An entry of its own commits after all that were numbered before the node knew of it.
        self.list(Vec::new(), false).await?;
        self.replication.when_serving(self.at, |_, driven| driven.replica.state.store.snapshot()).await
    }

    /// Makes keys of those rows due on every copy. They are given as cells.
    pub async fn list(&self, keys: Vec<u8>, is_last: bool) -> Result<()> {
        let kind = EntryKind::Listed { trigger: self.trigger, keys, is_last };
        self.begin(&[], "a trigger").await?.number_entry(kind, 0).await
    }

    async fn with_keys<T>(&self, work: impl Fn(&mut DueKeys) -> T) -> Result<T> {
        let done =
            self.replication.when_serving(self.at, |_, driven| driven.replica.state.due.of(self.trigger).map(&work));
        done.await?.ok_or_else(|| Error::not_found("the trigger was dropped"))
    }
}
