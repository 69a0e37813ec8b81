//! The change feed and the near cache.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tokio::time::timeout;
use wasmgrid_client::{Alteration, CacheSpec, ColumnDef, Effect, Event, Position, Role, Type, UntypedEvent, Value};
use wasmgrid_node::testing::TestCluster;

use crate::*;

const KEEP: Duration = Duration::from_secs(600);
const PATIENCE: Duration = Duration::from_secs(60);
/// Each of the model's two partitions gets enough of a load to be sent it sealed.
const KEYS: i64 = 2600;

#[derive(Clone, Debug, PartialEq, Record)]
struct Item {
    #[key]
    id: i64,
    count: Option<i64>,
    note: Option<String>,
}

/// Writes only part of an [`Item`].
#[derive(Record)]
struct Count {
    #[key]
    id: i64,
    count: Option<i64>,
}

type Events = BoxStream<'static, Result<Event<Item>>>;
type Changes = Vec<(Effect, Item)>;

/// A cache, and the changes that each write should make.
struct Model {
    grid: Grid,
    items: Cache<Item>,
    rows: BTreeMap<i64, Item>,
    /// Each row before and after.
    steps: Vec<(Option<Item>, Option<Item>)>,
    random: fastrand::Rng,
}

fn item(id: i64, count: i64) -> Item {
    Item { id, count: Some(count), note: Some(format!("note {id} {count}")) }
}

async fn items(grid: &Grid) -> Cache<Item> {
    grid.get_or_create(CacheConfig::new("items").partitions(2).memory_only().keep_changes(KEEP)).await.unwrap()
}

async fn next<T>(events: &mut BoxStream<'static, Result<T>>) -> Result<T> {
    timeout(PATIENCE, events.next()).await.unwrap().unwrap()
}

/// At least so many changes, by key and then in their order, with the position after them.
async fn take(events: &mut Events, count: usize) -> (Changes, Position) {
    let mut changes = Changes::new();
    for _ in 0..count + 100_000 {
        match next(events).await.unwrap() {
            Event::Change(effect, row) => changes.push((effect, row)),
            Event::Position(position) if changes.len() >= count => {
                changes.sort_by_key(|(_, row)| row.id);
                return (changes, position);
            }
            Event::Position(_) => {}
        }
    }
    panic!("only {} of {count} changes came", changes.len());
}

/// The error that a feed ends in.
async fn end<T>(events: BoxStream<'static, Result<T>>) -> Result<()> {
    timeout(PATIENCE, events.try_for_each(|_| async { Ok(()) })).await.unwrap()
}

impl Model {
    fn set(&mut self, id: i64, new: Option<Item>) {
        let old = match &new {
            Some(row) => self.rows.insert(id, row.clone()),
            None => self.rows.remove(&id),
        };
        self.steps.push((old, new));
    }

    fn any_items(&mut self, count: usize, keys: i64) -> Vec<Item> {
        (0..count).map(|_| item(self.random.i64(0..keys), self.random.i64(0..100))).collect()
    }

    /// Only the last of a key's rows in one commit is ever seen.
    fn set_all(&mut self, rows: Vec<Item>) {
        let last = BTreeMap::from_iter(rows.into_iter().map(|row| (row.id, row)));
        last.into_iter().for_each(|(id, row)| self.set(id, Some(row)));
    }

    async fn write(&mut self) {
        let rows = self.any_items(6, 12);
        let (items, Item { id, count, .. }) = (self.items.clone(), rows[0].clone());
        match self.random.u8(..6) {
            0 => items.put(&rows[0]).await.map(|()| self.set(id, Some(rows[0].clone()))).unwrap(),
            1 => items.delete(id).await.map(|_| self.set(id, None)).unwrap(),
            2 => items.put_all(&rows).await.map(|()| self.set_all(rows)).unwrap(),
            3 => {
                self.grid.cache("items").await.unwrap().put(&Count { id, count }).await.unwrap();
                self.set(id, Some(Item { id, count, note: self.rows.get(&id).and_then(|old| old.note.clone()) }));
            }
            kind => {
                let (items, rows) = (&items, &rows);
                let outcome = self.grid.transaction(|tx| async move {
                    for row in rows {
                        tx.put(items, row).await?;
                    }
                    tx.delete(items, id).await?;
                    if kind == 4 { Ok(()) } else { Err(Error::refused("rolled back")) }
                });
                if outcome.await.is_ok() {
                    self.set_all(rows.iter().filter(|row| row.id != id).cloned().collect());
                    self.set(id, None);
                }
            }
        }
    }

    async fn load(&mut self) {
        let (mut loader, rows) =
            (self.items.loader(), Vec::from_iter((0..KEYS).map(|id| item(id, self.random.i64(0..100)))));
        for row in &rows {
            loader.put(row).await.unwrap();
        }
        loader.finish().await.unwrap();
        self.set_all(rows);
    }

