//! A step in two halves, for a caller on this node that works out its changes from the rows.

use wasmgrid_model::{CacheId, Change, PartitionId, Result, TransactionId};
use wasmgrid_net::message::Ticket;
use wasmgrid_record::Column;
use wasmgrid_store::Snapshot;

use super::{Locked, Participant, only};
use crate::replication::replica::Mode;
use crate::replication::writes::check_change;

/// A transaction in a partition, which has the locks to write some rows there.
pub struct Editing<'a> {
    participant: Participant<'a>,
    at: PartitionId,
    pub(super) locked: Locked,
}

impl<'a> Participant<'a> {
    /// Locks these affinity keys as for a write. With no ticket, it is the transaction's first step here.
    pub async fn edit(
        self,
        (id, at): (TransactionId, PartitionId),
        ticket: Option<Ticket>,
        keys: &Column,
    ) -> Result<Editing<'a>> {
        let wanted = (Mode::Exclusive, self.keys_of(at, keys)?);
        let ticket = match ticket {
            Some(ticket) => ticket,
            None => self.enter(id, at).await?,
        };
        let locked = async {
            let mut locked = self.lock(id, at, ticket, wanted).await?;
            self.judge(at, only(keys), &mut locked).await.map(|()| locked)
        };
        let locked = locked.await.map_err(|error| self.give_up(id, at, error))?;
        Ok(Editing { participant: self, at, locked })
    }

    /// The same for rows that the transaction has locked so already. Several may be under way at once.
    pub async fn edit_locked(self, (id, at): (TransactionId, PartitionId)) -> Result<Editing<'a>> {
        let locked = self.judge_within(id, at, None).await?;
        Ok(Editing { participant: self, at, locked })
    }
}

impl Editing<'_> {
    /// To be shown from now on.
    pub fn ticket(&self) -> Ticket {
        self.locked.ticket
    }

    /// Whether another writer had some of the rows.
    pub fn has_waited(&self) -> bool {
        self.locked.has_waited
    }

    /// The partition, without the transaction's changes.
    pub fn committed(&self) -> &Snapshot {
        &self.locked.committed
    }

    /// The partition, in which the rows of `cache` with these keys are as the transaction has left them. So are the
    /// rows of the `related` caches that have their affinity keys.
    pub fn view(&self, cache: CacheId, keys: &[&Column], related: &[CacheId]) -> Result<Snapshot> {
        self.locked.staged.lock().view(&self.locked.committed, cache, keys, related)
    }

    /// Keeps changes to the locked rows until the commit. After an error the transaction must not commit.
    pub fn stage(self, mut changes: Vec<Change>) -> Result<()> {
        let map = self.participant.0.map();
        changes.iter().try_for_each(|change| check_change(&map, self.at, change).map(drop))?;
        self.participant.0.add_expiries(&map, &mut changes)?;
        self.locked.staged.lock().add(changes, 0)
    }
}
