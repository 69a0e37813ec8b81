//! Caches of many segments and runs, against a plain map, while they are sealed and merged.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use wasmgrid_model::ChangeKind::{Delete, Put};
use wasmgrid_model::{CacheDef, Memory};
use wasmgrid_record::{Type, Value};
use wasmgrid_store::{Partition, Rows, Segment, Snapshot};

use crate::{cache, change, for_seeds, ints, partition, rows_of, scan, through_bytes, value};

/// A node this small makes segments of about 3,000 of these rows.
const BUDGET: u64 = 8 << 20;
const KEYS: i64 = 30_000;

/// Each row's `size`, by its source and number.
#[derive(Clone)]
struct Model {
    cache: CacheDef,
    rows: BTreeMap<(i64, i64), i64>,
    family: i64,
}

impl Model {
    fn new(random: &mut Rng) -> Self {
        let ty = random.choice(["int", "int", "text"]).unwrap();
        let mut cache = cache(1, "events", &format!("n int, source {ty}, size int, note text"), "n,source", None);
        cache.schema.indexes = if random.bool() { vec![2] } else { Vec::new() };
        Self { cache, rows: BTreeMap::new(), family: random.choice([1, 3, 5000]).unwrap() }
    }

    fn source(&self, source: i64) -> Value {
        value(self.cache.schema.affinity_column().ty, source)
    }

    fn row(&self, (source, n): (i64, i64), size: i64) -> Vec<Value> {
        vec![Value::Int(n), self.source(source), Value::Int(size), value(Type::Text, n)]
    }

    /// Puts, updates, deletes or adopts rows that are scattered or follow one another.
    fn write(&mut self, store: &Partition, random: &mut Rng) {
        let (count, size) = (random.choice([1, 50, 700, 3000]).unwrap(), random.i64(0..500));
        let start = random.bool().then(|| random.i64(0..KEYS));
        let numbers = (0..count).map(|at| start.map_or_else(|| random.i64(0..KEYS), |start| start + at));
        let mut keys: Vec<(i64, i64)> = numbers.map(|n| (n / self.family, n)).collect();
        let (kind, adopts) = (random.choice([Put, Put, Put, Put, Delete]).unwrap(), random.u8(..3) == 0);
        let columns: &[u16] = if !adopts && random.u8(..4) == 0 { &[0, 1, 2] } else { &[0, 1, 2, 3] };
        keys.retain(|key| columns.len() == 4 || self.rows.contains_key(key));
        let write = change(&self.cache, kind, columns, keys.iter().map(|&key| self.row(key, size)));
        if kind == Put && adopts {
            let segments = Segment::seal(&self.cache.schema, columns, &write.rows);
            segments.into_iter().for_each(|segment| store.adopt(self.cache.id, segment));
        } else {
            store.apply(&[write]);
        }
        keys.into_iter()
            .for_each(|key| _ = if kind == Put { self.rows.insert(key, size) } else { self.rows.remove(&key) });
        assert_eq!(store.snapshot().len(self.cache.id), self.rows.len() as u64);
    }

