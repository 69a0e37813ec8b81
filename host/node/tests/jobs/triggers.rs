//! Triggers. Their job is mostly `hit`, so `counters` shows how often each key was run for.

use wasmgrid_client::{Role, TriggerStatus};

use super::names::{Counter, bare};
use super::*;

/// `counters`, and `entries` and `balances` beside it.
struct Shop {
    cluster: TestCluster,
    grid: Grid,
    counters: Cache<Counter>,
    entries: Cache<Entry>,
    balances: Cache<Balance>,
}

#[derive(Debug, Record)]
struct Balance {
    #[key]
    #[affinity]
    account: i64,
    #[key]
    side: i64,
    amount: i64,
}

impl Shop {
    async fn open(nodes: usize) -> Self {
        let cluster = TestCluster::start(nodes).await;
        let (grid, beside) = (cluster.grid(), |name| CacheConfig::new(name).colocate_with("counters").allow_orphans());
        let counters = grid.create(CacheConfig::new("counters").partitions(3)).await.unwrap();
        let (entries, balances) =
            (grid.create(beside("entries")).await.unwrap(), grid.create(beside("balances")).await.unwrap());
        grid.deploy("count", &bare(0)).await.unwrap();
        Self { cluster, grid, counters, entries, balances }
    }

    /// A key's count, once the triggers are idle.
    async fn hits(&self, id: i64) -> i64 {
        await_idle(&self.grid).await;
        self.counters.get(id).await.unwrap().map_or(0, |counter| counter.hits)
    }

    async fn open_account(&self, account: i64) {
        self.balances.put_all(&[0, 1].map(|side| Balance { account, side, amount: 0 })).await.unwrap();
    }
}

async fn await_idle(grid: &Grid) {
    eventually(async || grid.triggers().await.unwrap().iter().all(TriggerStatus::is_idle)).await;
}

async fn await_failing(grid: &Grid, keys: u64) -> String {
    let failing =
        async || grid.triggers().await.unwrap().into_iter().find(|it| (it.failing_keys, it.pending_keys) == (keys, 0));
    eventually(async || failing().await.is_some()).await;
    failing().await.unwrap().error.unwrap()
}

#[tokio::test]
async fn a_trigger_runs_for_the_keys_that_exist_and_after_every_kind_of_write() {
    let shop = Shop::open(3).await;
    let Shop { grid, entries, .. } = &shop;
    let load = async |number, accounts: std::ops::Range<i64>| {
        let mut loader = entries.loader();
        for account in accounts {
            loader.put(&Entry { number, account }).await.unwrap();
        }
        loader.finish().await.unwrap();
    };
    load(1, 0..7000).await;
    grid.create_trigger("counting", "entries", "count:hit").await.unwrap();
    assert_eq!((shop.hits(6999).await, shop.counters.len().await.unwrap()), (1, 7000));
    assert_eq!(grid.triggers().await.unwrap()[0].writes, ["counters"]);

    entries.put(&Entry { number: 2, account: 1 }).await.unwrap();
    entries.delete((1, 2)).await.unwrap();
    entries.put_all(&[3, 4, 5, 6, 7].map(|account| Entry { number: 2, account })).await.unwrap();
    shop.open_account(8).await;
    for id in 1..8 {
        eventually(async || shop.hits(id).await == 2).await;
    }
    assert_eq!((shop.hits(0).await, shop.hits(8).await), (1, 1));
    load(1, 7000..11_000).await;
    assert_eq!((shop.hits(10_999).await, shop.counters.len().await.unwrap()), (1, 11_000));
    assert_fails(entries.truncate().await, ErrorKind::Refused, "has a trigger");

    grid.drop_trigger("COUNTING").await.unwrap();
    entries.put(&Entry { number: 3, account: 0 }).await.unwrap();
    entries.truncate().await.unwrap();
    assert_eq!(shop.hits(0).await, 1);
}

