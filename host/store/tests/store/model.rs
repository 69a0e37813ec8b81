//! The store against plain maps, under seeded writes, drafts, snapshots, compactions and schema changes.

use std::collections::BTreeMap;
use std::ops::{Bound, RangeBounds};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use wasmgrid_model::{CacheDef, Change, ChangeKind, ColumnDef, Memory};
use wasmgrid_record::{Column, Value};
use wasmgrid_store::{Draft, Partition, Rows, Segment, Snapshot};

use crate::{TYPES, cache, change, for_seeds, packed, partition, rows_of, scan, shared, through_bytes, value};

/// A row as the numbers from which [`value`] makes its cells. It may be shorter than a schema that has widened.
type Row = Vec<Option<i64>>;

const CELLS: i64 = 40;

/// A parent, its child and its grandchild. Each has its key first, with the affinity column last in the key.
#[derive(Clone)]
struct Model {
    caches: Vec<(CacheDef, BTreeMap<Row, Row>)>,
    families: i64,
}

/// A change, as the model takes it.
struct Write {
    at: usize,
    kind: ChangeKind,
    columns: Vec<u16>,
    rows: Vec<Row>,
}

impl Model {
    fn new(random: &mut Rng) -> Self {
        let ty = random.choice(["int", "text", "decimal(30,4)", "date"]).unwrap();
        let mut caches = [
            cache(1, "parents", &format!("id {ty}, name text not null, score float"), "id", None),
            cache(2, "children", &format!("n int, id {ty}, total decimal(12,2), note text"), "n,id", Some(1)),
            cache(3, "leaves", &format!("n bytes, id {ty}, at timestamp"), "n,id", Some(2)),
        ];
        caches[1].allow_orphans = random.bool();
        caches[1].schema.indexes = vec![2];
        Self {
            caches: caches.map(|cache| (cache, BTreeMap::new())).into(),
            families: random.choice([1, 8, 100]).unwrap(),
        }
    }

    fn defs(&self) -> Vec<&CacheDef> {
        self.caches.iter().map(|(cache, _)| cache).collect()
    }

    fn random_key(&self, random: &mut Rng, at: usize) -> Row {
        let family = Some(random.i64(..).rem_euclid(self.families));
        if at == 0 { vec![family] } else { vec![Some(random.i64(0..400 / self.families)), family] }
    }

    fn random_write(&self, random: &mut Rng) -> Write {
        let at = random.choice([0, 1, 1, 1, 2]).unwrap();
        let (schema, whole) = (&self.caches[at].0.schema, random.bool());
        let kind = random.choice([[ChangeKind::Insert, ChangeKind::Delete].as_slice(), &[ChangeKind::Put; 3]].concat());
        let mut columns = schema.all();
        columns.retain(|at| whole || schema.key.contains(at) || random.bool());
        random.shuffle(&mut columns);
        let count = random.choice([1, 1, 3, 60]).unwrap();
        let row = |_| {
            let key = self.random_key(random, at);
            let cell = |&at: &u16| match key.get(usize::from(at)) {
                Some(&part) => part,
                None => Some(random.i64(-CELLS..CELLS)).filter(|_| !schema.column(at).nullable || random.u8(..6) > 0),
            };
            columns.iter().map(cell).collect()
        };
        let rows = (0..count).map(row).collect();
        Write { at, kind: kind.unwrap(), columns, rows }
    }

