//! Rows that expire, and caches that evict. What takes time to pass is in the simulator's tests.

use std::time::{Duration, SystemTime};

use futures::TryStreamExt;
use wasmgrid_client::{Condition, Timestamp, Verdict};
use wasmgrid_node::testing::TestCluster;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Record)]
struct Login {
    #[key]
    id: i64,
    #[affinity]
    customer_id: i64,
    note: Option<String>,
    ends: Option<Timestamp>,
}

/// Writes just the key.
#[derive(Record)]
struct Heartbeat {
    #[key]
    id: i64,
    #[affinity]
    customer_id: i64,
}

/// Each is later than the last, so that nobody has missed a row of that time yet.
fn past(step: i64) -> Login {
    Login { id: 1, customer_id: 1, note: Some("old".into()), ends: Timestamp::from_micros(step) }
}

#[tokio::test]
async fn an_expired_row_is_gone_for_every_reader_and_writer() {
    let cluster = TestCluster::start(3).await;
    let (grid, customers) = (cluster.grid(), customers(&cluster.grid()).await);
    let config = CacheConfig::new("logins").colocate_with("customers").expire_column("ends").expire_after(HOUR);
    let (logins, beats) =
        (&grid.create::<Login>(config).await.unwrap(), &grid.cache::<Heartbeat>("logins").await.unwrap());
    let (beat, mut step) = (&Heartbeat { id: 1, customer_id: 1 }, 0);
    customers.put(&customer(1)).await.unwrap();
    let mut expire = async || {
        step += 1;
        logins.put(&past(step)).await.unwrap();
    };
    let assert_new = async || {
        let Login { note, ends, .. } = logins.get((1, 1)).await.unwrap().unwrap();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        let left = Duration::from_micros(ends.unwrap().micros() as u64) - now;
        assert!(note.is_none() && left.abs_diff(HOUR) < HOUR / 10, "{note:?} has {left:?}");
    };

    expire().await;
    assert_eq!(logins.get((1, 1)).await, Ok(None));
    expire().await;
    assert_eq!(logins.get_all([(1, 1), (2, 1)]).await, Ok(vec![None, None]));
    expire().await;
    assert_eq!((logins.len().await, logins.scan().try_collect().await), (Ok(0), Ok(Vec::new())));
    expire().await;
    assert_eq!(logins.delete((1, 1)).await, Ok(false));
    expire().await;
    assert_eq!(beats.put_if(beat, &Condition::present()).await.map(|it| it.is_applied()), Ok(false));
    expire().await;
    assert_eq!(grid.transaction(|tx| async move { tx.get(logins, (1, 1)).await }).await, Ok(None));

    expire().await;
    beats.put(beat).await.unwrap();
    assert_new().await;
    expire().await;
    beats.insert(beat).await.unwrap();
    assert_new().await;
    expire().await;
    assert!(matches!(beats.put_if(beat, &Condition::absent()).await, Ok(Verdict::Applied)));
    assert_new().await;
    expire().await;
    grid.transaction(|tx| async move { tx.insert(beats, beat).await }).await.unwrap();
    assert_new().await;

    fails(customers.delete(1).await, ErrorKind::Refused, &["`logins` has rows"]);
    expire().await;
    assert_eq!(customers.delete(1).await, Ok(true));
}

#[tokio::test]
async fn a_cache_that_evicts_takes_any_amount_and_keeps_what_is_read() {
    const MEMORY_BYTES: u64 = 24 << 20;
    const LIMIT_BYTES: u64 = 2 << 20;
    const ROW_BYTES: u64 = 20_000;
    let cluster = TestCluster::start_with(2, |config| config.max_memory = Some(MEMORY_BYTES)).await;
    let grid = cluster.grid().with_timeout(Duration::from_secs(60));
    let page = |id| Customer { id, name: "x".repeat(ROW_BYTES as usize) };
    let count = (3 * MEMORY_BYTES / 2 / ROW_BYTES) as i64;
    // The second has a limit that the nodes have no room for.
    for limit in [LIMIT_BYTES, 1 << 30] {
        let config = CacheConfig::new("pages").partitions(4).memory_only().evict_above(limit);
        let pages = grid.create::<Customer>(config).await.unwrap();
        for id in 0..count {
            pages.put(&page(id)).await.unwrap();
            assert!(limit > LIMIT_BYTES || id % 2 == 1 || pages.get(0).await.unwrap().is_some(), "lost after {id}");
        }
        let mut loader = pages.loader();
        for id in count..2 * count {
            loader.put(&page(id)).await.unwrap();
        }
        loader.finish().await.unwrap();
        let most = limit.min(MEMORY_BYTES) / ROW_BYTES;
        for patience in (0..600).rev() {
            let left = pages.len().await.unwrap();
            if (1..=most).contains(&left) {
                break;
            }
            assert!(patience > 0, "{left} rows are left");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        grid.drop_cache("pages").await.unwrap();
    }
}
