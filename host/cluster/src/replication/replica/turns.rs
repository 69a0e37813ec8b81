//! The locks of a partition. A write takes one *turn* on its affinity keys, and a transaction adds locks to its turn as
//! it goes.
//!
//! Those who wait are in order of age, and an older transaction *wounds* a younger one that is in its way: the younger
//! loses all its locks here. A plain write, or a transaction that is committing, is never wounded, and waits for no
//! more locks. So everyone waits only for the older or for those who will end, and there is no deadlock.
//!
//! The exception is an interactive transaction, which is *spared*. The nodes look for deadlocks while one is waited for.

use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;
use smallvec::SmallVec;
use wasmgrid_model::{Age, Locks, TransactionId};

use super::Action;
use super::keys::{Keys, Mode, Taken};

/// One writer's turn. A replica never gives the same twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::replication) struct TurnId(pub(super) u64);

#[derive(Default)]
pub(super) struct Turns {
    owners: HashMap<TurnId, Owner>,
    taken: Taken,
    /// The oldest first.
    waiting: VecDeque<Waiter>,
}

struct Owner {
    holder: Cow<'static, str>,
    /// Set for a transaction that is not committing.
    working: Option<TransactionId>,
    held: SmallVec<[(Mode, Keys); 1]>,
    waits: bool,
}

struct Waiter {
    turn: TurnId,
    /// A plain write counts as the youngest that it found here, which may be nobody.
    age: Option<Age>,
    mode: Mode,
    keys: Keys,
}

impl Turns {
    /// Begins a plain write's turn, and says whether it has come at once.
    pub fn claim(&mut self, turn: TurnId, keys: Keys, holder: Cow<'static, str>) -> bool {
        let (mode, mut held) = (Mode::Exclusive, SmallVec::new());
        let free = self.is_free(turn, mode, &keys, self.waiting.len());
        if free {
            self.taken.insert(turn, mode, &keys);
            held.push((mode, keys));
        } else {
            let age = self.owners.values().map(Owner::age).chain(self.waiting.back().map(|last| last.age)).max();
            self.waiting.push_back(Waiter { turn, age: age.flatten(), mode, keys });
        }
        self.owners.insert(turn, Owner { holder, working: None, held, waits: !free });
        free
    }

    /// Whether a plain write of this key would have its turn at once.
    pub fn is_key_free(&self, turn: TurnId, key: u64) -> bool {
        self.is_free(turn, Mode::Exclusive, &Keys::One(key), self.waiting.len())
    }

    /// Begins a transaction's turn, with no locks.
    pub fn open(&mut self, turn: TurnId, id: TransactionId, holder: String) {
        self.owners
            .insert(turn, Owner { holder: holder.into(), working: Some(id), held: SmallVec::new(), waits: false });
    }

    /// Adds a lock to a transaction's turn, wounding the younger in its way. Says whether it has the lock already.
    pub fn lock(&mut self, turn: TurnId, mode: Mode, keys: Keys, actions: &mut VecDeque<Action>) -> bool {
        let Some(keys) = self.taken.lacking(turn, mode, keys) else { return true };
        let age = self.owners[&turn].age();
        // It goes ahead of a write that counts as its equal, and may well be waiting for it.
        let place = self.waiting.partition_point(|waiter| waiter.age < age);
        if self.is_free(turn, mode, &keys, place) {
            self.grant(turn, mode, keys);
            return true;
        }
        let mut wounded = self.taken.blockers(turn, mode, &keys);
        wounded.retain(|other| self.owners[other].yields_to(age));
        self.waiting.insert(place, Waiter { turn, age, mode, keys });
        self.owners.entry(turn).and_modify(|owner| owner.waits = true);
        self.wound(wounded, actions);
        self.is_held(turn)
    }