    /// The rows written or removed, or none if the write is refused, which leaves the model spoilt.
    fn write(&mut self, write: &Write) -> Option<u64> {
        let ((cache, rows), mut count) = (&mut self.caches[write.at], 0);
        for cells in &write.rows {
            let named = |at: u16| write.columns.iter().position(|&other| other == at).map(|found| cells[found]);
            let key: Row = cache.schema.key.iter().map(|&at| named(at).flatten()).collect();
            let old = rows.remove(&key);
            match write.kind {
                ChangeKind::Delete => count += u64::from(old.is_some()),
                ChangeKind::Insert if old.is_some() => return None,
                _ => {
                    let old = old.unwrap_or_default();
                    let row: Row =
                        cache.schema.all().into_iter().map(|at| named(at).unwrap_or(cell(&old, at))).collect();
                    if row.iter().zip(&cache.schema.columns).any(|(cell, column)| cell.is_none() && !column.nullable) {
                        return None;
                    }
                    rows.insert(key, row);
                    count += 1;
                }
            }
        }
        Some(count)
    }

    fn has_family(&self, at: usize, family: i64) -> bool {
        self.caches[at].1.keys().any(|key| key.last() == Some(&Some(family)))
    }

    fn has_orphans(&self) -> bool {
        let mut strict = (1..self.caches.len()).filter(|&at| !self.caches[at].0.allow_orphans);
        strict
            .any(|at| (0..self.families).any(|family| self.has_family(at, family) && !self.has_family(at - 1, family)))
    }

    fn change(&self, write: &Write) -> Change {
        let cache = &self.caches[write.at].0;
        change(cache, write.kind, &write.columns, write.rows.iter().map(|row| values(cache, &write.columns, row)))
    }

    fn alter(&mut self, random: &mut Rng) {
        let schema = &mut self.caches[random.usize(..3)].0.schema;
        if random.bool() {
            let column = ColumnDef::new(format!("c{}", schema.columns.len()), TYPES[random.usize(1..TYPES.len())]);
            schema.add_column(column).unwrap();
        }
        schema.indexes = schema.all().into_iter().filter(|_| random.bool()).collect();
    }

    /// Reads the snapshot in every way, and compares.
    fn assert_matches(&self, snapshot: &Snapshot, random: &mut Rng) {
        for (at, (cache, rows)) in self.caches.iter().enumerate() {
            let (schema, all) = (&cache.schema, cache.schema.all());
            let whole = |row: &Row| values(cache, &all, &all.iter().map(|&at| cell(row, at)).collect());
            let assert_finds = |which: Rows, wanted: &dyn Fn(&Row) -> bool| {
                let expected = sorted(rows.values().filter(|row| wanted(row)).map(whole).collect());
                assert_eq!(snapshot.scan(cache.id, &[], which.clone()).unwrap().count(), expected.len() as u64);
                assert_eq!(sorted(scan(snapshot, cache, which.clone())), expected, "{which:?} of {}", cache.name);
            };
            assert_eq!(snapshot.len(cache.id), rows.len() as u64);
            assert_finds(Rows::All, &|_| true);
            assert_finds(Rows::Grouped, &|_| true);
            let mut runs = rows_of(snapshot.scan(cache.id, &[schema.affinity], Rows::Grouped).unwrap().batches());
            runs.dedup();
            let families = (0..self.families).filter(|&family| self.has_family(at, family));
            assert_eq!(runs, families.map(|family| [value(schema.affinity_column().ty, family)]).collect::<Vec<_>>());

            let key = self.random_key(random, at);
            let keys = change(cache, ChangeKind::Delete, &schema.key, [values(cache, &schema.key, &key)]).rows;
            let mut out = schema.batch(&all).unwrap();
            assert_eq!(snapshot.get(cache.id, &keys, 0, &all, &mut out).unwrap(), rows.contains_key(&key));
            assert_eq!(rows_of([out]).first(), rows.get(&key).map(whole).as_ref());
            let (asked, mut out) = (packed(&keys.row(0)), Vec::new());
            assert_eq!(snapshot.get_cells(cache.id, &asked, &all, &mut out).unwrap(), rows.contains_key(&key));
            assert_eq!(out, packed(&rows.get(&key).map(whole).unwrap_or_default()));
            assert!(snapshot.get_cells(cache.id, &asked[..asked.len() - 1], &all, &mut out).is_err());
            assert!(snapshot.get_cells(cache.id, &asked.repeat(2), &all, &mut out).is_err());

            let (ty, family) = (schema.affinity_column().ty, key[key.len() - 1]);
            let in_family = |row: &Row| cell(row, schema.affinity) == family;
            assert_finds(Rows::Affinity(value(ty, family.unwrap())), &in_family);
            let mut families = Column::new(ty);
            (0..self.families).for_each(|family| families.push(value(ty, family).as_ref()).unwrap());
            let lacking = (0..self.families as u32).filter(|&family| !self.has_family(at, family.into()));
            assert_eq!(snapshot.lacking(cache.id, &families).unwrap(), lacking.collect::<Vec<_>>());

            for column in all.iter().copied() {
                let low = random.i64(-CELLS..CELLS);
                let (high, narrowed) = (low + random.i64(-1..8), random.u8(..4) == 0);
                let bounds = (random_bound(random, low), random_bound(random, high));
                let bound = |bound: Bound<i64>| bound.map(|number| value(schema.column(column).ty, number));
                let affinity = narrowed.then(|| value(ty, family.unwrap()));
                assert_finds(Rows::Range { column, low: bound(bounds.0), high: bound(bounds.1), affinity }, &|row| {
                    cell(row, column).is_some_and(|cell| bounds.contains(&cell)) && (!narrowed || in_family(row))
                });
            }
        }
    }
}