    fn assert_matches(&self, snapshot: &Snapshot, random: &mut Rng) {
        let number = |row: &Vec<Value>| if let Value::Int(n) = row[0] { n } else { panic!("{row:?}") };
        let assert_finds = |rows: Rows, wanted: &dyn Fn(i64, i64) -> bool| {
            let mut found = scan(snapshot, &self.cache, rows.clone());
            assert!(rows != Rows::Grouped || found.is_sorted_by_key(|row| number(row) / self.family));
            found.sort_by_key(number);
            let expected = self.rows.iter().filter(|&(&(source, _), &size)| wanted(source, size));
            assert!(found.into_iter().eq(expected.map(|(&key, &size)| self.row(key, size))), "{rows:?}");
        };
        assert_finds(if random.bool() { Rows::Grouped } else { Rows::All }, &|_, _| true);
        let (one, size) = (random.i64(0..KEYS) / self.family, random.i64(0..500));
        assert_finds(Rows::Affinity(self.source(one)), &|source, _| source == one);
        let between = |column, low, high| {
            let (low, high) = (Bound::Excluded(low), Bound::Included(high));
            Rows::Range { column, low, high, affinity: None }
        };
        assert_finds(between(1, self.source(one), self.source(one + 2)), &|source, _| {
            source > one && source <= one + 2
        });
        assert_finds(between(2, Value::Int(size), Value::Int(size + 9)), &|_, own| own > size && own <= size + 9);

        let keys: Vec<(i64, i64)> = (0..200).map(|_| random.i64(0..KEYS)).map(|n| (n / self.family, n)).collect();
        let asked = change(&self.cache, Delete, &[0, 1], keys.iter().map(|&key| self.row(key, 0))).rows;
        let (all, numbers) = (self.cache.schema.all(), Vec::from_iter(0..200));
        let mut out = self.cache.schema.batch(&all).unwrap();
        let found = snapshot.get_many(self.cache.id, &asked, &numbers, &all, &mut out).unwrap();
        assert!(found.into_iter().eq(keys.iter().map(|key| self.rows.contains_key(key))));
        assert!(
            rows_of([out]).into_iter().eq(keys.iter().filter_map(|&key| Some(self.row(key, *self.rows.get(&key)?))))
        );
        let lacks =
            |&at: &u32| self.rows.range((keys[at as usize].0, 0)..(keys[at as usize].0 + 1, 0)).next().is_none();
        assert_eq!(snapshot.lacking(self.cache.id, &asked.columns[1]).unwrap(), Vec::from_iter((0..200).filter(lacks)));
    }
}

#[test]
fn every_moment_of_sealing_and_merging_follows_a_plain_map() {
    for_seeds(4, |random| {
        let (mut model, memory) = (Model::new(random), Memory::new(BUDGET));
        let (store, done, beside) = (partition(&memory, &[&model.cache]), AtomicBool::new(false), random.u8(..3) > 0);
        let write = || {
            let mut held = (model.clone(), store.snapshot());
            for round in 0..80 {
                model.write(&store, random);
                match random.u8(..12) {
                    0..4 if !beside => store.upkeep(),
                    4 if !beside => store.settle(),
                    _ => {}
                }
                if round % 16 == 0 {
                    held.0.assert_matches(&held.1, random);
                    held = (model.clone(), store.snapshot());
                }
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while beside && !done.load(Relaxed) {
                    if fastrand::bool() {
                        store.upkeep()
                    } else {
                        store.settle()
                    }
                    std::thread::sleep(std::time::Duration::from_micros(200));
                }
            });
            let outcome = scope.spawn(write).join();
            done.store(true, Relaxed);
            outcome.unwrap();
        });
        let copy = partition(&Memory::unlimited(), &[&model.cache]);
        for segment in store.snapshot().segments(model.cache.id).unwrap() {
            let segment = if random.bool() { segment.without_dead() } else { segment };
            copy.adopt(model.cache.id, through_bytes(&segment, &model.cache));
        }
        model.assert_matches(&copy.snapshot(), random);
        (0..3).for_each(|_| store.settle());
        assert!(!store.needs_settling() && !store.needs_upkeep());
        model.assert_matches(&store.snapshot(), random);
        assert_eq!(memory.used(), store.bytes());
    });
}

#[test]
fn shuffled_rows_settle_into_little_memory_and_a_few_writes_rewrite_none() {
    const ROWS: i64 = 90_000;
    let (events, memory) =
        (cache(1, "events", "n int, source int, size int", "n,source", None), Memory::new(BUDGET * 4));
    let store = partition(&memory, &[&events]);
    let mut numbers = Vec::from_iter((0..ROWS).chain((0..ROWS).step_by(10)));
    Rng::with_seed(1).shuffle(&mut numbers);
    for numbers in numbers.chunks(1000) {
        store.apply(&[ints(&events, Put, numbers.iter().map(|&n| [n, n / 3, n % 1000]))]);
        store.upkeep();
    }
    store.settle();
    assert!(!store.needs_settling());
    assert!(memory.used() < 3 * ROWS as u64, "{} bytes", memory.used());

    let pinned = store.snapshot();
    let before = memory.used();
    store.apply(&[ints(&events, Put, (0..100).map(|n| [n * 900, n * 300, 0]))]);
    store.settle();
    assert!(memory.used() < before + 10_000, "{} bytes more", memory.used() - before);
    assert_eq!(pinned.len(events.id), store.snapshot().len(events.id));
}
