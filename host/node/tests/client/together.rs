//! Writes of one row that arrive together, and so share entries.

use std::collections::BTreeMap;

use futures::future::join_all;
use wasmgrid_node::testing::TestCluster;

use super::*;

#[tokio::test]
async fn each_write_of_a_batch_has_its_own_outcome_and_outlasts_a_restart() {
    let mut cluster = TestCluster::start(3).await;
    let (customers, invoices) = (customers(&cluster.grid()).await, invoices(&cluster.grid()).await);
    let (mut random, mut names) = (seeded(), BTreeMap::new());
    for round in 0..4 {
        // Few keys, so that some come twice in a batch.
        let rows = (0..150).map(|number| Customer { id: random.i64(0..100), name: format!("{round}.{number}") });
        let rows: Vec<_> = rows.collect();
        for (row, outcome) in rows.iter().zip(join_all(rows.iter().map(|row| customers.insert(row))).await) {
            match outcome {
                Ok(()) => assert_eq!(names.insert(row.id, row.name.clone()), None, "{row:?}"),
                Err(error) => assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{error}"),
            }
        }
        assert!(rows.iter().all(|row| names.contains_key(&row.id)));

        let ids: Vec<i64> = (0..60).map(|_| random.i64(0..100)).collect();
        for (id, outcome) in ids.iter().zip(join_all(ids.iter().map(|&id| customers.delete(id))).await) {
            assert!(!outcome.unwrap() || names.remove(id).is_some(), "{id} was deleted twice");
        }
        assert!(ids.iter().all(|id| !names.contains_key(id)));
    }
    let rows: Vec<_> = (0..100).map(|id| invoice(id, id)).collect();
    for (row, outcome) in rows.iter().zip(join_all(rows.iter().map(|row| invoices.put(row))).await) {
        assert_eq!(outcome.is_ok(), names.contains_key(&row.customer_id), "{row:?}: {outcome:?}");
    }

    for node in 0..3 {
        cluster.kill(node).await;
    }
    for node in 0..3 {
        cluster.restart(node).await;
    }
    cluster.settle().await;
    for id in 0..100 {
        assert_eq!(customers.get(id).await.unwrap().map(|row| row.name).as_ref(), names.get(&id));
    }
    assert_eq!(invoices.len().await.unwrap(), names.len() as u64);
}