fn cell(row: &Row, position: u16) -> Option<i64> {
    row.get(usize::from(position)).copied().flatten()
}

fn values(cache: &CacheDef, columns: &[u16], row: &Row) -> Vec<Value> {
    let cell =
        |(&at, number): (&u16, &Option<i64>)| number.map_or(Value::Null, |n| value(cache.schema.column(at).ty, n));
    columns.iter().zip(row).map(cell).collect()
}

fn random_bound(random: &mut Rng, at: i64) -> Bound<i64> {
    random.choice([Bound::Included(at), Bound::Included(at), Bound::Excluded(at), Bound::Unbounded]).unwrap()
}

fn sorted(mut rows: Vec<Vec<Value>>) -> Vec<Vec<Value>> {
    rows.sort_by_cached_key(|row| format!("{:?}", &row[..2]));
    rows
}

/// One atomic write of a few changes, which the store must refuse exactly when the model does.
fn write_directly(model: &mut Model, store: &Partition, random: &mut Rng) {
    let writes: Vec<Write> = (0..random.choice([1, 1, 3]).unwrap()).map(|_| model.random_write(random)).collect();
    let changes: Vec<Change> = writes.iter().map(|write| model.change(write)).collect();
    let mut after = model.clone();
    let count: Option<u64> = writes.iter().map(|write| after.write(write)).sum();
    assert_eq!(store.check(&changes).ok(), count.filter(|_| !after.has_orphans()));
    if count.is_some() && !after.has_orphans() {
        store.apply(&changes);
        *model = after;
    }
}

/// A writer job, which goes on after a refused write. Returns a snapshot from the middle of it.
fn write_by_draft(model: &mut Model, store: &Partition, random: &mut Rng) -> (Model, Snapshot) {
    let (mut draft, mut drafted) = (Draft::new(store.snapshot()), model.clone());
    let mut midway = (model.clone(), store.snapshot());
    for step in 0..8 {
        let (write, mut after) = (drafted.random_write(random), drafted.clone());
        let count = after.write(&write);
        assert_eq!(draft.write(&drafted.change(&write)).ok(), count);
        if count.is_some() {
            drafted = after;
        }
        if step == 4 {
            midway = (drafted.clone(), draft.snapshot().clone());
        }
    }
    drafted.assert_matches(draft.snapshot(), random);
    let changes = draft.into_changes();
    changes.iter().for_each(|change| change.check(store.snapshot().cache(change.cache).unwrap()).unwrap());
    assert_eq!(store.check(&changes).is_ok(), !drafted.has_orphans());
    if !drafted.has_orphans() {
        store.apply(&changes);
        *model = drafted;
    }
    midway
}

