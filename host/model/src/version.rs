//! The versions by which nodes are upgraded one at a time.

use crate::{ClusterMap, Error, Result};

/// The version of this build's messages and files. A release that adds either raises it, and uses what it adds only
/// once [`ClusterMap::version`] has got there.
pub const VERSION: u32 = 2;
/// The first version that a later one can talk to.
const FIRST_ROLLING: u32 = 2;

/// The versions that this build talks to, its own first.
pub fn versions_spoken() -> impl Iterator<Item = u32> {
    (FIRST_ROLLING.max(VERSION - 1)..=VERSION).rev()
}

/// Refuses a node whose build has a lower version than its cluster.
pub fn check_version(build: u32, cluster: u32) -> Result<()> {
    if build >= cluster {
        return Ok(());
    }
    Err(Error::refused(format!(
        "the cluster has been upgraded to version {cluster}, and this node's release has version {build}; \
         start it with the release that the other nodes run"
    )))
}

impl ClusterMap {
    /// Raises the version to the lowest of the nodes'. One that is down or stopping may be about to go back.
    pub fn raise_version(&mut self) {
        let settled = |member: &crate::Member| if member.up && !member.draining { member.version } else { 0 };
        self.version = self.version.max(self.members.values().map(settled).min().unwrap_or(0));
    }
}
