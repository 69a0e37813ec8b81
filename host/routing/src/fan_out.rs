//! One request over many partitions: each is covered exactly once, or named in the error.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{Stream, StreamExt};
use tokio::time::Instant;
use wasmgrid_model::{ClusterMap, Error, ErrorKind, GroupId, NodeId, PartitionId, Result, list_numbers};
use wasmgrid_net::message::unexpected;

use crate::attempt::Patience;
use crate::tries::Tries;
use crate::write_ids::Stamp;
use crate::{Attempt, Policy, Router, relays};

/// The different causes that one error spells out.
const CAUSES_SHOWN_MAX: usize = 4;
/// Why a read that has failed is not tried again.
pub(crate) const CUT_OFF: &str = "cut off after some rows, which a retry would repeat; start again";

/// One item of a node's answer about the partitions that it was sent.
pub enum Piece<T> {
    /// Covers nothing, so a retry may bring it again: a log line, say.
    Note(T),
    /// Some of a partition. Once it is handed on, a retry would repeat it, so the partition's failure is final.
    Part(u32, T),
    /// The same, of several partitions together. Of a write, it shows that they were committed.
    Parts(Vec<u32>, T),
    /// All that is left of these partitions.
    Whole(Vec<u32>, T),
    /// The same, where a write found nothing to change.
    Unchanged(Vec<u32>, T),
    /// These partitions failed, and the others go on.
    Failed(Vec<u32>, Error),
}

impl Router {
    /// Sends each primary its share of `partitions`, all at once, and yields the values of their pieces as they come.
    ///
    /// What an attempt's stream leaves uncovered when it ends or fails is tried again, if the error allows it. An error
    /// is the last item. A read stops at its first final failure. A write first finishes its other partitions, and its
    /// error says which were applied.
    pub fn fan_out<T, S, F>(
        &self,
        group: GroupId,
        partitions: impl IntoIterator<Item = u32>,
        policy: Policy,
        attempt: F,
    ) -> BoxStream<'static, Result<T>>
    where
        T: Send + 'static,
        S: Stream<Item = Result<Piece<T>>> + Send + 'static,
        F: FnMut(Attempt, Vec<u32>) -> S + Send + 'static,
    {
        let (mut attempt, first) = (attempt, self.tries(policy));
        let slot = |number| (number, Slot { tries: first.clone(), leg: None, begun: false });
        let slots: BTreeMap<u32, Slot> = partitions.into_iter().map(slot).collect();
        let fan_out = FanOut {
            router: self.clone(),
            group,
            policy,
            attempt: Box::new(move |this, partitions| attempt(this, partitions).boxed()),
            slots,
            legs: FuturesUnordered::new(),
            legs_started: 0,
            resume: Some(Instant::now()),
            map: None,
            clean: Some(first),
            done: Vec::new(),
            changed: false,
            failures: Vec::new(),
        };
        stream::try_unfold(
            fan_out,
            |mut fan_out| async move { Ok(fan_out.next().await?.map(|value| (value, fan_out))) },
        )
        .fuse()
        .boxed()
    }
}

type Pieces<T> = BoxStream<'static, Result<Piece<T>>>;
type Step<T> = (Leg<T>, Result<Option<Piece<T>>>);

struct FanOut<T> {
    router: Router,
    group: GroupId,
    policy: Policy,
    attempt: Box<dyn FnMut(Attempt, Vec<u32>) -> Pieces<T> + Send>,
    /// The partitions that are neither done nor failed.
    slots: BTreeMap<u32, Slot>,
    legs: FuturesUnordered<BoxFuture<'static, Step<T>>>,
    legs_started: u64,
    /// When to send the partitions that are in no leg.
    resume: Option<Instant>,
    /// The map by which they were last sent.
    map: Option<Arc<ClusterMap>>,
    /// The state at the start, as long as no attempt has failed.
    clean: Option<Tries>,
    done: Vec<u32>,
    /// Whether a write changed any of those.
    changed: bool,
    failures: Vec<(u32, Error)>,
}

struct Slot {
    tries: Tries,
    leg: Option<u64>,
    begun: bool,
}

/// One attempt at one node.
struct Leg<T> {
    id: u64,
    map: Arc<ClusterMap>,
    node: NodeId,
    patience: Patience,
    /// When the node last sent a piece.
    heard: Option<Instant>,
    pieces: Pieces<T>,
}

