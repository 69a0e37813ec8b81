//! Where the other nodes listen, also before the map says so.
//!
//! A node's new address enters the map through Raft, which needs a majority that can reach each other. So when most
//! nodes have moved, they must first find each other without it: a node with no lease tells its `--join` nodes and some
//! members all the addresses that it knows, and learns theirs. Of two addresses for a node, that of its later start wins.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;
use wasmgrid_model::{ClusterMap, Member, NodeId, Result};
use wasmgrid_net::Target;
use wasmgrid_net::message::{Location, PeerRequest, PeerResponse};

use super::Membership;
use crate::peer::ask;

const EXCHANGE_INTERVAL: Duration = Duration::from_millis(500);
const EXCHANGE_TIME_MAX: Duration = Duration::from_secs(2);
/// How many addresses are tried in one round.
const ASKED_MAX: usize = 5;

/// The newest address of each node, from the map or by word of mouth. Clones share them.
#[derive(Clone)]
pub(super) struct Addresses {
    maps: watch::Receiver<Arc<ClusterMap>>,
    heard: Arc<Mutex<BTreeMap<NodeId, Location>>>,
}

impl Addresses {
    pub fn new(me: &Member, maps: watch::Receiver<Arc<ClusterMap>>) -> Self {
        Self { maps, heard: Arc::new(Mutex::new([(me.id, Location::of(me))].into())) }
    }

    pub fn of(&self, node: NodeId) -> Option<Location> {
        let mapped = self.maps.borrow().members.get(&node).map(Location::of);
        let heard = self.heard.lock().get(&node).cloned();
        heard.into_iter().chain(mapped).max_by_key(|location| location.incarnation)
    }

    fn all(&self) -> Vec<Location> {
        let map = self.maps.borrow().clone();
        self.learn(map.members.values().map(Location::of));
        let mut heard = self.heard.lock();
        heard.retain(|node, _| !map.removed.contains(node));
        heard.values().cloned().collect()
    }

    fn learn(&self, locations: impl IntoIterator<Item = Location>) {
        let mut heard = self.heard.lock();
        for location in locations {
            if heard.get(&location.node).is_none_or(|old| old.incarnation < location.incarnation) {
                heard.insert(location.node, location);
            }
        }
    }
}

impl Membership {
    pub(super) async fn exchange_addresses(self) {
        let cluster = *self.0.bound.wait().await;
        loop {
            if !self.is_leased() {
                // Each by itself, since many of the addresses may be dead.
                for address in self.some_others() {
                    self.0.env.vital.spawn("exchanging addresses", self.clone().exchange_with(cluster, address));
                }
            }
            sleep(EXCHANGE_INTERVAL).await;
        }
    }

    /// A few addresses, by lot, of the `--join` nodes and the other members.
    pub(super) fn some_others(&self) -> Vec<String> {
        let known = self.0.addresses.all().into_iter().map(|location| location.address);
        let mut addresses: Vec<String> = self.0.seeds.iter().cloned().chain(known).collect();
        addresses.retain(|address| *address != self.0.me.address);
        addresses.sort();
        addresses.dedup();
        fastrand::shuffle(&mut addresses);
        addresses.truncate(ASKED_MAX);
        addresses
    }

    pub(super) fn serve_addresses(&self, cluster: u64, theirs: Vec<Location>) -> Result<Vec<Location>> {
        self.check_cluster(cluster)?;
        self.0.addresses.learn(theirs);
        Ok(self.0.addresses.all())
    }

    async fn exchange_with(self, cluster: u64, address: String) {
        let request = PeerRequest::Addresses { cluster, known: self.0.addresses.all() };
        let answer = ask(&self.0.control_pool, Target::seed(&address), request, EXCHANGE_TIME_MAX).await;
        if let Ok(Some(PeerResponse::Addresses(theirs))) = answer {
            self.0.addresses.learn(theirs);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(id: u64, incarnation: u64) -> Member {
        Member { id: NodeId(id), incarnation, address: format!("start-{incarnation}:1"), ..Member::default() }
    }

    #[test]
    fn the_address_of_the_latest_start_wins_wherever_it_came_from() {
        let maps = watch::Sender::<Arc<ClusterMap>>::default();
        let map_has =
            |member: Member| maps.send_modify(|map| drop(Arc::make_mut(map).members.insert(member.id, member)));
        let addresses = Addresses::new(&member(1, 1), maps.subscribe());
        let address = || addresses.of(NodeId(2)).map(|location| location.address);
        assert_eq!(address(), None);
        map_has(member(2, 5));
        addresses.learn([Location::of(&member(2, 4))]);
        assert_eq!(address().unwrap(), "start-5:1");
        addresses.learn([7, 6].map(|start| Location::of(&member(2, start))));
        assert_eq!((address().unwrap(), addresses.all().len()), ("start-7:1".into(), 2));
        map_has(member(2, 8));
        assert_eq!(address().unwrap(), "start-8:1");
    }
}
