//! The change feed and the near cache, under one fault at a time.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{sleep, timeout};
use wasmgrid_client::{Alteration, Cache, Effect, Event, Position};
use wasmgrid_model::{CacheSpec, ChangeKind, ColumnDef, Error, ErrorKind, Result};

use crate::network::links_between;
use crate::process::Outcome;
use crate::sim::{CLIENTS, Sim};
use crate::tables::{Table, spec};
use crate::watchers::Number;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

struct Watching {
    sim: Sim,
    table: Table,
    cache: Cache<Number>,
}

impl Watching {
    fn new(nodes: u8, spec: CacheSpec) -> Self {
        let mut sim = Sim::new(1, nodes);
        let table = sim.create(CacheSpec { keep_changes: spec.keep_changes.or(Some(10 * MINUTE)), ..spec });
        let cache = sim.run(|grid| async move { grid.cache("numbers").await }).unwrap();
        Self { sim, table, cache }
    }

    fn put(&mut self, ids: std::ops::Range<i64>) {
        ids.for_each(|id| assert_eq!(self.sim.put(&self.table, id, id), Ok(1)));
    }

    fn position(&mut self) -> Position {
        let watch = self.cache.watch();
        match self.sim.run(|_| async move { watch.start().await?.try_next().await }) {
            Ok(Some(Event::Position(position))) => position,
            _ => panic!("a feed starts with a position"),
        }
    }

    /// The ids that a second's watching gives, sorted.
    fn after(&mut self, position: &Position) -> Result<Vec<i64>> {
        let watch = self.cache.watch().from(position.clone());
        self.sim.run(|_| async move {
            let events: Vec<_> = watch.until(sleep(SECOND)).start().await?.try_collect().await?;
            let id = |event: &Event<Number>| if let Event::Change(_, row) = event { Some(row.id) } else { None };
            let mut ids: Vec<i64> = events.iter().filter_map(id).collect();
            ids.sort_unstable();
            Ok(ids)
        })
    }

    /// A watcher that waits for a first change, or its error.
    fn next_change(&mut self) -> Outcome<Result<i64>> {
        let watch = self.cache.watch();
        let mut events = self.sim.run(|_| watch.start()).unwrap();
        let first = self.sim.spawn(CLIENTS[0], |_| async move {
            loop {
                if let Event::Change(_, row) = events.next().await.unwrap()? {
                    return Ok(row.id);
                }
            }
        });
        self.sim.pass(SECOND);
        first
    }

    fn keep(&mut self, time: Option<Duration>) {
        self.sim
            .run(|grid| async move { grid.alter_cache("numbers", Alteration::SetKeepChanges(time)).await })
            .unwrap();
    }
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.message().contains(words), "{error}");
}

#[test]
fn kept_changes_survive_a_power_cut_everywhere_and_move_with_their_partitions() {
    let mut it = Watching::new(3, CacheSpec { backups: Some(1), ..spec("numbers") });
    it.put(0..10);
    let position = it.position();
    // Enough for checkpoints, and then some that are only in the log.
    it.put(10..120);
    it.sim.pass(SECOND);
    assert!(it.sim.disk(1).files().keys().any(|name| name.starts_with("checkpoint")));
    it.put(120..123);
    (1..=3).for_each(|node| it.sim.crash(node));
    (1..=3).for_each(|node| it.sim.start(node));
    it.sim.settle();
    assert_eq!(it.after(&position), Ok((10..123).collect()));

    for old in 1..=2 {
        it.sim.add_node();
        it.sim.settle();
        let left = it.sim.dismiss(old);
        it.sim.wait(left);
        it.sim.kill(old);
    }
    it.sim.settle();
    assert_eq!(it.after(&position), Ok((10..123).collect()));
}

#[test]
fn initial_rows_join_the_feed_exactly_beside_transactions() {
    const KEYS: i64 = 6;
    let Watching { mut sim, table, cache } = Watching::new(3, spec("numbers"));
    let write = move |value: i64| {
        let table = table.clone();
        async move { table.write(ChangeKind::Put, &Vec::from_iter((0..KEYS).map(|id| [id, value]))).await.unwrap() }
    };
    sim.run(|_| write(0));
    drop(sim.spawn(CLIENTS[0], |_| stream::iter(1..).then(write).count()));
    // They start at every step of a commit.
    let mut watchers = Vec::new();
    for _ in 0..40 {
        let watch = cache.watch().initial();
        watchers.push(sim.spawn(CLIENTS[0], |_| async move {
            watch.until(sleep(SECOND / 2)).start().await?.try_collect::<Vec<_>>().await
        }));
        sim.pass(Duration::from_millis(5));
    }
    for watcher in watchers {
        let events = sim.wait(watcher).unwrap();
        let rows =
            || events.iter().filter_map(|event| if let Event::Change(_, row) = event { Some(row) } else { None });
        let first = rows().next().unwrap().value;
        for id in 0..KEYS {
            let values: Vec<i64> = rows().filter(|row| row.id == id).map(|row| row.value).collect();
            assert!(
                values.len() > 1 && values.iter().copied().eq(first..first + values.len() as i64),
                "{values:?} from {first}"
            );
        }
    }
}