    /// What a watcher of the rows that `pass` sees of the steps from this one on.
    fn changes(&self, from: usize, pass: fn(&Item) -> bool) -> Changes {
        let seen = self.steps[from..].iter().filter_map(|(old, new)| {
            let put = new.clone().filter(pass).map(|row| (Effect::Put, row));
            put.or(old.clone().filter(pass).map(|row| (Effect::Delete, row)))
        });
        let mut changes: Changes = seen.collect();
        changes.sort_by_key(|(_, row)| row.id);
        changes
    }
}

#[tokio::test]
async fn every_kind_of_write_is_seen_once_and_whole() {
    let cluster = TestCluster::start(2).await;
    let (grid, random) = (cluster.grid(), seeded());
    let mut model = Model { items: items(&grid).await, grid, rows: BTreeMap::new(), steps: Vec::new(), random };
    let items = cluster.connect(Role::Reader).await.cache::<Item>("items").await.unwrap();
    type Passes = fn(&Item) -> bool;
    let filters: [(_, Passes); 2] = [(None, |_| true), (Some("count < 50"), |row| row.count < Some(50))];
    for (filter, pass) in filters.into_iter().filter(|(filter, _)| filter.is_none() || cfg!(feature = "sql")) {
        let watch = || filter.into_iter().fold(items.watch().frequent_positions(), |watch, text| watch.filter(text));
        let (mut events, first) = (watch().initial().start().await.unwrap(), model.steps.len());
        let (initial, start) = take(&mut events, 0).await;
        assert!(
            initial.into_iter().eq(model.rows.values().filter(|row| pass(row)).map(|row| (Effect::Put, row.clone())))
        );
        for _ in 0..2 {
            let from = model.steps.len();
            model.load().await;
            for _ in 0..25 {
                model.write().await;
            }
            let expected = model.changes(from, pass);
            assert!(take(&mut events, expected.len()).await.0 == expected, "with {filter:?}");
        }
        let (mut again, expected) = (watch().from(start).start().await.unwrap(), model.changes(first, pass));
        assert!(take(&mut again, expected.len()).await.0 == expected, "again with {filter:?}");
    }
}

#[tokio::test]
async fn a_feed_follows_the_columns_and_ends_with_its_cause() {
    let cluster = TestCluster::start(1).await;
    let (grid, items) = (cluster.grid(), items(&cluster.grid()).await);
    fails(
        customers(&grid).await.watch().start().await.map(drop),
        ErrorKind::Refused,
        &["cache alter customers --keep-changes"],
    );
    let (typed, mut whole) = (items.watch().start().await.unwrap(), items.untyped().watch().start().await.unwrap());
    let (_, position) = take(&mut items.watch().start().await.unwrap(), 0).await;

    items.put(&item(1, 5)).await.unwrap();
    let renamed = Alteration::RenameColumn { from: "count".into(), to: "amount".into() };
    for change in
        [Alteration::DropColumn("note".into()), Alteration::AddColumn(ColumnDef::new("id2", Type::Uuid)), renamed]
    {
        grid.alter_cache("items", change).await.unwrap();
    }
    let changed = loop {
        if let UntypedEvent::Changes(changed) = next(&mut whole).await.unwrap() {
            break changed;
        }
    };
    let names: Vec<_> = changed.columns.iter().map(|&at| changed.cache.schema.column(at).name.as_str()).collect();
    assert_eq!(
        (names, changed.rows.row(0)),
        (vec!["id", "amount", "id2"], vec![Value::Int(1), Value::Int(5), Value::Null])
    );
    fails(end(typed).await, ErrorKind::NotFound, &["`note` was dropped"]);

    grid.drop_cache("items").await.unwrap();
    fails(end(whole).await, ErrorKind::NotFound, &["dropped"]);
    let again = self::items(&grid).await;
    fails(again.watch().from(position).start().await.map(drop), ErrorKind::Refused, &["dropped or restored"]);
    if cfg!(feature = "sql") {
        for (filter, words) in [
            ("cuont > 1", "count"),
            ("random() < 0.5", "chance"),
            ("now() > '2020-01-01'", "time"),
            ("statement_timestamp() > '2020-01-01'", "time"),
            ("id in (select id from items)", "subquery"),
            ("true limit 1", "clause"),
        ] {
            let error = again.watch().filter(filter).start().await.map(drop).unwrap_err();
            assert!(error.message().contains(words), "{filter}: {error}");
        }
        let failing = again.watch().filter(format!("1 / count > 0{}", " or false".repeat(40))).start().await.unwrap();
        again.put(&item(1, 0)).await.unwrap();
        fails(end(failing).await, ErrorKind::JobFailed, &["filter", "zero"]);
    }
}

