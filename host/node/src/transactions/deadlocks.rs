//! Finds the deadlocks that wounding leaves, because an interactive transaction is not wounded for being younger.
//!
//! In any circle of waits, somebody waits for the youngest. The node where that is so looks for the circle, and rolls
//! the youngest back, so each circle costs one transaction.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::{sleep, timeout};
use wasmgrid_model::{PartitionId, TransactionId};
use wasmgrid_net::Target;
use wasmgrid_net::message::{Act, Response, TransactionRequest, TransactionResponse, Wait};
use wasmgrid_routing::Policy;

use crate::Services;

/// Most waits end sooner, and cost no message.
const PAUSE_MIN: Duration = Duration::from_millis(5);
/// The pause grows to this while the same transactions wait.
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// A node that is slower to answer is left out of a round.
const ANSWER_TIME_MAX: Duration = Duration::from_millis(500);

/// Runs as long as the node, and sleeps unless a transaction here waits for a younger one.
pub(crate) async fn break_deadlocks(services: Services) {
    let participant = services.cluster.transactions();
    loop {
        participant.until_one_is_spared().await;
        let (mut pause, mut before) = (PAUSE_MIN, BTreeSet::new());
        loop {
            let mut waits = participant.waits();
            let suspects: BTreeSet<Wait> = waits.iter().copied().filter(Wait::is_for_younger).collect();
            if suspects.is_empty() {
                break;
            }
            if let Some(lasting) = suspects.intersection(&before).next() {
                waits.extend(waits_elsewhere(&services, lasting).await);
            }
            let stops = victims(&suspects, &waits).into_iter().map(|victim| {
                timeout(ANSWER_TIME_MAX, services.grid.router().transact(victim, Policy::READ, |_| Act::Deadlocked))
            });
            join_all(stops).await;
            pause = if suspects.is_subset(&before) { PAUSE_MAX.min(2 * pause) } else { PAUSE_MIN };
            before = suspects;
            sleep(pause).await;
        }
    }
}

async fn waits_elsewhere(services: &Services, cause: &Wait) -> Vec<Wait> {
    let map = services.cluster.map();
    let others = map.members.values().filter(|member| member.up && member.id != services.cluster.id());
    let asked = others.map(|member| {
        let request = TransactionRequest { id: cause.waiter, at: cause.at, act: Act::Waits };
        timeout(ANSWER_TIME_MAX, services.cluster.pool().call(Target::member(member, map.index), request))
    });
    let mut waits = Vec::new();
    for answer in join_all(asked).await {
        if let Ok(Ok(Response::Transaction(answer))) = answer
            && let TransactionResponse::Waits(theirs) = *answer
        {
            waits.extend(theirs);
        }
    }
    waits
}

/// The transactions to roll back, each with the partitions in which it is waited for or waits.
fn victims(suspects: &BTreeSet<Wait>, waits: &[Wait]) -> BTreeSet<(TransactionId, PartitionId)> {
    let (mut awaited, mut victims) = (BTreeMap::<_, Vec<&Wait>>::new(), BTreeSet::new());
    waits.iter().for_each(|wait| awaited.entry(wait.waiter).or_default().push(wait));
    let mut holders: Vec<TransactionId> = suspects.iter().map(|suspect| suspect.holder).collect();
    holders.sort_unstable_by_key(|holder| holder.age());
    holders.dedup();
    for youngest in holders {
        let (mut reached, mut next) = (BTreeSet::from([youngest]), vec![youngest]);
        while let Some(waiter) = next.pop() {
            let holders = awaited.get(&waiter).into_iter().flatten().map(|wait| wait.holder);
            next.extend(holders.filter(|&holder| holder.age() < youngest.age() && reached.insert(holder)));
        }
        if suspects.iter().any(|suspect| suspect.holder == youngest && reached.contains(&suspect.waiter)) {
            // Where it waits too, so that its caller hears at once.
            let own = awaited.remove(&youngest).unwrap_or_default();
            let around = suspects.iter().filter(|suspect| suspect.holder == youngest).chain(own);
            victims.extend(around.map(|wait| (youngest, wait.at)));
        }
    }
    victims
}

#[cfg(test)]
mod tests {
    use wasmgrid_model::GroupId;

    use super::*;

    /// Whether some of the waits would last for ever.
    fn has_circle(mut waits: Vec<Wait>) -> bool {
        for _ in 0..waits.len() {
            let waiters: BTreeSet<_> = waits.iter().map(|wait| wait.waiter).collect();
            waits.retain(|wait| waiters.contains(&wait.holder));
        }
        !waits.is_empty()
    }

    #[test]
    fn there_are_victims_exactly_when_there_is_a_circle_and_none_is_left() {
        let id = |began| TransactionId { began, call: 0, attempt: 0, interactive: true };
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pairs = (0..seed % 12).map(|_| (random.u64(..7), random.u64(..7))).filter(|(one, other)| one != other);
            let at = PartitionId::new(GroupId(1), 0);
            let mut waits: Vec<_> = pairs.map(|(one, other)| Wait { waiter: id(one), holder: id(other), at }).collect();
            let victims = victims(&waits.iter().copied().filter(Wait::is_for_younger).collect(), &waits);
            assert_eq!(!victims.is_empty(), has_circle(waits.clone()), "seed {seed}");
            waits.retain(|wait| !victims.contains(&(wait.holder, at)));
            assert!(!has_circle(waits), "seed {seed}");
        }
    }
}
