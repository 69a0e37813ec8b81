//! A transaction at a primary, from its first lock to its end.
//!
//! Until it is prepared, all of it is in the primary's memory, and goes with the lead. A promoted primary gives the
//! prepared their locks back before it serves.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use wasmgrid_model::limits::{TRANSACTION_AGE_MAX, TRANSACTION_SILENCE_MAX};
use wasmgrid_model::{Entry, EntryKind, Locks, PartitionId, Stamp, TransactionId};
use wasmgrid_net::message::{CallId, Ticket};

use super::primary::Primary;
use super::{Action, Keys, Mode, Replica, Role, TurnId};
use crate::replication::transactions::Staged;

/// The transactions that a partition has open at once.
pub(in crate::replication) const OPEN_MAX: usize = 4096;
/// How many sweeps may pass before what the home should have done by itself is seen to.
const SWEEPS_IN_GRACE: u8 = 2;

#[derive(Default)]
pub(super) struct Stays {
    open: BTreeMap<TransactionId, Stay>,
    /// The commits of this home that another partition may not have applied, each with the sweeps that it has seen.
    undelivered: BTreeMap<TransactionId, u8>,
    /// Those that all have applied, to be forgotten.
    delivered: Vec<TransactionId>,
}

/// A transaction in this partition.
struct Stay {
    turn: TurnId,
    epoch: u64,
    phase: Phase,
    began: Duration,
    heard: Duration,
    staged: Arc<Mutex<Staged>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// It takes steps, unless it has been wounded.
    Working,
    /// It has all its locks, and a task is about to prepare or commit it.
    Bound,
    /// Its promise is numbered.
    Prepared { sweeps: u8 },
    /// Its last entry is numbered.
    Ending,
    /// It has no locks, and stays so that its caller learns why.
    Stopped(Broken),
}

/// Why a transaction cannot go on in a partition.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::replication) enum Broken {
    Wounded,
    Deadlocked,
    /// The primary knows nothing of it, or does not serve.
    Gone,
    /// It needs a lock that it cannot wait for.
    Outrun,
    /// Another request of its own is under way.
    Busy,
    TooOld,
    Cancelled,
    TooMany,
}

/// What nobody may be doing for a transaction, and a node must.
#[derive(Clone, Debug, PartialEq)]
pub enum Chore {
    /// Ask the home how it ended, and finish it here.
    Ask {
        /// The partition that decides it.
        home: PartitionId,
    },
    /// Tell these partitions that it is committed.
    Deliver {
        /// The commit's stamp.
        stamp: Stamp,
        /// They have prepared it.
        others: Vec<PartitionId>,
    },
}

/// A transaction, for `ps`.
pub(in crate::replication) struct Listed {
    pub id: TransactionId,
    pub age: Duration,
    pub committing: bool,
    pub waits_for: Vec<CallId>,
}

/// Before the commit.
impl Replica {
    /// Begins a transaction's stay.
    pub fn enter(&mut self, now: Duration, id: TransactionId) -> Result<Ticket, Broken> {
        let (epoch, turn, staged) = (self.owners.epoch, self.new_turn(), Staged::new(&self.memory));
        if let Some(attempt) = id.attempt.checked_sub(1) {
            self.leave(TransactionId { attempt, ..id });
        }
        let primary = self.serving()?;
        if primary.stays.open.range(id..=TransactionId { attempt: u32::MAX, ..id }).next().is_some() {
            return Err(Broken::Busy);
        }
        if primary.stays.open.len() >= OPEN_MAX {
            return Err(Broken::TooMany);
        }
        primary.turns.open(turn, id, holder(id));
        primary.stays.open.insert(id, Stay { turn, epoch, phase: Phase::Working, began: now, heard: now, staged });
        Ok(Ticket { epoch, turn: turn.0 })
    }