#[tokio::test]
async fn a_trigger_sets_off_others_but_not_itself_and_a_circle_is_refused() {
    let shop = Shop::open(1).await;
    let grid = &shop.grid;
    grid.create_trigger("own", "counters", "count:hit").await.unwrap();
    await_idle(grid).await;
    shop.counters.put(&Counter { id: 1, hits: 10 }).await.unwrap();
    assert_eq!(shop.hits(1).await, 11);
    grid.create_trigger("first", "balances", "count:hit").await.unwrap();
    await_idle(grid).await;
    shop.open_account(1).await;
    assert_eq!(shop.hits(1).await, 13);
    assert_fails(grid.create_trigger("twin", "counters", "count:hit").await, ErrorKind::Refused, "`twin`, `own`");
    assert_fails(grid.create_trigger("back", "counters", "count:transfer").await, ErrorKind::Refused, "circle");

    // With no rows to try it on, the circle shows at its first write, which is not made.
    shop.balances.delete_all([(1, 0), (1, 1)]).await.unwrap();
    await_idle(grid).await;
    grid.create_trigger("back", "counters", "count:transfer").await.unwrap();
    shop.open_account(2).await;
    assert!(await_failing(grid, 1).await.contains("`back`, `first` would set each other off"));
    assert_eq!(shop.balances.get((2, 1)).await.unwrap().unwrap().amount, 0);
    grid.drop_trigger("first").await.unwrap();
    eventually(async || shop.balances.get((2, 1)).await.unwrap().unwrap().amount > 0).await;
}

#[tokio::test]
async fn what_a_trigger_needs_is_checked_and_kept() {
    let Shop { cluster, grid, .. } = Shop::open(1).await;
    let writer = cluster.connect(Role::Writer).await;
    grid.create::<Counter>(CacheConfig::new("everywhere").replicated()).await.unwrap();
    assert_fails(writer.create_trigger("a", "entries", "count:hit").await, ErrorKind::Refused, "admin.pem");
    assert_fails(grid.create_trigger("a", "entries", "count:total").await, ErrorKind::Refused, "only reads");
    assert_fails(grid.create_trigger("a", "entries", "cont:hit").await, ErrorKind::NotFound, "`count`");
    assert_fails(grid.create_trigger("a", "everywhere", "count:hit").await, ErrorKind::Refused, "replicated");
    grid.create_trigger("a", "entries", "count:hit").await.unwrap();
    assert_fails(grid.create_trigger("A", "balances", "count:hit").await, ErrorKind::AlreadyExists, "`a`");
    assert_fails(grid.drop_deployment("count").await, ErrorKind::Refused, "trigger `a` runs `count:hit`");
    assert_fails(grid.deploy("count", &built("credit")).await, ErrorKind::Refused, "no job `hit`");
    grid.deploy("count", &bare(1)).await.unwrap();
    grid.drop_cache("entries").await.unwrap();
    assert_fails(grid.drop_trigger("a").await, ErrorKind::NotFound, "no trigger `a`");
    grid.drop_deployment("count").await.unwrap();
}

#[tokio::test]
async fn keys_whose_writes_are_refused_hold_up_no_others_and_are_tried_again() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    let accounts = grid.create::<Account>(CacheConfig::new("accounts").partitions(1)).await.unwrap();
    let counters =
        grid.create::<Counter>(CacheConfig::new("counters").colocate_with("accounts").affinity("id")).await.unwrap();
    let entries =
        grid.create::<Entry>(CacheConfig::new("entries").colocate_with("accounts").allow_orphans()).await.unwrap();
    let open = async |ids: Vec<i64>| {
        accounts
            .put_all(&ids.into_iter().map(|id| Account { id, balance: 0.into() }).collect::<Vec<_>>())
            .await
            .unwrap()
    };
    open((0..40).filter(|id| id % 10 != 3).collect()).await;
    entries.put_all(&(0..40).map(|account| Entry { number: 1, account }).collect::<Vec<_>>()).await.unwrap();
    grid.deploy("count", &bare(0)).await.unwrap();
    grid.create_trigger("counting", "entries", "count:hit").await.unwrap();
    let error = await_failing(&grid, 4).await;
    assert!(error.starts_with("affinity key") && error.contains("`accounts`"), "{error}");
    assert_eq!(counters.len().await.unwrap(), 36);
    open(vec![3, 13, 23, 33]).await;
    await_idle(&grid).await;
    assert_eq!(counters.len().await.unwrap(), 40);
}
