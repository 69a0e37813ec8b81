//! Ticks the primaries, and proposes the changes of owners that they ask for.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::Replication;
use crate::membership::{Command, PROPOSE_TIME_MAX};

const TICK_INTERVAL: Duration = Duration::from_millis(50);
/// While a primary that has stopped serving waits for its last writes.
const RESIGN_INTERVAL: Duration = Duration::from_millis(1);

impl Replication {
    /// All that is asked for in one round goes in one command.
    pub(super) async fn steer_primaries(self) {
        let mut proposal: Option<JoinHandle<()>> = None;
        loop {
            let (now, map) = (self.clock().now(), self.map());
            let may_propose = proposal.as_ref().is_none_or(JoinHandle::is_finished);
            let (mut changes, mut resigning) = (Vec::new(), false);
            for copy in self.copies_where(|copy| copy.restless.load(Relaxed)) {
                self.drive(&copy, |driven| driven.replica.tick(now));
                if may_propose {
                    let replica = &mut copy.driven.lock().replica;
                    let change = replica.steer(now, &map);
                    // Steering by a map older than the replica's may have missed something.
                    let current = map.assignment(copy.at).is_ok_and(|owners| owners.epoch == replica.owners().epoch);
                    copy.restless.store(change.is_some() || !current || !replica.is_at_rest(), Relaxed);
                    resigning |= change.is_none() && replica.is_resigning();
                    changes.extend(change);
                }
            }
            if !changes.is_empty() {
                let replication = self.clone();
                proposal = Some(tokio::spawn(async move {
                    if replication.0.membership.propose(Command::SetOwners(changes), PROPOSE_TIME_MAX).await.is_ok() {
                        replication.0.copies.stirred.notify_one();
                    }
                }));
            }
            let _ = timeout(if resigning { RESIGN_INTERVAL } else { TICK_INTERVAL }, self.0.copies.stirred.notified())
                .await;
        }
    }
}
