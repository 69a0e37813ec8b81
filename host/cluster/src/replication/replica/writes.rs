//! A write at its primary: it takes its turn, is looked up, is admitted or refused, and keeps the turn until it commits.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_model::{Entry, EntryKind, NodeId, Stamp};
use wasmgrid_net::message::Room;

use super::primary::Primary;
use super::{Action, Keys, Replica, Role, TurnId};

/// Past this, writes wait. With one more write on top, the log still fits in one message.
const LOG_BYTES_MAX: usize = 16 << 20;
/// A write that has not committed by then is reported as unknown, and keeps its turn.
const COMMIT_TIME_MAX: Duration = Duration::from_secs(8);

/// Changes that have been checked against the rows, in their writer's turn.
pub(in crate::replication) struct Write {
    pub kind: EntryKind,
    /// What they add to a store. It is 0 only for deletes, or no changes.
    pub growth_bytes: u64,
    /// Microseconds since 1970.
    pub time: u64,
}

/// Why a write was not numbered. It has changed nothing.
#[derive(Debug, PartialEq)]
pub(in crate::replication) enum Refusal {
    /// The turn is over, since this copy has stopped serving.
    NotPrimary,
    OneCopyLeft,
    BackupsBehind,
    /// Its stamp would be above the highest up to which what it has read elsewhere is known to hold.
    Overtaken,
    /// A row that it writes has expired since its writer looked.
    Expired,
    Memory(NodeId),
    Disk(NodeId),
    /// What is left of the disk is kept for the checkpoints that will free it.
    DiskForDeletes(NodeId),
}

/// A write that has yet to commit. Its turn lasts until then, whatever becomes of its caller.
pub(super) struct Numbered {
    seq: u64,
    turn: TurnId,
    /// Until its caller is told that the outcome is unknown.
    deadline: Option<Duration>,
}

impl Replica {
    /// Asks for a turn on these keys, and says whether it has come. If not, an [`Action::Proceed`] will say so.
    pub fn claim(&mut self, keys: Keys, holder: Cow<'static, str>) -> Result<(TurnId, bool), Refusal> {
        let Role::Primary(primary) = &mut self.role else { return Err(Refusal::NotPrimary) };
        self.last_turn = self.last_turn.next();
        Ok((self.last_turn, primary.turns.claim(self.last_turn, keys, holder)))
    }

    /// Gives up a turn whose write was not numbered, or the wait for it. Harmless to repeat.
    pub fn release(&mut self, turn: TurnId) {
        if let Role::Primary(primary) = &mut self.role {
            primary.turns.release(turn, &mut self.actions);
        }
    }

    /// Who keeps a writer waiting.
    pub fn holder_before(&self, turn: TurnId) -> &str {
        let holder = if let Role::Primary(primary) = &self.role { primary.turns.holder_before(turn) } else { None };
        holder.unwrap_or("another write")
    }

    /// Refuses unless it serves, and this turn has come and has lasted without a break.
    pub fn check_turn(&self, turn: TurnId) -> Result<(), Refusal> {
        let holds = matches!(&self.role, Role::Primary(primary) if primary.turns.is_held(turn));
        if holds && self.is_serving() { Ok(()) } else { Err(Refusal::NotPrimary) }
    }

    /// Numbers a write, unless it must be refused. `room_of` tells of the nodes that may be short of room.
    ///
    /// An [`Action::Proceed`] says that it has committed, and an [`Action::Abandon`] that the outcome is unknown.
    pub fn write(
        &mut self,
        now: Duration,
        turn: TurnId,
        write: Write,
        stamp_max: Option<Stamp>,
        room_of: impl Fn(NodeId) -> Option<Room>,
    ) -> Result<(), Refusal> {
        self.check_turn(turn)?;
        let entry = self.next_entry(write);
        if stamp_max.is_some_and(|max| entry.stamp > max) {
            return Err(Refusal::Overtaken);
        }
        self.admit(&entry, room_of)?;
        self.number(now, turn, entry);
        Ok(())
    }

    /// Whether it serves, and a write of this key would have its turn at once.
    pub fn is_free(&self, key: u64) -> bool {
        let turn = self.last_turn.next();
        self.is_serving() && matches!(&self.role, Role::Primary(primary) if primary.turns.is_key_free(turn, key))
    }

