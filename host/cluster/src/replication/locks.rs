//! Makes the writers of a partition take turns where their scopes overlap, in the order that they came.

use std::borrow::Cow;
use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use tokio::sync::oneshot;

/// The hash of one affinity key, or `None` for the whole partition.
pub(super) type Scope = Option<u64>;

/// A claim on a scope, held or waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    scope: Scope,
    number: u64,
}

#[derive(Default)]
pub(super) struct Locks {
    held: HashMap<Scope, Holder>,
    queue: VecDeque<(Scope, Holder, oneshot::Sender<()>)>,
    claims: u64,
}

struct Holder {
    number: u64,
    name: Cow<'static, str>,
}

impl Locks {
    /// Claims a scope. If it must wait, the receiver says when its turn has come.
    pub fn claim(&mut self, scope: Scope, name: Cow<'static, str>) -> (Claim, Option<oneshot::Receiver<()>>) {
        self.claims += 1;
        let (claim, holder) = (Claim { scope, number: self.claims }, Holder { number: self.claims, name });
        if self.blocker(scope).is_none() && !self.queue.iter().any(|(waiting, ..)| overlap(*waiting, scope)) {
            self.held.insert(scope, holder);
            return (claim, None);
        }
        let (sender, receiver) = oneshot::channel();
        self.queue.push_back((scope, holder, sender));
        (claim, Some(receiver))
    }

    /// Gives up a claim, held or not. Harmless to repeat.
    pub fn release(&mut self, claim: Claim) {
        if self.held.get(&claim.scope).is_some_and(|holder| holder.number == claim.number) {
            self.held.remove(&claim.scope);
        } else {
            self.queue.retain(|(_, holder, _)| holder.number != claim.number);
        }
        let (mut passed, mut at) = (HashSet::default(), 0);
        while let Some(&(scope, ..)) = self.queue.get(at) {
            let behind = passed.contains(&scope) || scope.is_none() && !passed.is_empty();
            if !behind && self.blocker(scope).is_none() {
                let (_, holder, sender) = self.queue.remove(at).expect("just looked at");
                self.held.insert(scope, holder);
                let _ = sender.send(());
            } else if scope.is_none() || self.held.contains_key(&None) {
                break;
            } else {
                passed.insert(scope);
                at += 1;
            }
        }
    }

    /// Ends every claim. Those waiting see their senders dropped.
    pub fn clear(&mut self) {
        self.held.clear();
        self.queue.clear();
    }

    /// Who keeps a claim waiting: a holder of its scope, or else of one that somebody ahead of it waits for.
    pub fn holder_before(&self, claim: Claim) -> &str {
        self.blocker(claim.scope).or(self.blocker(None)).map_or("another write", |holder| &holder.name)
    }

    fn blocker(&self, scope: Scope) -> Option<&Holder> {
        match scope {
            Some(_) => self.held.get(&scope).or_else(|| self.held.get(&None)),
            None => self.held.values().next(),
        }
    }
}

fn overlap(a: Scope, b: Scope) -> bool {
    a.is_none() || b.is_none() || a == b
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_held_exactly_when_no_earlier_one_overlaps_it() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut locks, mut open) = (Locks::default(), Vec::new());
            for _ in 0..100 {
                if open.is_empty() || random.bool() {
                    open.push(locks.claim(random.u64(..5).checked_sub(1), "a test".into()));
                } else {
                    locks.release(open.remove(random.usize(..open.len())).0);
                }
                for at in 0..open.len() {
                    open[at].1.take_if(|turn| turn.try_recv().is_ok());
                    let blocked = open[..at].iter().any(|(earlier, _)| overlap(earlier.scope, open[at].0.scope));
                    assert_eq!(open[at].1.is_some(), blocked, "seed {seed}");
                }
            }
        }
    }
}
