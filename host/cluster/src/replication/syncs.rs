//! Holds back what must wait for the disk: a primary's count of itself, and a backup's acknowledgement.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use wasmgrid_net::Reply;

use super::Replication;
use super::driver::LocalCopy;
use crate::storage::Ticket;

#[derive(Default)]
pub(super) struct Syncs {
    /// In the order of their tickets.
    waiting: Mutex<VecDeque<(Ticket, AfterSync)>>,
    queued: Notify,
}

pub(super) enum AfterSync {
    Stored { copy: Arc<LocalCopy>, epoch: u64, seq: u64 },
    Acknowledge { last: Vec<Option<u64>>, reply: Reply },
}

impl Replication {
    /// Does this once all that was logged so far is durable.
    pub(super) fn after_sync(&self, lane: usize, then: AfterSync) {
        let syncs = &self.0.lanes[lane].syncs;
        let mut waiting = syncs.waiting.lock();
        waiting.push_back((self.0.disk.last_ticket(), then));
        if waiting.len() == 1 {
            syncs.queued.notify_one();
        }
    }

    pub(super) async fn relay_syncs(self, lane: usize) {
        let (syncs, mut progress) = (&self.0.lanes[lane].syncs, self.0.disk.synced());
        loop {
            let Some(first) = syncs.waiting.lock().front().map(|(ticket, _)| *ticket) else {
                syncs.queued.notified().await;
                continue;
            };
            let Ok(synced) = progress.wait_for(|&synced| synced >= first).await.map(|synced| *synced) else { return };
            let next = || syncs.waiting.lock().pop_front_if(|(ticket, _)| *ticket <= synced);
            for (_, then) in std::iter::from_fn(next) {
                match then {
                    AfterSync::Stored { copy, epoch, seq } => {
                        self.drive(&copy, |driven| driven.replica.handle_stored(epoch, seq));
                    }
                    AfterSync::Acknowledge { last, reply } => self.acknowledge(last, reply),
                }
            }
        }
    }
}