/// Changes laid over a snapshot in two steps, and a draft over those.
fn overlay(model: &Model, snapshot: &Snapshot, random: &mut Rng) -> (Model, Snapshot) {
    let (mut model, mut snapshot) = (model.clone(), snapshot.clone());
    for step in 0..4 {
        let (write, mut after) = (model.random_write(random), model.clone());
        if after.write(&write).is_none() {
            continue;
        }
        if step < 3 {
            snapshot = snapshot.overlaid(&[model.change(&write)]);
        } else {
            let mut draft = Draft::new(snapshot);
            draft.write(&model.change(&write)).unwrap();
            snapshot = draft.snapshot().clone();
        }
        model = after;
    }
    (model, snapshot)
}

/// Replaces some rows with themselves, as a segment that has been bytes.
fn readopt(model: &Model, store: &Partition, random: &mut Rng) {
    let (cache, rows) = &model.caches[random.usize(..3)];
    let all = cache.schema.all();
    let some = rows.values().filter(|_| random.bool()).map(|row| all.iter().map(|&at| cell(row, at)).collect());
    let put = change(cache, ChangeKind::Put, &all, some.map(|row| values(cache, &all, &row)));
    for segment in Segment::seal(&cache.schema, &all, &put.rows) {
        store.adopt(cache.id, through_bytes(&segment, cache));
    }
}

fn run(model: &mut Model, store: &Partition, random: &mut Rng) {
    let mut held = Vec::new();
    for _ in 0..250 {
        match random.u8(..50) {
            0..2 => held.push(write_by_draft(model, store, random)),
            2 => held.push((model.clone(), store.snapshot())),
            3..6 => store.upkeep(),
            6 | 8 => store.settle(),
            9 => held.push(overlay(model, &store.snapshot(), random)),
            10 => readopt(model, store, random),
            7 => {
                model.alter(random);
                store.set_caches(&shared(&model.defs()));
            }
            _ => write_directly(model, store, random),
        }
    }
    held.push((model.clone(), store.snapshot()));
    for (model, snapshot) in held {
        model.assert_matches(&snapshot, random);
    }
}

#[test]
fn the_store_follows_plain_maps() {
    for_seeds(8, |random| {
        let (mut model, memory) = (Model::new(random), Memory::unlimited());
        let store = partition(&memory, &model.defs());
        run(&mut model, &store, random);
        assert_eq!(memory.used(), store.bytes());

        let copy = partition(&memory, &model.defs());
        store.snapshot().all_segments().for_each(|(cache, segment)| copy.adopt(cache, segment));
        model.assert_matches(&copy.snapshot(), random);
        let moved = partition(&memory, &model.defs());
        for cache in model.defs() {
            let segments = store.snapshot().segments(cache.id).unwrap();
            segments.for_each(|segment| moved.adopt(cache.id, through_bytes(&segment, cache)));
        }
        model.assert_matches(&moved.snapshot(), random);
        drop((store, copy, moved));
        assert_eq!(memory.used(), 0);
    });
}

#[test]
fn upkeep_on_another_thread_changes_no_answer() {
    for_seeds(4, |random| {
        // A budget that is always spent makes compactions frequent. It is large enough for drafts.
        let memory = Memory::new(1 << 40);
        let mut spent = memory.reservation();
        spent.set(memory.room_for_writes());
        let mut model = Model::new(random);
        let (store, done) = (partition(&memory, &model.defs()), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    if fastrand::bool() {
                        store.upkeep()
                    } else {
                        store.settle()
                    }
                    std::thread::sleep(std::time::Duration::from_micros(50));
                }
            });
            let outcome = scope.spawn(|| run(&mut model, &store, random)).join();
            done.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}
