//! Running a writer over several affinity keys, as a transaction of which this node is the home.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use wasmgrid_model::limits::JOB_KEYS_MAX;
use wasmgrid_model::{Change, Error, ErrorKind, PartitionId, Result, TransactionId, WriteId};
use wasmgrid_net::message::{CallId, JobPart, LockedRead, Share, Step, Ticket};
use wasmgrid_record::{Column, Value};
use wasmgrid_routing::{Attempts, Presence};
use wasmgrid_scope::Scope;
use wasmgrid_store::{Partition, Snapshot};

use super::Running;
use super::answer::answer;
use super::surroundings::NodeView;
use crate::transactions::Commit;

/// A call's keys.
struct Placed {
    /// In the caller's order.
    keys: Vec<Value>,
    by_partition: BTreeMap<PartitionId, Column>,
    home: PartitionId,
}

type Tickets = Vec<(PartitionId, Ticket)>;

impl Running<'_> {
    /// Runs the job once over the rows of all these keys, and commits what it wrote as one.
    pub(super) async fn run_over(&self, call: CallId, keys: Column, write: WriteId) -> Result<JobPart> {
        let (placed, services) = (self.place(&keys)?, self.services);
        let mut attempts = Attempts::new(call.0, services.cluster.clock().wall_micros(), services.grid.timeout());
        loop {
            let presence = Presence::start(services.grid.router(), attempts.id());
            let _activity = presence.activity()?;
            placed.by_partition.keys().try_for_each(|&at| presence.enter(at))?;
            match self.attempt(attempts.id(), &presence, &placed, &write).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    self.call.watch.guard(attempts.lost(error)).await?;
                    // The next attempt takes its place in each partition.
                    presence.forget();
                }
                outcome => return outcome,
            }
        }
    }

    async fn attempt(
        &self,
        id: TransactionId,
        presence: &Presence,
        placed: &Placed,
        write: &WriteId,
    ) -> Result<JobPart> {
        let (services, home) = (self.services, placed.home);
        let numbers = placed.by_partition.keys().map(|at| at.number).collect();
        let locks = placed.by_partition.iter().map(|(&at, keys)| self.lock(id, at, keys, at == home));
        let (tickets, partitions): (Tickets, _) = self.call.watch.guard(try_join_all(locks)).await?.into_iter().unzip();
        if let Some(answer) = services.cluster.transactions().recall(home, write).await? {
            return self.recalled(answer, numbers);
        }
        let (map, node) =
            (services.cluster.map(), NodeView::for_writer(&services.cluster, &self.call, self.outlet.clone()).await);
        let group = map.group(self.group)?.clone();
        let scope = Scope { map, group, partitions, keys: placed.keys.clone(), writes: true };
        let mut outcome = match self.sandbox.run(&self.call, scope, node.clone()).await {
            Ok(outcome) => outcome,
            Err(error) => {
                // Without its locks it may have failed on rows that never stood together.
                try_join_all(tickets.into_iter().map(|(at, ticket)| self.release(id, at, ticket))).await?;
                presence.forget();
                return Err(node.check().map_or_else(Error::into_conflict, |()| error));
            }
        };
        node.check().map_err(Error::into_conflict)?;
        let now = || services.cluster.pool().logical_clock().now();
        let stamp_max = node.stamp_max(now).await.map_err(Error::into_conflict)?;
        let (answer, changed) = (answer(&outcome), !outcome.changes.is_empty());
        let mut changes: BTreeMap<u32, Vec<Change>> = outcome.changes.drain(..).collect();
        let share = |(at, ticket): (PartitionId, Ticket)| {
            (at, Share { ticket, changes: changes.remove(&at.number).unwrap_or_default() })
        };
        let mut others: Vec<_> = tickets.into_iter().map(share).collect();
        let (_, own) = others.remove(others.iter().position(|(at, _)| *at == home).expect("the home has a key"));
        let commit = Commit { services, id, home, own, others, write: write.clone(), stamp_max };
        let verdict = commit.run(|_| answer.clone()).await?;
        presence.forget();
        match verdict? {
            earlier if earlier != answer => self.recalled(earlier, numbers),
            _ => self.deliver_committed(numbers, outcome, changed).await,
        }
    }

    /// Locks the keys of one partition, and gets their rows.
    async fn lock(
        &self,
        id: TransactionId,
        at: PartitionId,
        keys: &Column,
        is_home: bool,
    ) -> Result<((PartitionId, Ticket), (u32, Snapshot))> {
        let (ticket, snapshot) = if is_home || self.services.leads(at) {
            self.services.cluster.transactions().pin_keys(id, at, keys).await?
        } else {
            let step = Step { read: Some(LockedRead::Families(keys.clone())), ..Step::default() };
            let (ticket, rows) = self.services.grid.router().step(id, at, step).await?;
            (ticket, self.snapshot_of(&rows)?)
        };
        Ok(((at, ticket), (at.number, snapshot)))
    }

    async fn release(&self, id: TransactionId, at: PartitionId, ticket: Ticket) -> Result<()> {
        if self.services.leads(at) {
            return self.services.cluster.transactions().release(id, at, Some(ticket)).await;
        }
        self.services.grid.router().release(id, at, ticket).await
    }

    fn snapshot_of(&self, rows: &[Change]) -> Result<Snapshot> {
        let map = self.services.cluster.map();
        if rows.iter().any(|rows| map.cache(rows.cache).and_then(|cache| rows.check(cache)).is_err()) {
            return Err(Error::conflict("the job's caches were altered as it began; run it again"));
        }
        self.call.memory.reservation().grow(2 * rows.iter().map(|rows| rows.rows.bytes() as u64).sum::<u64>())?;
        let partition = Partition::new(&self.call.memory);
        partition.set_caches(&map.caches_of(self.group).cloned().collect::<Vec<_>>());
        partition.apply(rows);
        let rows = partition.snapshot();
        Ok(if rows.expires() { rows.writing_at(self.services.cluster.time()?) } else { rows })
    }

    fn place(&self, column: &Column) -> Result<Placed> {
        column.check()?;
        let map = self.services.cluster.map();
        let group = map.group(self.group)?;
        let ty = map.caches_of(group.id).next().map(|cache| cache.schema.affinity_column().ty);
        let fits = column.len() <= JOB_KEYS_MAX && !column.has_nulls() && Some(column.ty()) == ty;
        let Some(home) = group.locate_home(column).filter(|_| fits) else {
            let name = &group.name;
            return Err(Error::refused(format!(
                "a call takes 1 to {JOB_KEYS_MAX} affinity keys of `{name}`, not null"
            )));
        };
        let (mut keys, mut by_partition) = (Vec::new(), BTreeMap::new());
        for row in 0..column.len() {
            let key = column.get(row).to_value();
            if !keys.contains(&key) {
                let placed = by_partition.entry(group.locate(key.as_ref())).or_insert_with(|| Column::new(column.ty()));
                placed.extend_from(column, row..row + 1);
                keys.push(key);
            }
        }
        Ok(Placed { keys, by_partition, home })
    }
}
