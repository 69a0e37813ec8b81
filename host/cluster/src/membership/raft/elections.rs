//! Slows elections down to the pace of the disks.
//!
//! An election waits for two syncs in a row: the candidate's of its vote, then the voters'. Where those take longer
//! than Raft's timers, each election would be overtaken by the next, for ever. So a node that was slow to store a vote
//! does not stand until that election has had time to end.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::Raft;

/// Raft's own timers allow for votes that are stored within this time.
const QUICK_TIME_MAX: Duration = Duration::from_millis(100);

/// `voting` says whether a vote is being stored.
pub(super) async fn pace(raft: Raft, mut voting: watch::Receiver<bool>) {
    while becomes(&mut voting, true).await {
        let started = Instant::now();
        if timeout(QUICK_TIME_MAX, becomes(&mut voting, false)).await.is_err() {
            raft.runtime_config().elect(false);
            becomes(&mut voting, false).await;
            // By lot, as with Raft's timers, so that two nodes seldom stand together.
            let pause = started.elapsed().mul_f64(2.0 + fastrand::f64());
            if timeout(pause, becomes(&mut voting, true)).await.is_ok() {
                continue;
            }
        }
        raft.runtime_config().elect(true);
    }
}

/// False once Raft has stopped.
async fn becomes(voting: &mut watch::Receiver<bool>, wanted: bool) -> bool {
    voting.wait_for(|&now| now == wanted).await.is_ok()
}