    /// Takes a turn on keys that have just been found [free](Self::is_free), and does [`Replica::write`] in it. If it must
    /// refuse, it hands the changes back.
    pub fn write_at_once(
        &mut self,
        now: Duration,
        keys: Keys,
        write: Write,
        room_of: impl Fn(NodeId) -> Option<Room>,
    ) -> Result<TurnId, EntryKind> {
        let entry = self.next_entry(write);
        if self.admit(&entry, room_of).is_err() {
            return Err(entry.kind);
        }
        let Ok((turn, true)) = self.claim(keys, "a write of one row".into()) else { unreachable!("the keys are free") };
        self.number(now, turn, entry);
        Ok(turn)
    }

    /// Numbers an entry of a transaction, whose locks are in a turn of their own, and gives its stamp. What becomes of
    /// it is told as for a write in the turn that it gives.
    pub fn record(
        &mut self,
        now: Duration,
        write: Write,
        stamp_max: Option<Stamp>,
        room_of: impl Fn(NodeId) -> Option<Room>,
    ) -> Result<(TurnId, Stamp), Refusal> {
        if !self.is_serving() {
            return Err(Refusal::NotPrimary);
        }
        let (entry, turn) = (self.next_entry(write), self.new_turn());
        if stamp_max.is_some_and(|max| entry.stamp > max) {
            return Err(Refusal::Overtaken);
        }
        // The room for an end was admitted with its beginning.
        if !matches!(entry.kind, EntryKind::Finish { .. } | EntryKind::Forget(_)) {
            self.admit(&entry, room_of)?;
        }
        let stamp = entry.stamp;
        self.note_numbered(&entry.kind);
        self.number(now, turn, entry);
        Ok((turn, stamp))
    }

    pub(super) fn new_turn(&mut self) -> TurnId {
        self.last_turn = self.last_turn.next();
        self.last_turn
    }

    fn next_entry(&self, Write { kind, growth_bytes, time }: Write) -> Entry {
        Entry { epoch: self.owners.epoch, seq: self.last().1 + 1, stamp: self.next_stamp(), time, growth_bytes, kind }
    }

    fn number(&mut self, now: Duration, turn: TurnId, entry: Entry) {
        if let Role::Primary(primary) = &mut self.role {
            primary.numbered.push_back(Numbered { seq: entry.seq, turn, deadline: Some(now + COMMIT_TIME_MAX) });
        }
        self.replicate(now, Arc::new(entry));
    }

    fn admit(&self, entry: &Entry, room_of: impl Fn(NodeId) -> Option<Room>) -> Result<(), Refusal> {
        if !self.has_quorum() {
            return Err(Refusal::OneCopyLeft);
        }
        if self.log.bytes >= LOG_BYTES_MAX {
            return Err(Refusal::BackupsBehind);
        }
        // Deletes need no memory, since they are how it is freed.
        let adds = entry.growth_bytes > 0;
        let memory_bytes = if adds { entry.memory_bytes() } else { 0 };
        let disk_bytes = if self.durable { entry.bytes() as u64 } else { 0 };
        self.owners.in_sync.iter().try_for_each(|&node| match room_of(node) {
            Some(room) if room.memory_bytes < memory_bytes => Err(Refusal::Memory(node)),
            Some(room) if adds && room.disk_bytes < disk_bytes => Err(Refusal::Disk(node)),
            Some(room) if !adds && room.delete_bytes < disk_bytes => Err(Refusal::DiskForDeletes(node)),
            _ => Ok(()),
        })
    }
}

impl Primary {
    /// Ends the turns of the writes up to this one, which are committing.
    pub(super) fn answer_up_to(&mut self, seq: u64, actions: &mut VecDeque<Action>) {
        while let Some(write) = self.numbered.pop_front_if(|write| write.seq <= seq) {
            actions.extend(write.deadline.map(|_| Action::Proceed(write.turn)));
            self.turns.release(write.turn, actions);
        }
    }

    pub(super) fn abandon_overdue(&mut self, now: Duration, actions: &mut VecDeque<Action>) {
        for write in self.numbered.iter_mut().take_while(|write| write.deadline.is_none_or(|deadline| now > deadline)) {
            actions.extend(write.deadline.take().map(|_| Action::Abandon(write.turn)));
        }
    }
}