#[tokio::test]
async fn rows_with_a_hidden_key_come_with_it() {
    let cluster = TestCluster::start(1).await;
    let columns = ColumnDef::parse_list("line text").unwrap();
    let spec =
        CacheSpec { name: "lines".into(), columns, hidden_key: true, keep_changes: Some(KEEP), ..CacheSpec::default() };
    let lines = cluster.grid().create_untyped(&spec).await.unwrap();
    let mut events = lines.watch().start().await.unwrap();
    let mut rows = lines.schema().batch(&[0, 1]).unwrap();
    let row = [Value::Text("one".into()), Value::Int(7)];
    rows.columns.iter_mut().zip(&row).for_each(|(column, value)| column.push(value.as_ref()).unwrap());
    lines.write(wasmgrid_client::ChangeKind::Put, &[0, 1], rows).await.unwrap();
    loop {
        if let UntypedEvent::Changes(changed) = next(&mut events).await.unwrap() {
            break assert_eq!(changed.rows.row(0), row);
        }
    }
}

#[tokio::test]
async fn stalled_watchers_hold_up_no_writer_and_a_busy_cache_drops_only_its_own_changes() {
    let cluster = TestCluster::start_with(1, |config| config.max_memory = Some(32 << 20)).await;
    let (grid, busy) = (cluster.grid(), items(&cluster.grid()).await);
    let quiet = grid.get_or_create::<Item>(CacheConfig::new("quiet").partitions(1).keep_changes(KEEP)).await.unwrap();
    let mut calm = quiet.watch().frequent_positions().start().await.unwrap();
    quiet.put(&item(1, 1)).await.unwrap();
    let mut stalled = Vec::new();
    for _ in 0..6 {
        let mut events = busy.watch().frequent_positions().start().await.unwrap();
        busy.put(&item(0, 0)).await.unwrap();
        take(&mut events, 1).await;
        stalled.push(events);
    }
    // With the old rows, their changes take more than the node's whole memory.
    for count in 0..400 {
        busy.put(&Item { note: Some("x".repeat(50_000)), ..item(count % 4, count) }).await.unwrap();
    }
    for events in stalled {
        fails(end(events).await, ErrorKind::Refused, &["no longer kept", "--initial"]);
    }
    assert_eq!(take(&mut calm, 1).await.0, [(Effect::Put, item(1, 1))]);
}

#[tokio::test]
async fn evictions_come_with_their_last_rows() {
    let cluster = TestCluster::start(1).await;
    let config = CacheConfig::new("items").partitions(1).memory_only().evict_above(256 << 10).keep_changes(KEEP);
    let items = cluster.grid().get_or_create::<Item>(config).await.unwrap();
    let (mut events, mut random) = (items.watch().start().await.unwrap(), seeded());
    let mut row = |id| Item { note: Some((0..4000).map(|_| random.alphanumeric()).collect()), ..item(id, id) };
    let rows: Vec<Item> = (0..200).map(&mut row).collect();
    items.put_all(&rows).await.unwrap();
    let (changes, _) = take(&mut events, rows.len() + 50).await;
    for changes in changes.chunk_by(|(_, a), (_, b)| a.id == b.id) {
        let row = &rows[changes[0].1.id as usize];
        assert!([(Effect::Put, row.clone()), (Effect::Evict, row.clone())].starts_with(changes), "of {}", row.id);
    }
}

#[tokio::test]
async fn a_near_cache_follows_its_rows_and_outlives_its_feed() {
    let cluster = TestCluster::start(1).await;
    let (grid, items) = (cluster.grid(), items(&cluster.grid()).await);
    items.put_all([item(1, 1), item(2, 2)]).await.unwrap();
    let near = items.near(PATIENCE).open().await.unwrap();
    assert_eq!((near.get(1), near.get(3), near.len()), (Ok(Some(item(1, 1))), Ok(None), Ok(2)));
    fails(near.get("one"), ErrorKind::Refused, &["key column `id`"]);
    fails(near.with_max_age(Duration::ZERO).get(1), ErrorKind::Unavailable, &["near cache of `items`", "old"]);

    let part =
        if cfg!(feature = "sql") { Some(items.near(PATIENCE).filter("count > 1").open().await.unwrap()) } else { None };
    items.put_all([item(1, 5), item(2, 0)]).await.unwrap();
    if let Some(part) = part {
        part.sync().await.unwrap();
        assert_eq!((part.get(1), part.get(2)), (Ok(Some(item(1, 5))), Ok(None)));
    }

    grid.alter_cache("items", Alteration::SetKeepChanges(None)).await.unwrap();
    items.delete(1).await.unwrap();
    grid.alter_cache("items", Alteration::SetKeepChanges(Some(KEEP))).await.unwrap();
    near.sync().await.unwrap();
    assert_eq!((near.get(1), near.get(2)), (Ok(None), Ok(Some(item(2, 0)))));

    grid.drop_cache("items").await.unwrap();
    fails(near.sync().await, ErrorKind::NotFound, &["dropped"]);
    fails(near.get(2), ErrorKind::NotFound, &["dropped"]);
}