    /// The turn and the changes of a transaction that has held its locks without a break, and waits for none.
    pub fn working(&self, id: TransactionId, ticket: Ticket) -> Result<(TurnId, Arc<Mutex<Staged>>), Broken> {
        let Role::Primary(primary) = &self.role else { return Err(Broken::Gone) };
        let stay = primary.stays.open.get(&id).filter(|stay| stay.ticket() == ticket && self.is_serving());
        let stay = stay.ok_or(Broken::Gone)?;
        match stay.phase {
            Phase::Working if primary.turns.is_held(stay.turn) => Ok((stay.turn, stay.staged.clone())),
            Phase::Working if !primary.turns.is_open(stay.turn) => Err(Broken::Wounded),
            Phase::Stopped(why) => Err(why),
            _ => Err(Broken::Busy),
        }
    }

    /// A transaction's ticket. An attempt enters a partition only once, so its id is enough to know its stay.
    pub fn ticket(&self, id: TransactionId) -> Result<Ticket, Broken> {
        self.stay(id).map(Stay::ticket).ok_or(Broken::Gone)
    }

    /// The changes of a `working` transaction.
    pub fn staged(&self, id: TransactionId) -> Result<Arc<Mutex<Staged>>, Broken> {
        Ok(self.working(id, self.ticket(id)?)?.1)
    }

    /// Asks for a lock for a `working` turn. Gives how many keys are new to it, and whether it has the lock already.
    /// If not, an [`Action::Proceed`] will say so.
    pub fn lock(&mut self, turn: TurnId, mode: Mode, keys: Keys) -> (usize, bool) {
        let Role::Primary(primary) = &mut self.role else { unreachable!("only a primary gives turns") };
        (primary.turns.count_lacking(turn, &keys), primary.turns.lock(turn, mode, keys, &mut self.actions))
    }

    /// Notes that a transaction's caller is still there.
    pub fn keep(&mut self, now: Duration, id: TransactionId) {
        if let Role::Primary(primary) = &mut self.role {
            primary.stays.open.entry(id).and_modify(|stay| stay.heard = now);
        }
    }

    /// Ends a stay for its caller, which has no say once the commit has begun.
    pub fn leave(&mut self, id: TransactionId) {
        self.end_stay(id, |phase| matches!(phase, Phase::Working | Phase::Stopped(_)));
    }

    /// Stops the attempts of a transaction that are not committing, and says whether there were any.
    pub fn cancel(&mut self, call: CallId) -> bool {
        self.stop_stays(Broken::Cancelled, |id, _| id.call == call.0)
    }

    /// Stops one attempt, which is the youngest in a deadlock.
    pub fn break_deadlock(&mut self, victim: TransactionId) {
        self.stop_stays(Broken::Deadlocked, |id, _| *id == victim);
    }

    /// Whether a turn waits for a younger transaction.
    pub fn has_spared(&self, turn: TurnId) -> bool {
        matches!(&self.role, Role::Primary(primary) if primary.turns.has_spared(turn))
    }

    /// Which transaction waits for which.
    pub fn waits(&self) -> Vec<(TransactionId, TransactionId)> {
        if let Role::Primary(primary) = &self.role { primary.turns.waits() } else { Vec::new() }
    }

    pub fn list_transactions(&self, now: Duration) -> Vec<Listed> {
        let Role::Primary(primary) = &self.role else { return Vec::new() };
        let calls: BTreeMap<_, _> = primary.stays.open.iter().map(|(id, stay)| (stay.turn, CallId(id.call))).collect();
        let list = |(&id, stay): (&TransactionId, &Stay)| Listed {
            id,
            age: now.saturating_sub(stay.began),
            committing: stay.phase != Phase::Working,
            waits_for: primary.turns.blockers(stay.turn).iter().filter_map(|turn| calls.get(turn)).copied().collect(),
        };
        primary.stays.open.iter().filter(|(_, stay)| primary.turns.is_open(stay.turn)).map(list).collect()
    }

