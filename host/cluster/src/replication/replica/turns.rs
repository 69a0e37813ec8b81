//! Makes the writers of a partition take turns where their affinity keys overlap, in the order that they came.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use foldhash::HashSet;

use super::Action;

/// More keys than this are searched where they are, which costs a load less than entering each in a table.
const LISTED_KEYS_MAX: usize = 64;

/// What a writer needs to itself. A key is known by its hash.
#[derive(Clone, Debug)]
pub(in crate::replication) enum Keys {
    One(u64),
    /// In rising order.
    Several(Arc<[u64]>),
    All,
}

/// One writer's turn. A replica never gives the same twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::replication) struct TurnId(u64);

#[derive(Default)]
pub(super) struct Turns {
    held: BTreeMap<TurnId, Claim>,
    taken: Taken,
    waiting: VecDeque<(TurnId, Claim)>,
}

struct Claim {
    keys: Keys,
    holder: Cow<'static, str>,
}

/// The keys of some turns.
#[derive(Default)]
struct Taken {
    listed: HashSet<u64>,
    wide: Vec<(TurnId, Keys)>,
}

impl Turns {
    /// Says whether the turn has come at once.
    pub fn claim(&mut self, turn: TurnId, keys: Keys, holder: Cow<'static, str>) -> bool {
        let free = !self.taken.has_any(&keys) && !self.waiting.iter().any(|(_, other)| other.keys.overlap(&keys));
        if free {
            self.grant(turn, Claim { keys, holder });
        } else {
            self.waiting.push_back((turn, Claim { keys, holder }));
        }
        free
    }

    /// Ends a turn, or the wait for it, and lets those proceed whose turn comes of that.
    pub fn release(&mut self, turn: TurnId, actions: &mut VecDeque<Action>) {
        match self.held.remove(&turn) {
            Some(claim) => self.taken.remove(turn, &claim.keys),
            None => self.waiting.retain(|(other, _)| *other != turn),
        }
        let (mut passed, mut at) = (Taken::default(), 0);
        while let Some((next, Claim { keys, .. })) = self.waiting.get(at) {
            if !passed.has_any(keys) && !self.taken.has_any(keys) {
                let (next, claim) = self.waiting.remove(at).expect("just looked at");
                self.grant(next, claim);
                actions.push_back(Action::Proceed(next));
            } else if matches!(keys, Keys::All) {
                break;
            } else {
                passed.insert(*next, keys);
                at += 1;
            }
        }
    }

    pub fn is_held(&self, turn: TurnId) -> bool {
        self.held.contains_key(&turn)
    }

    /// The turns that are held or waited for.
    pub fn all(&self) -> impl Iterator<Item = TurnId> {
        self.held.keys().copied().chain(self.waiting.iter().map(|(turn, _)| *turn))
    }

    /// Who keeps a turn from coming: a holder of its keys, or else the oldest, for whom somebody ahead may be waiting.
    pub fn holder_before(&self, turn: TurnId) -> Option<&str> {
        let (_, claim) = self.waiting.iter().find(|(other, _)| *other == turn)?;
        let blocker = self.held.values().find(|held| held.keys.overlap(&claim.keys));
        blocker.or(self.held.values().next()).map(|claim| &*claim.holder)
    }

    fn grant(&mut self, turn: TurnId, claim: Claim) {
        self.taken.insert(turn, &claim.keys);
        self.held.insert(turn, claim);
    }
}

impl Keys {
    pub fn of(hashes: impl ExactSizeIterator<Item = u64>) -> Self {
        let mut hashes = hashes.peekable();
        if let (1, Some(&only)) = (hashes.len(), hashes.peek()) {
            return Self::One(only);
        }
        let mut sorted: Vec<u64> = hashes.collect();
        sorted.sort_unstable();
        sorted.dedup();
        Self::Several(sorted.into())
    }

    /// None for all.
    fn hashes(&self) -> Option<&[u64]> {
        match self {
            Self::One(hash) => Some(std::slice::from_ref(hash)),
            Self::Several(hashes) => Some(hashes),
            Self::All => None,
        }
    }

    fn listed(&self) -> Option<&[u64]> {
        self.hashes().filter(|hashes| hashes.len() <= LISTED_KEYS_MAX)
    }

    fn contains(&self, hash: u64) -> bool {
        self.hashes().is_none_or(|hashes| hashes.binary_search(&hash).is_ok())
    }

    fn overlap(&self, other: &Self) -> bool {
        match (self.hashes(), other.hashes()) {
            (Some(ours), Some(theirs)) if ours.len() > theirs.len() => other.overlap(self),
            (Some(ours), _) => ours.iter().any(|&hash| other.contains(hash)),
            (None, Some(theirs)) => !theirs.is_empty(),
            (None, None) => true,
        }
    }
}

impl TurnId {
    pub(super) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Taken {
    /// Whether it has any of these keys.
    fn has_any(&self, keys: &Keys) -> bool {
        let listed = match keys.listed() {
            Some(hashes) => hashes.iter().any(|hash| self.listed.contains(hash)),
            None => self.listed.iter().any(|&hash| keys.contains(hash)),
        };
        listed || self.wide.iter().any(|(_, wide)| wide.overlap(keys))
    }

    fn insert(&mut self, turn: TurnId, keys: &Keys) {
        match keys.listed() {
            Some(hashes) => self.listed.extend(hashes),
            None => self.wide.push((turn, keys.clone())),
        }
    }

    fn remove(&mut self, turn: TurnId, keys: &Keys) {
        match keys.listed() {
            Some(hashes) => hashes.iter().for_each(|hash| _ = self.listed.remove(hash)),
            None => self.wide.retain(|(other, _)| *other != turn),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const KEYS: u64 = 2000;

    fn random_keys(random: &mut fastrand::Rng) -> (Keys, BTreeSet<u64>) {
        let (count, range) = random.choice([(1, 5), (1, 5), (2, 8), (5, KEYS), (70, KEYS), (0, 0)]).unwrap();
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
}