#[test]
fn an_idle_watcher_soon_hears_that_its_node_has_died() {
    for partitions in [1, 3] {
        let mut it = Watching::new(3, CacheSpec { partitions: Some(partitions), ..spec("numbers") });
        let (primary, first) = (it.sim.owners(&it.table, 7)[0], it.next_change());
        it.sim.crash(primary);
        // From the other client, so that nothing but the watcher itself asks for a new map.
        let put = it.sim.spawn(CLIENTS[1], |grid| async move {
            grid.cache("numbers").await?.put(&Number { id: 7, value: 7 }).await
        });
        it.sim.wait(put).unwrap();
        let written = it.sim.now;
        assert_eq!(it.sim.wait(first), Ok(7));
        assert!(it.sim.now - written < 2 * SECOND, "it took {:?}", it.sim.now - written);
    }
}

#[test]
fn a_position_is_kept_for_its_time_and_is_then_an_error() {
    let mut it = Watching::new(1, CacheSpec { keep_changes: Some(4 * SECOND), ..spec("numbers") });
    let before = it.position();
    it.put(0..3);
    let after = it.position();
    it.sim.pass(2 * SECOND);
    assert_eq!(it.after(&before), Ok(vec![0, 1, 2]));
    it.sim.pass(2 * SECOND);
    assert_says(it.after(&before), "no longer kept");
    // Nothing has been dropped that came after this one.
    it.put(3..4);
    assert_eq!(it.after(&after), Ok(vec![3]));
}

#[test]
fn a_break_in_keeping_ends_the_feed() {
    let mut it = Watching::new(1, spec("numbers"));
    let position = it.position();
    it.keep(Some(MINUTE));
    assert_eq!(it.after(&position), Ok(Vec::new()));
    let first = it.next_change();
    it.keep(None);
    assert_says(it.sim.wait(first), "wasmgrid cache alter numbers --keep-changes");
    it.keep(Some(MINUTE));
    assert_says(it.after(&position), "has ended");
}

#[test]
fn a_loss_and_its_recovery_end_the_feed() {
    let mut it = Watching::new(3, CacheSpec { memory_only: true, backups: Some(0), ..spec("numbers") });
    let (position, first) = (it.position(), it.next_change());
    it.sim.kill(1);
    it.sim.start(1);
    assert_says(it.sim.wait(first), "lost every copy");
    it.sim.run(|grid| async move { grid.recover_cache("numbers").await }).unwrap();
    assert_says(it.after(&position), "has ended");
    let position = it.position();
    it.put(0..9);
    assert_eq!(it.after(&position), Ok((0..9).collect()));
}

#[test]
fn a_row_that_expires_leaves_a_near_cache_on_time_and_the_feed_says_so_once() {
    let columns = ColumnDef::parse_list("id int, value int, ends timestamp").unwrap();
    let (expire_column, expire_after) = (Some("ends".into()), Some(6 * SECOND));
    let Watching { mut sim, cache, .. } =
        Watching::new(3, CacheSpec { columns, expire_column, expire_after, ..spec("numbers") });
    let (watch, near, writer) = (cache.watch(), cache.near(MINUTE), cache.clone());
    let (events, near) = sim
        .run(|_| async move {
            let events = watch.until(sleep(MINUTE / 2)).start().await?;
            writer.put(&Number { id: 1, value: 5 }).await?;
            Ok::<_, Error>((events, near.open().await?))
        })
        .unwrap();
    let seen = |sim: &mut Sim| {
        let near = near.clone();
        sim.run(|_| async move { (near.get(1).unwrap().is_some(), near.len().unwrap()) })
    };
    sim.pass(2 * SECOND);
    assert_eq!(seen(&mut sim), (true, 1));
    // So that no change can tell it.
    let links = sim.isolate(&CLIENTS[..1]);
    sim.pass(5 * SECOND);
    assert_eq!(seen(&mut sim), (false, 0));
    sim.network.mend(&links);
    let changes = sim.run(|_| async move {
        cache.put(&Number { id: 1, value: 6 }).await?;
        let change = |event| async move {
            Ok(if let Event::Change(effect, Number { value, .. }) = event { Some((effect, value)) } else { None })
        };
        events.try_filter_map(change).try_collect::<Vec<_>>().await
    });
    assert_eq!(changes, Ok(vec![(Effect::Put, 5), (Effect::Expire, 5), (Effect::Put, 6), (Effect::Expire, 6)]));
}

#[test]
fn a_near_cache_that_hears_only_a_deposed_primary_fails() {
    let mut it = Watching::new(3, CacheSpec { partitions: Some(1), ..spec("numbers") });
    it.put(1..2);
    let (primary, near) = (it.sim.owners(&it.table, 1)[0], it.cache.near(SECOND));
    let near = it.sim.run(|_| near.open()).unwrap();
    let get = |sim: &mut Sim| {
        let near = near.clone();
        sim.run(|_| async move { near.get(1).map(|row| row.unwrap().value) })
    };
    it.sim.pass(3 * SECOND);
    assert_eq!(get(&mut it.sim), Ok(1));

    let side = [primary, CLIENTS[0]];
    let links = links_between(&side, &it.sim.others(&side));
    it.sim.network.cut(&links);
    let put = it
        .sim
        .spawn(CLIENTS[1], |grid| async move { grid.cache("numbers").await?.put(&Number { id: 1, value: 2 }).await });
    it.sim.wait(put).unwrap();
    it.sim.pass(SECOND);
    assert_eq!(get(&mut it.sim).unwrap_err().kind(), ErrorKind::Unavailable);

    // For longer than its feed waits.
    it.sim.pass(15 * SECOND);
    it.sim.network.mend(&links);
    let copy = near.clone();
    let mended = async move { while copy.sync().await.is_err() {} };
    it.sim.run(|_| async move { timeout(MINUTE, mended).await }).unwrap();
    assert_eq!(get(&mut it.sim), Ok(2));
}