    /// Rolls back those whose callers have gone, and those that have lasted too long.
    pub(super) fn expire_transactions(&mut self, now: Duration) {
        let Role::Primary(primary) = &self.role else { return };
        if primary.stays.open.is_empty() {
            return;
        }
        let silent = primary.stays.open.iter().filter(|(_, stay)| now > stay.heard + TRANSACTION_SILENCE_MAX);
        silent.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.leave(id));
        self.stop_stays(Broken::TooOld, |_, stay| now > stay.began + TRANSACTION_AGE_MAX);
    }

    fn stop_stays(&mut self, why: Broken, due: impl Fn(&TransactionId, &Stay) -> bool) -> bool {
        let Role::Primary(primary) = &mut self.role else { return false };
        let mut any = false;
        for (id, stay) in &mut primary.stays.open {
            if stay.phase == Phase::Working && due(id, stay) {
                (any, stay.phase, stay.staged) = (true, Phase::Stopped(why), Staged::new(&self.memory));
                primary.turns.release(stay.turn, &mut self.actions);
                self.actions.push_back(Action::Abandon(stay.turn));
            }
        }
        any
    }
}

/// The commit.
impl Replica {
    /// Checks that a transaction has held its locks without a break, and adds its last. It then keeps them until
    /// `unbind`, or its last entry.
    pub fn bind(&mut self, id: TransactionId, ticket: Ticket, keys: Keys) -> Result<(Locks, Staged), Broken> {
        let (turn, staged) = self.working(id, ticket)?;
        let Role::Primary(primary) = &mut self.role else { unreachable!("only a primary gives turns") };
        if !primary.turns.bind(turn, keys, &mut self.actions) {
            return Err(Broken::Outrun);
        }
        primary.stays.open.entry(id).and_modify(|stay| stay.phase = Phase::Bound);
        let staged = staged.lock().take();
        Ok((primary.turns.locks(turn), staged))
    }

    /// Ends a stay that has no entry, and now never will.
    pub fn unbind(&mut self, id: TransactionId) {
        self.end_stay(id, |phase| matches!(phase, Phase::Working | Phase::Stopped(_) | Phase::Bound));
    }

    /// Whether a transaction is past the point where its caller could roll it back.
    pub fn is_committing(&self, id: TransactionId) -> bool {
        self.stay(id).is_some_and(|stay| !matches!(stay.phase, Phase::Working | Phase::Stopped(_)))
    }

    /// Whether the entry that prepares or commits a transaction may be numbered.
    pub fn is_bound(&self, id: TransactionId, ticket: Ticket) -> bool {
        self.stay(id).is_some_and(|stay| stay.phase == Phase::Bound && stay.ticket() == ticket) && self.is_serving()
    }

    /// Whether a transaction needs an entry to finish it. One that is not prepared is simply ended.
    pub fn must_finish(&mut self, id: TransactionId) -> Result<bool, Broken> {
        self.serving()?;
        self.unbind(id);
        match self.stay(id).map(|stay| stay.phase) {
            Some(Phase::Ending) => Err(Broken::Busy),
            phase => Ok(phase.is_some()),
        }
    }

    /// As the home: the stamp of a transaction's commit, or none, after which there never will be one.
    pub fn outcome(&mut self, id: TransactionId) -> Result<Option<Stamp>, Broken> {
        self.serving()?;
        self.leave(id);
        if self.stay(id).is_some() {
            return Err(Broken::Busy);
        }
        Ok(self.state.transactions.decided().get(&id).map(|decision| decision.stamp))
    }

    /// Notes that every partition has applied a commit of this home.
    pub fn note_delivered(&mut self, id: TransactionId) {
        if let Role::Primary(primary) = &mut self.role {
            primary.stays.delivered.extend(primary.stays.undelivered.remove(&id).map(|_| id));
        }
    }

