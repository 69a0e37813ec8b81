//! Sets of affinity keys, and the table of who holds which.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::TurnId;

/// More keys than this are searched where they are, which costs a load less than entering each in a table.
const LISTED_KEYS_MAX: usize = 256;

/// What a lock is on. A key is known by its hash.
#[derive(Clone, Debug)]
pub(in crate::replication) enum Keys {
    One(u64),
    /// In rising order.
    Several(Arc<[u64]>),
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::replication) enum Mode {
    Shared,
    Exclusive,
}

/// The locks of some turns.
#[derive(Default)]
pub(super) struct Taken {
    listed: HashMap<u64, SmallVec<[(TurnId, Mode); 1]>>,
    wide: Vec<(TurnId, Mode, Keys)>,
}

impl Keys {
    pub fn of(hashes: impl Iterator<Item = u64>) -> Self {
        let mut sorted: SmallVec<[u64; 4]> = hashes.collect();
        sorted.sort_unstable();
        sorted.dedup();
        match *sorted {
            [only] => Self::One(only),
            _ => Self::Several(sorted.as_slice().into()),
        }
    }

    /// None for all.
    pub(super) fn hashes(&self) -> Option<&[u64]> {
        match self {
            Self::One(hash) => Some(std::slice::from_ref(hash)),
            Self::Several(hashes) => Some(hashes),
            Self::All => None,
        }
    }

    pub(super) fn overlap(&self, other: &Self) -> bool {
        match (self.hashes(), other.hashes()) {
            (Some(ours), Some(theirs)) if ours.len() > theirs.len() => other.overlap(self),
            (Some(ours), _) => ours.iter().any(|&hash| other.contains(hash)),
            (None, Some(theirs)) => !theirs.is_empty(),
            (None, None) => true,
        }
    }

    fn listed(&self) -> Option<&[u64]> {
        self.hashes().filter(|hashes| hashes.len() <= LISTED_KEYS_MAX)
    }

    fn contains(&self, hash: u64) -> bool {
        self.hashes().is_none_or(|hashes| hashes.binary_search(&hash).is_ok())
    }
}

impl Mode {
    pub(super) fn excludes(self, other: Self) -> bool {
        self.max(other) == Self::Exclusive
    }
}

impl Taken {
    /// Whether another turn's lock rules this one out.
    pub fn blocks(&self, turn: TurnId, mode: Mode, keys: &Keys) -> bool {
        self.any_holder(keys, |other, held| other != turn && held.excludes(mode))
    }

    /// The turns that do, in order.
    pub fn blockers(&self, turn: TurnId, mode: Mode, keys: &Keys) -> Vec<TurnId> {
        let mut blockers = Vec::new();
        self.any_holder(keys, |other, held| {
            blockers.extend((other != turn && held.excludes(mode)).then_some(other));
            false
        });
        blockers.sort_unstable();
        blockers.dedup();
        blockers
    }

    /// Those of `keys` that a turn does not hold in this mode or a stronger one, if there are any.
    pub fn lacking(&self, turn: TurnId, mode: Mode, keys: Keys) -> Option<Keys> {
        let own = |other: TurnId, held: Mode| other == turn && held >= mode;
        let Some(hashes) = keys.hashes() else {
            let held = self.wide.iter().any(|(other, held, keys)| own(*other, *held) && matches!(keys, Keys::All));
            return (!held).then_some(keys);
        };
        let mut lacking = hashes.iter().copied().filter(|&hash| !self.any_holder(&Keys::One(hash), own)).peekable();
        lacking.peek().is_some().then(|| Keys::of(lacking))
    }

    pub fn insert(&mut self, turn: TurnId, mode: Mode, keys: &Keys) {
        match keys.listed() {
            Some(hashes) => hashes.iter().for_each(|&hash| self.listed.entry(hash).or_default().push((turn, mode))),
            None => self.wide.push((turn, mode, keys.clone())),
        }
    }

    pub fn remove(&mut self, turn: TurnId, keys: &Keys) {
        let Some(hashes) = keys.listed() else { return self.wide.retain(|(other, ..)| *other != turn) };
        for &hash in hashes {
            if let Entry::Occupied(mut holders) = self.listed.entry(hash) {
                holders.get_mut().retain(|(other, _)| *other != turn);
                if holders.get().is_empty() {
                    holders.remove();
                }
            }
        }
        if self.listed.is_empty() && self.listed.capacity() > 4 * LISTED_KEYS_MAX {
            self.listed = HashMap::default();
        }
    }

    /// Shows `look` the locks on any of these keys, until it says yes.
    fn any_holder(&self, keys: &Keys, mut look: impl FnMut(TurnId, Mode) -> bool) -> bool {
        let mut among = |holders: &[(TurnId, Mode)]| holders.iter().any(|&(turn, mode)| look(turn, mode));
        let listed = match keys.hashes().filter(|hashes| hashes.len() <= self.listed.capacity()) {
            Some(hashes) => hashes.iter().any(|hash| self.listed.get(hash).is_some_and(|holders| among(holders))),
            None => self.listed.iter().any(|(&hash, holders)| keys.contains(hash) && among(holders)),
        };
        listed || self.wide.iter().any(|(turn, mode, wide)| wide.overlap(keys) && look(*turn, *mode))
    }
}