impl<T: Send + 'static> FanOut<T> {
    async fn next(&mut self) -> Result<Option<T>> {
        if self.map.is_none() {
            self.send_waiting().await;
        }
        loop {
            let idle = self.legs.is_empty() && self.resume.is_none();
            if idle || !self.policy.writes && !self.failures.is_empty() {
                return self.conclude().map(|()| None);
            }
            let (router, resume, index) = (&self.router, self.resume, self.map.as_ref().map_or(0, |map| map.index));
            let step = tokio::select! {
                biased;
                () = router.pause(index, resume.unwrap_or_else(Instant::now)), if resume.is_some() => None,
                Some(step) = self.legs.next() => Some(step),
            };
            match step {
                Some(step) => {
                    if let Some(value) = self.take(step) {
                        return Ok(Some(value));
                    }
                }
                None => self.send_waiting().await,
            }
        }
    }

    /// Starts a leg at each primary of the partitions that are in none.
    async fn send_waiting(&mut self) {
        let waiting: Vec<u32> = self.slots.iter().filter(|(_, slot)| slot.leg.is_none()).map(|(&at, _)| at).collect();
        let (group, mut map) = (self.group, self.router.map());
        let unserved = waiting.iter().find_map(|&number| map.primary(PartitionId::new(group, number)).err());
        if let Some(error) = unserved
            && self.router.was_stale(&map, &error).await
        {
            map = self.router.map();
        }
        (self.resume, self.map) = (None, Some(map.clone()));

        let mut shares = BTreeMap::<(NodeId, Stamp), Vec<u32>>::new();
        for number in waiting {
            match map.primary(PartitionId::new(group, number)) {
                Ok(member) => shares.entry((member.id, self.slots[&number].tries.stamp)).or_default().push(number),
                Err(error) => self.fail(number, error),
            }
        }
        let mut shares = Vec::from_iter(shares);
        if self.router.relays {
            shares = relays::gather(shares, |node| self.router.pool().is_local(node));
        }
        for ((node, stamp), partitions) in shares {
            self.legs_started += 1;
            let id = self.legs_started;
            for number in &partitions {
                self.slots.entry(*number).and_modify(|slot| slot.leg = Some(id));
            }
            let patience =
                Patience::new(self.router.timeout().saturating_add(self.policy.running), self.policy.running);
            let pieces =
                (self.attempt)(Attempt { router: self.router.clone(), map: map.clone(), node, stamp }, partitions);
            self.advance(Leg { id, map: map.clone(), node, patience, heard: None, pieces });
        }
    }

    fn advance(&mut self, mut leg: Leg<T>) {
        let router = self.router.clone();
        self.legs.push(Box::pin(async move {
            let pieces = &mut leg.pieces;
            let piece = router.watch(&leg.map, leg.node, leg.patience, async { pieces.next().await.transpose() }).await;
            (leg, piece)
        }));
    }

    /// Takes in what a leg brought, and returns the value to hand on, if there is one.
    fn take(&mut self, (mut leg, piece): Step<T>) -> Option<T> {
        let piece = match piece {
            Ok(Some(piece)) if self.is_within(&piece, leg.id) => piece,
            Ok(Some(_)) => return self.end(&leg, &unexpected()),
            Ok(None) => {
                let name = leg.map.name_of(leg.node);
                return self.end(&leg, &Error::unanswered(format!("node {name} left it out of its answer")));
            }
            Err(error) => return self.end(&leg, &error),
        };
        self.changed |= matches!(piece, Piece::Whole(..));
        let value = match piece {
            Piece::Note(value) => Some(value),
            Piece::Part(number, value) => {
                self.slots.entry(number).and_modify(|slot| slot.begun = true);
                Some(value)
            }
            Piece::Parts(numbers, value) => {
                for number in numbers {
                    self.slots.entry(number).and_modify(|slot| slot.begun = true);
                }
                Some(value)
            }
            Piece::Whole(numbers, value) | Piece::Unchanged(numbers, value) => {
                for number in &numbers {
                    self.slots.remove(number);
                }
                self.done.extend(numbers);
                Some(value)
            }
            Piece::Failed(numbers, error) => {
                numbers.into_iter().for_each(|number| self.fail_in(&leg, number, &error));
                None
            }
        };
        if value.is_some() {
            leg.heard = Some(Instant::now());
        }
        self.advance(leg);
        value
    }

    /// Whether a piece names only partitions that its leg still owes, each once.
    fn is_within(&self, piece: &Piece<T>, leg: u64) -> bool {
        let owed = |number: &u32| self.slots.get(number).is_some_and(|slot| slot.leg == Some(leg));
        match piece {
            Piece::Note(_) => true,
            Piece::Part(number, _) => owed(number),
            Piece::Parts(numbers, _)
            | Piece::Whole(numbers, _)
            | Piece::Unchanged(numbers, _)
            | Piece::Failed(numbers, _) => {
                let mut sorted = numbers.clone();
                sorted.sort_unstable();
                sorted.is_sorted_by(|a, b| a < b) && sorted.iter().all(owed)
            }
        }
    }

    /// Fails whatever a leg that has ended still owes.
    fn end(&mut self, leg: &Leg<T>, error: &Error) -> Option<T> {
        let owed: Vec<u32> =
            self.slots.iter().filter(|(_, slot)| slot.leg == Some(leg.id)).map(|(&at, _)| at).collect();
        owed.into_iter().for_each(|number| self.fail_in(leg, number, error));
        None
    }

    fn fail_in(&mut self, leg: &Leg<T>, number: u32, error: &Error) {
        if let (Some(heard), Some(slot)) = (leg.heard, self.slots.get_mut(&number)) {
            slot.tries.restart(heard);
        }
        self.fail(number, error.clone());
    }

    fn fail(&mut self, number: u32, error: Error) {
        let Some(slot) = self.slots.get_mut(&number) else { return };
        (slot.leg, self.clean) = (None, None);
        let next = match (slot.begun, self.policy.writes) {
            (false, _) => self.router.after_failure(&mut slot.tries, error),
            (true, false) => Err(slot.tries.give_up(error.context(CUT_OFF))),
            (true, true) => {
                Err(Error::new(ErrorKind::Partial, format!("committed, but cut off after some rows: {error}")))
            }
        };
        match next {
            Ok(resume) => self.resume = Some(self.resume.map_or(resume, |other| other.min(resume))),
            Err(error) => {
                self.slots.remove(&number);
                self.failures.push((number, error));
            }
        }
    }

    fn conclude(&mut self) -> Result<()> {
        if let Some(tries) = self.clean.take() {
            self.router.finish(self.policy, &tries);
        }
        let Some((_, first)) = self.failures.first() else { return Ok(()) };
        let map = self.router.map();
        let group = map.groups.get(&self.group).map_or("(dropped)", |group| &group.name);
        if self.policy.writes {
            return Err(write_failure(group, &self.done, self.changed, &self.failures));
        }
        if first.kind() != ErrorKind::Unavailable {
            return Err(first.clone());
        }
        let waiting = self.slots.iter().filter(|(_, slot)| slot.leg.is_none()).map(|(&number, _)| number);
        let missing = partitions(self.failures.iter().map(|(number, _)| *number).chain(waiting));
        Err(first.clone().context(format_args!("no answer for {missing} of `{group}`")))
    }
}