    /// Takes a transaction's last locks, after which it cannot be wounded. It never waits, since it may be committing
    /// elsewhere already; so it fails unless it can wound all in its way.
    pub fn bind(&mut self, turn: TurnId, keys: Keys, actions: &mut VecDeque<Action>) -> bool {
        let (mode, age) = (Mode::Exclusive, self.owners[&turn].age());
        if let Some(keys) = self.taken.lacking(turn, mode, keys) {
            let wounded = self.taken.blockers(turn, mode, &keys);
            let passes_older = |waiter: &Waiter| waiter.age < age && waiter.keys.overlap(&keys);
            if wounded.iter().any(|other| !self.owners[other].yields_to(age)) || self.waiting.iter().any(passes_older) {
                return false;
            }
            self.grant(turn, mode, keys);
            self.wound(wounded, actions);
        }
        self.owners.entry(turn).and_modify(|owner| owner.working = None);
        true
    }

    /// Gives a prepared transaction its locks back, before anyone else has any.
    pub fn restore(&mut self, turn: TurnId, locks: &Locks, holder: String) {
        self.owners.insert(turn, Owner { holder: holder.into(), working: None, held: SmallVec::new(), waits: false });
        self.grant(turn, Mode::Shared, if locks.scanned { Keys::All } else { Keys::of(locks.shared.iter().copied()) });
        self.grant(turn, Mode::Exclusive, Keys::of(locks.exclusive.iter().copied()));
    }

    /// The same, on top, for one that empties a cache.
    pub fn restore_all(&mut self, turn: TurnId) {
        self.grant(turn, Mode::Exclusive, Keys::All);
    }

    /// All that a transaction holds.
    pub fn locks(&self, turn: TurnId) -> Locks {
        let mut locks = Locks::default();
        for (mode, keys) in self.owners.get(&turn).iter().flat_map(|owner| &owner.held) {
            match (mode, keys.hashes()) {
                (Mode::Shared, Some(hashes)) => locks.shared.extend(hashes),
                (Mode::Exclusive, Some(hashes)) => locks.exclusive.extend(hashes),
                (_, None) => locks.scanned = true,
            }
        }
        locks.exclusive.sort_unstable();
        locks.shared.retain(|hash| !locks.scanned && locks.exclusive.binary_search(hash).is_err());
        locks.shared.sort_unstable();
        locks
    }

    /// How many of these keys a turn has no lock on.
    pub fn count_lacking(&self, turn: TurnId, keys: &Keys) -> usize {
        self.taken.lacking(turn, Mode::Shared, keys.clone()).map_or(0, |keys| keys.hashes().map_or(1, <[_]>::len))
    }

    /// Ends a turn, or the wait for it, and lets those proceed whose turn comes of that.
    pub fn release(&mut self, turn: TurnId, actions: &mut VecDeque<Action>) {
        if self.remove(turn) && !self.waiting.is_empty() {
            self.let_proceed(actions);
        }
    }

    /// Whether a turn has lasted without a break, and has all that it asked for.
    pub fn is_held(&self, turn: TurnId) -> bool {
        self.owners.get(&turn).is_some_and(|owner| !owner.waits)
    }

    /// Whether a turn has lasted without a break.
    pub fn is_open(&self, turn: TurnId) -> bool {
        self.owners.contains_key(&turn)
    }

    /// The turns that are held or waited for.
    pub fn all(&self) -> impl Iterator<Item = TurnId> {
        let mut turns: Vec<TurnId> = self.owners.keys().copied().collect();
        turns.sort_unstable();
        turns.into_iter()
    }

    /// Whom a turn waits for: the holders of its keys, or else those who wait for them ahead of it.
    pub fn blockers(&self, turn: TurnId) -> Vec<TurnId> {
        let Some(place) = self.waiting.iter().position(|waiter| waiter.turn == turn) else { return Vec::new() };
        let Waiter { mode, keys, .. } = &self.waiting[place];
        let holders = self.taken.blockers(turn, *mode, keys);
        let ahead = self.waiting.range(..place).filter(|other| other.excludes(*mode, keys));
        if holders.is_empty() { ahead.map(|other| other.turn).collect() } else { holders }
    }

