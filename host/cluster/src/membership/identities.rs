//! Identities, which Raft hands out in blocks.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::timeout;
use wasmgrid_model::{CacheDef, CacheId, Error, ErrorKind, Identities, Result};

use super::Membership;
use super::command::Command;
use super::propose::PROPOSE_TIME_MAX;

/// Each attempt that is lost is one that another node has won.
const ATTEMPTS_MAX: usize = 64;
/// How long the loser waits to see the winner's block.
const CATCH_UP_TIME_MAX: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Supply {
    /// Held while this node proposes, since two of its proposals would ask for the same block.
    turn: Mutex<()>,
    /// For the rows that this node completes itself.
    own: Mutex<Identities>,
}

impl Membership {
    /// The first of `count` identities in a row, for rows that this node completes.
    pub async fn identities(&self, cache: &CacheDef, column: u16, count: usize) -> Result<i64> {
        let fetch = |count| self.hand_out(cache.id, column, count);
        self.0.identities.own.lock().await.take(cache, column, count as u64, fetch).await
    }

    /// Takes a block of `count` identities from the cluster, and tells its first.
    pub async fn hand_out(&self, cache: CacheId, column: u16, count: u64) -> Result<i64> {
        let _turn = self.0.identities.turn.lock().await;
        for _ in 0..ATTEMPTS_MAX {
            let map = self.map();
            let (first, _) = map.next_identities(cache, column, count)?;
            match self.propose(Command::TakeIdentities { cache, column, first, count }, PROPOSE_TIME_MAX).await {
                Err(error) if error.kind() == ErrorKind::Conflict => {
                    let _ = timeout(CATCH_UP_TIME_MAX, self.reach(map.index + 1)).await;
                }
                // A block that nobody uses is only a gap.
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                    return Err(Error::transient(error.message()));
                }
                outcome => return outcome.map(|_| first),
            }
        }
        Err(Error::transient("too many writers are asking for identities at once; try again"))
    }
}