/// The error of a write that failed in some partitions of `group`, and was applied to those that are `done`.
fn write_failure(group: &str, done: &[u32], changed: bool, failures: &[(u32, Error)]) -> Error {
    let (mut unknown, mut incomplete, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    for (number, error) in failures {
        match error.kind() {
            ErrorKind::OutcomeUnknown => unknown.push(*number),
            ErrorKind::Partial => incomplete.push(*number),
            _ => failed.push(*number),
        }
    }
    let causes = list_causes(failures.iter().map(|(_, error)| error));
    let (kind, done) = match failures[0].1.kind() {
        _ if !unknown.is_empty() => (ErrorKind::OutcomeUnknown, done),
        _ if changed || !incomplete.is_empty() => (ErrorKind::Partial, done),
        ErrorKind::Unavailable => (ErrorKind::Unavailable, &[][..]),
        kind => return Error::new(kind, causes),
    };
    let outcomes = [
        ("applied to", done),
        ("incomplete in", &incomplete),
        ("of unknown outcome in", &unknown),
        ("not applied to", &failed),
    ];
    let outcomes = outcomes.iter().filter(|(_, numbers)| !numbers.is_empty());
    let outcomes: Vec<_> = outcomes.map(|(what, at)| format!("{what} {}", partitions(at.iter().copied()))).collect();
    Error::new(kind, format!("the call over `{group}` was {}: {causes}", outcomes.join("; ")))
}

/// The first few different messages, a line each.
pub fn list_causes<'a>(errors: impl Iterator<Item = &'a Error>) -> String {
    let mut seen = BTreeSet::new();
    let mut causes: Vec<&str> = errors.map(Error::message).filter(|cause| seen.insert(*cause)).collect();
    let more = format!("and {} more", causes.len().saturating_sub(CAUSES_SHOWN_MAX));
    if causes.len() > CAUSES_SHOWN_MAX {
        causes.truncate(CAUSES_SHOWN_MAX);
        causes.push(&more);
    }
    causes.join("\n")
}

/// `partition 3`, or `partitions 0-3, 7`.
fn partitions(numbers: impl Iterator<Item = u32>) -> String {
    let numbers: Vec<u32> = numbers.collect();
    format!("partition{} {}", if numbers.len() == 1 { "" } else { "s" }, list_numbers(numbers))
}