    /// Whether a transaction waits for a younger one, which it has spared.
    pub fn has_spared(&self, turn: TurnId) -> bool {
        self.blockers(turn).iter().any(|other| self.owners[other].age() > self.owners[&turn].age())
    }

    /// Each transaction that waits, with one that must end first and may itself come to wait. It leaves out what follows
    /// from other pairs, so that a long queue gives few.
    pub fn waits(&self) -> Vec<(TransactionId, TransactionId)> {
        let (mut waits, mut awaited) = (Vec::new(), Vec::<BTreeSet<TransactionId>>::new());
        for (place, Waiter { turn, mode, keys, .. }) in self.waiting.iter().enumerate() {
            let holders = self.taken.blockers(*turn, *mode, keys);
            let mut others: BTreeSet<_> = holders.iter().filter_map(|other| self.owners[other].working).collect();
            let ahead = self.waiting.range(..place).zip(&awaited).rev();
            for (other, theirs) in ahead.filter(|(other, _)| other.excludes(*mode, keys)) {
                match self.owners[&other.turn].working {
                    Some(id) => others.extend([id]),
                    None => others.extend(theirs),
                }
                // That one waits for all further ahead that want the key.
                if other.mode == Mode::Exclusive && matches!(keys, Keys::One(_)) {
                    break;
                }
            }
            if let Some(id) = self.owners[turn].working {
                waits.extend(others.iter().filter(|&&other| other != id).map(|&other| (id, other)));
            }
            awaited.push(others);
        }
        waits
    }

    /// Who has a turn, for messages.
    pub fn holder(&self, turn: TurnId) -> Option<&str> {
        self.owners.get(&turn).map(|owner| &*owner.holder)
    }

    /// Who keeps a turn from coming.
    pub fn holder_before(&self, turn: TurnId) -> Option<&str> {
        self.holder(*self.blockers(turn).first()?)
    }

    /// Whether nobody holds these keys, nor waits for them among the first `ahead`.
    fn is_free(&self, turn: TurnId, mode: Mode, keys: &Keys, ahead: usize) -> bool {
        !self.taken.blocks(turn, mode, keys) && !self.waiting.range(..ahead).any(|other| other.excludes(mode, keys))
    }

    fn grant(&mut self, turn: TurnId, mode: Mode, keys: Keys) {
        self.taken.insert(turn, mode, &keys);
        let owner = self.owners.get_mut(&turn).expect("only an open turn asks for locks");
        owner.held.push((mode, keys));
        owner.waits = false;
    }

    fn wound(&mut self, wounded: Vec<TurnId>, actions: &mut VecDeque<Action>) {
        for &turn in &wounded {
            self.remove(turn);
            actions.push_back(Action::Abandon(turn));
        }
        if !wounded.is_empty() {
            self.let_proceed(actions);
        }
    }

    fn remove(&mut self, turn: TurnId) -> bool {
        let Some(owner) = self.owners.remove(&turn) else { return false };
        owner.held.iter().for_each(|(_, keys)| self.taken.remove(turn, keys));
        if owner.waits {
            self.waiting.retain(|waiter| waiter.turn != turn);
        }
        true
    }

    fn let_proceed(&mut self, actions: &mut VecDeque<Action>) {
        let (mut passed, mut at) = (Taken::default(), 0);
        while let Some(&Waiter { turn, mode, ref keys, .. }) = self.waiting.get(at) {
            if !passed.blocks(turn, mode, keys) && !self.taken.blocks(turn, mode, keys) {
                let waiter = self.waiting.remove(at).expect("just looked at");
                self.grant(turn, mode, waiter.keys);
                actions.push_back(Action::Proceed(turn));
            } else if matches!((mode, keys), (Mode::Exclusive, Keys::All)) {
                break;
            } else {
                passed.insert(turn, mode, keys);
                at += 1;
            }
        }
    }
}

impl Owner {
    fn age(&self) -> Option<Age> {
        self.working.map(TransactionId::age)
    }

    /// Whether a transaction of this age wounds it.
    fn yields_to(&self, age: Option<Age>) -> bool {
        self.working.is_some_and(|id| !id.interactive && Some(id.age()) > age)
    }
}

