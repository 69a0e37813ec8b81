//! The jobs and queries that a node is working on, as `ps` and `cancel` see them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{Error, Result};
use wasmgrid_net::message::{CallId, CallInfo, CallKind};

/// The jobs and queries that one node runs or queues at once.
const CALLS_MAX: usize = 4096;
/// How much of a call's description is kept.
const WHAT_BYTES_MAX: usize = 200;

/// A node's running calls. Clones share the list.
#[derive(Clone, Default)]
pub(crate) struct Calls(Arc<Mutex<Table>>);

#[derive(Default)]
struct Table {
    /// A node can have several pieces of one call, so each also gets a number.
    entries: BTreeMap<(CallId, u64), Entry>,
    registered: u64,
}

struct Entry {
    kind: CallKind,
    what: String,
    started: Instant,
    stop: CancellationToken,
}

/// A call's place in the list. Dropping it leaves the list and cancels the token.
pub(crate) struct Registered {
    calls: Calls,
    key: (CallId, u64),
    stop: CancellationToken,
}

impl Calls {
    /// Lists a call, unless the node has too many. Every node that works on one call lists it under the same id.
    pub fn register(&self, id: CallId, kind: CallKind, what: &str) -> Result<Registered> {
        let stop = CancellationToken::new();
        let what = what[..what.floor_char_boundary(WHAT_BYTES_MAX)].to_owned();
        let entry = Entry { kind, what, started: Instant::now(), stop: stop.clone() };
        let mut table = self.0.lock();
        if table.entries.len() >= CALLS_MAX {
            return Err(Error::unavailable(format!(
                "the node already has its limit of {CALLS_MAX} calls running or queued; send fewer at once"
            )));
        }
        table.registered += 1;
        let key = (id, table.registered);
        table.entries.insert(key, entry);
        Ok(Registered { calls: self.clone(), key, stop })
    }

    /// The calls, each once.
    pub fn list(&self) -> Vec<CallInfo> {
        let describe = |(&(id, _), entry): (&(CallId, u64), &Entry)| CallInfo {
            id,
            kind: entry.kind,
            what: entry.what.clone(),
            elapsed_micros: entry.started.elapsed().as_micros() as u64,
            waits_for: Vec::new(),
        };
        let mut calls: Vec<CallInfo> = self.0.lock().entries.iter().map(describe).collect();
        calls.dedup_by_key(|call| call.id);
        calls
    }

    /// Stops a call, and says whether it was running.
    pub fn cancel(&self, id: CallId) -> bool {
        let table = self.0.lock();
        table.entries.range((id, 0)..=(id, u64::MAX)).map(|(_, entry)| entry.stop.cancel()).count() > 0
    }
}

impl Registered {
    /// Cancelled by `cancel`, and when the call leaves the list.
    pub fn token(&self) -> &CancellationToken {
        &self.stop
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.stop.cancel();
        self.calls.0.lock().entries.remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pieces_of_a_call_are_listed_once_and_cancelled_together() {
        let calls = Calls::default();
        let pieces = [1, 1, 2].map(|id| calls.register(CallId(id), CallKind::Job, "top").unwrap());
        assert_eq!(calls.list().len(), 2);
        assert!(calls.cancel(CallId(1)));
        assert_eq!(pieces.each_ref().map(|piece| piece.token().is_cancelled()), [true, true, false]);
        drop(pieces);
        assert!(!calls.cancel(CallId(1)));
    }

    #[test]
    fn a_call_past_the_limit_is_refused_until_one_ends() {
        let calls = Calls::default();
        let register = || calls.register(CallId::random(), CallKind::Query, "select 1");
        let mut running: Vec<_> = (0..CALLS_MAX).map(|_| register().unwrap()).collect();
        assert!(register().is_err());
        running.pop();
        assert!(register().is_ok());
    }
}