    /// What has been left undone since the sweeps before, and the commits that may now be forgotten.
    pub fn sweep(&mut self) -> (Vec<(TransactionId, Chore)>, Vec<TransactionId>) {
        let (mut chores, serving) = (Vec::new(), self.is_serving());
        let (Role::Primary(primary), true) = (&mut self.role, serving) else { return (chores, Vec::new()) };
        let is_due = |sweeps: &mut u8| {
            *sweeps = sweeps.saturating_add(1);
            *sweeps >= SWEEPS_IN_GRACE
        };
        for (&id, stay) in &mut primary.stays.open {
            if let Phase::Prepared { sweeps } = &mut stay.phase
                && is_due(sweeps)
                && let Some(prepared) = self.state.transactions.find_prepared(id)
            {
                chores.push((id, Chore::Ask { home: prepared.home }));
            }
        }
        for (id, sweeps) in &mut primary.stays.undelivered {
            if let Some(decision) = self.state.transactions.decided().get(id).filter(|_| is_due(sweeps)) {
                chores.push((*id, Chore::Deliver { stamp: decision.stamp, others: decision.others.clone() }));
            }
        }
        (chores, std::mem::take(&mut primary.stays.delivered))
    }

    /// Follows an entry that it has numbered.
    pub(super) fn note_numbered(&mut self, kind: &EntryKind) {
        let (id, phase) = match kind {
            EntryKind::Prepare(preparation) => (preparation.id, Phase::Prepared { sweeps: 0 }),
            EntryKind::Commit(commit) => (commit.id, Phase::Ending),
            EntryKind::Finish { id, .. } => (*id, Phase::Ending),
            _ => return,
        };
        if let Role::Primary(primary) = &mut self.role {
            primary.stays.open.entry(id).and_modify(|stay| stay.phase = phase);
        }
    }

    /// Follows an entry that it has applied.
    pub(super) fn note_applied(&mut self, entry: &Entry) {
        match (&entry.kind, &mut self.role) {
            (EntryKind::Commit(commit), Role::Primary(primary)) => {
                primary.stays.undelivered.extend((!commit.others.is_empty()).then_some((commit.id, 0)));
                self.end_stay(commit.id, |_| true);
            }
            (EntryKind::Finish { id, .. }, _) => self.end_stay(*id, |_| true),
            _ => {}
        }
    }

    /// Takes over what the log has left open, as a new primary that is about to serve.
    pub(super) fn restore_transactions(&mut self) {
        let Role::Primary(primary) = &mut self.role else { return };
        let transactions = &self.state.transactions;
        for prepared in transactions.prepared() {
            self.last_turn = self.last_turn.next();
            let (turn, phase, began) = (self.last_turn, Phase::Prepared { sweeps: SWEEPS_IN_GRACE }, primary.began);
            let (epoch, staged) = (self.owners.epoch, Staged::new(&self.memory));
            primary.turns.restore(turn, &prepared.locks, holder(prepared.id));
            if prepared.truncates() {
                primary.turns.restore_all(turn);
            }
            primary.stays.open.insert(prepared.id, Stay { turn, epoch, phase, began, heard: began, staged });
        }
        primary.stays.undelivered = transactions.decided().keys().map(|&id| (id, SWEEPS_IN_GRACE)).collect();
    }

    fn stay(&self, id: TransactionId) -> Option<&Stay> {
        if let Role::Primary(primary) = &self.role { primary.stays.open.get(&id) } else { None }
    }

    fn end_stay(&mut self, id: TransactionId, may_end: impl Fn(Phase) -> bool) {
        if self.stay(id).is_some_and(|stay| may_end(stay.phase))
            && let Role::Primary(primary) = &mut self.role
            && let Some(stay) = primary.stays.open.remove(&id)
        {
            primary.turns.release(stay.turn, &mut self.actions);
            self.actions.push_back(Action::Abandon(stay.turn));
        }
    }

    fn serving(&mut self) -> Result<&mut Primary, Broken> {
        match (self.is_serving(), &mut self.role) {
            (true, Role::Primary(primary)) => Ok(primary),
            _ => Err(Broken::Gone),
        }
    }
}

impl Stays {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.undelivered.is_empty() && self.delivered.is_empty()
    }
}

impl Stay {
    fn ticket(&self) -> Ticket {
        Ticket { epoch: self.epoch, turn: self.turn.0 }
    }
}

fn holder(id: TransactionId) -> String {
    format!("transaction {}", CallId(id.call))
}
