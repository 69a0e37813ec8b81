//! Interactive transactions, which wait for each other and give way only in a deadlock.

use std::time::Duration;

use futures::future::join_all;
use wasmgrid_client::{ErrorKind, Grid, Result};
use wasmgrid_model::{PartitionId, TransactionId};
use wasmgrid_net::message::{LockedRead, Step, Ticket};
use wasmgrid_node::testing::TestCluster;
use wasmgrid_record::{Column, Type, ValueRef};
use wasmgrid_routing::Presence;

use crate::customers;

/// An affinity key, and its partition.
type Placed = (i64, PartitionId);

/// A transaction that locks one key in each partition.
struct Locker(Grid, TransactionId, Presence);

impl Locker {
    fn new(grid: &Grid, began: u64) -> Self {
        let id = TransactionId { interactive: true, ..TransactionId::new(began, began) };
        Self(grid.clone(), id, Presence::start(grid.router(), id))
    }

    async fn lock(&self, (key, at): Placed) -> Result<Ticket> {
        let mut keys = Column::new(Type::Int);
        keys.push(ValueRef::Int(key))?;
        self.2.enter(at)?;
        let step = Step { read: Some(LockedRead::Families(keys)), ..Step::default() };
        Ok(self.0.router().step(self.1, at, step).await?.0)
    }
}

/// A key that each of three nodes leads.
async fn keys(grid: &Grid) -> Vec<Placed> {
    customers(grid).await;
    let map = grid.refresh().await.unwrap();
    let group = map.group(map.cache_named("customers").unwrap().group).unwrap();
    let placed = || (0..1000).map(|key| (key, group.locate(ValueRef::Int(key))));
    map.members.keys().map(|&node| placed().find(|(_, at)| map.primary(*at).unwrap().id == node).unwrap()).collect()
}

#[tokio::test]
async fn an_older_transaction_waits_for_a_younger_one() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let key = keys(&grid).await[0];
    let (older, younger) = (Locker::new(&grid, 1), Locker::new(&grid, 2));
    let ticket = younger.lock(key).await.unwrap();
    let mut wait = Box::pin(older.lock(key));
    assert!(tokio::time::timeout(Duration::from_millis(300), &mut wait).await.is_err());
    grid.router().release(younger.1, key.1, ticket).await.expect("it has kept its lock");
    wait.await.unwrap();
}

#[tokio::test]
async fn a_circle_over_three_nodes_costs_only_its_youngest() {
    let cluster = TestCluster::start(3).await;
    let grid = cluster.grid();
    let keys = keys(&grid).await;
    for ages in [[1, 2, 3], [6, 5, 4], [8, 9, 7]] {
        let lockers = ages.map(|began| Locker::new(&grid, began));
        for (locker, &key) in lockers.iter().zip(&keys) {
            locker.lock(key).await.unwrap();
        }
        let next_keys = keys.iter().cycle().skip(1);
        let ends = lockers.into_iter().zip(next_keys).map(async |(locker, &key)| locker.lock(key).await);
        let failures: Vec<_> =
            join_all(ends).await.into_iter().map(|end| end.err().map(|error| error.kind())).collect();
        let youngest = ages.into_iter().max().unwrap();
        assert_eq!(failures, ages.map(|began| (began == youngest).then_some(ErrorKind::Conflict)));
    }
}