impl Waiter {
    fn excludes(&self, mode: Mode, keys: &Keys) -> bool {
        self.mode.excludes(mode) && self.keys.overlap(keys)
    }
}

impl TurnId {
    pub(super) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: u64 = 5000;

    fn random_keys(random: &mut fastrand::Rng) -> (Keys, BTreeSet<u64>) {
        let (count, range) = random.choice([(1, 5), (1, 5), (2, 8), (5, KEYS), (300, KEYS), (0, 0)]).unwrap();
        let hashes: Vec<u64> = (0..count).map(|_| random.u64(..range)).collect();
        match count {
            0 => (Keys::All, (0..KEYS).collect()),
            _ => (Keys::of(hashes.iter().copied()), hashes.into_iter().collect()),
        }
    }

    #[test]
    fn a_turn_has_come_exactly_when_no_earlier_one_overlaps_it() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut turns, mut open, mut actions) = (Turns::default(), Vec::new(), VecDeque::new());
            for turn in (0..100).map(TurnId) {
                if open.is_empty() || random.bool() {
                    let (keys, set) = random_keys(&mut random);
                    actions.extend(turns.claim(turn, keys, "a test".into()).then_some(Action::Proceed(turn)));
                    open.push((turn, set));
                } else {
                    turns.release(open.remove(random.usize(..open.len())).0, &mut actions);
                }
                for (at, (turn, keys)) in open.iter().enumerate() {
                    let free = open[..at].iter().all(|(_, earlier)| earlier.is_disjoint(keys));
                    let told = actions.iter().filter(|action| **action == Action::Proceed(*turn)).count();
                    assert_eq!((turns.is_held(*turn), told), (free, free.into()), "seed {seed}");
                }
            }
        }
    }

    #[test]
    fn locks_never_clash_and_nobody_waits_for_a_younger_transaction_that_can_run_again() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut turns, mut actions) = (Turns::default(), VecDeque::new());
            for new in (0..80).map(TurnId) {
                let keys = Keys::of((0..random.usize(1..3)).map(|_| random.u64(..6)));
                let running = turns.all().filter(|&turn| turns.is_held(turn) && turns.owners[&turn].working.is_some());
                match (random.u8(..8), random.choice(running.collect::<Vec<_>>())) {
                    (0, _) => _ = turns.claim(new, keys, "a write".into()),
                    (1, _) => turns.release(TurnId(random.u64(..=new.0)), &mut actions),
                    (2, Some(turn)) => _ = turns.bind(turn, keys, &mut actions),
                    (3, Some(turn)) => _ = turns.lock(turn, Mode::Shared, Keys::All, &mut actions),
                    (4, Some(turn)) => _ = turns.lock(turn, Mode::Shared, keys, &mut actions),
                    (5, Some(turn)) => _ = turns.lock(turn, Mode::Exclusive, keys, &mut actions),
                    _ => {
                        let interactive = seed % 2 == 1 && random.bool();
                        turns.open(
                            new,
                            TransactionId { interactive, ..TransactionId::new(random.u64(..), 0) },
                            String::new(),
                        );
                    }
                }
                for (turn, owner) in &turns.owners {
                    let mut held = owner.held.iter();
                    assert!(held.all(|(mode, keys)| !turns.taken.blocks(*turn, *mode, keys)), "seed {seed}");
                }
                assert!(turns.waiting.iter().is_sorted_by_key(|waiter| waiter.age), "seed {seed}");
                for waiter in &turns.waiting {
                    assert!(!turns.blockers(waiter.turn).is_empty(), "seed {seed}");
                    let holders = turns.taken.blockers(waiter.turn, waiter.mode, &waiter.keys);
                    assert!(holders.iter().all(|other| !turns.owners[other].yields_to(waiter.age)), "seed {seed}");
                }
                for (waiter, holder) in turns.waits() {
                    assert!(holder.interactive || holder.age() < waiter.age(), "seed {seed}");
                }
            }
        }
    }
}
