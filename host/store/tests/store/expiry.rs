//! Rows that expire, against a model, and eviction against exact LRU.

use std::collections::BTreeMap;
use std::ops::Bound;

use wasmgrid_record::Column;
use wasmgrid_store::{Draft, NEVER};

use super::*;

const FAMILIES: i64 = 40;
const MEMBERS: i64 = 12;

/// By key: the number and the expiry.
type Model = BTreeMap<[i64; 2], (Value, i64)>;

fn sessions() -> CacheDef {
    let mut cache = cache(1, "sessions", "id int, owner int, n int, ends timestamp", "id,owner", None);
    cache.schema.indexes = vec![2];
    CacheDef { expire_column: Some(3), ..cache }
}

fn time(micros: i64) -> Value {
    Timestamp::from_micros(micros).map_or(Value::Null, Value::Timestamp)
}

fn random_change(random: &mut fastrand::Rng, cache: &CacheDef, now: i64) -> Change {
    let kinds: [(_, &[u16]); 4] = [
        (ChangeKind::Put, &[0, 1, 2, 3]),
        (ChangeKind::Put, &[0, 1, 2]),
        (ChangeKind::Put, &[0, 1, 3]),
        (ChangeKind::Delete, &[0, 1]),
    ];
    let ((kind, columns), count) = (kinds[random.usize(..6) % 5 % 4], random.choice([1, 5, 300]).unwrap());
    let row = |_| {
        let ends = if random.u8(..8) == 0 { NEVER } else { now + random.i64(-2..40) * 500_000 };
        let [id, owner, n] = [MEMBERS, FAMILIES, 100].map(|end| Value::Int(random.i64(..end).rem_euclid(end)));
        let all = [id, owner, n, time(ends)];
        columns.iter().map(|&at| all[usize::from(at)].clone()).collect::<Vec<_>>()
    };
    change(cache, kind, columns, (0..count).map(row))
}

/// What a change does if the rows that have expired by `now` are not there.
fn apply(model: &mut Model, change: &Change, now: i64) {
    let rows = rows_of([change.rows.clone()]);
    let key = |row: &[Value]| [0, 1].map(|at| if let Value::Int(part) = row[at] { part } else { unreachable!() });
    for row in &rows {
        if model.get(&key(row)).is_some_and(|(_, ends)| *ends <= now) {
            model.remove(&key(row));
        }
    }
    for row in &rows {
        if change.kind == ChangeKind::Delete {
            model.remove(&key(row));
            continue;
        }
        let stored = model.entry(key(row)).or_insert((Value::Null, NEVER));
        for (at, cell) in change.columns.iter().zip(row) {
            match (at, cell) {
                (2, _) => stored.0 = cell.clone(),
                (3, Value::Timestamp(ends)) => stored.1 = ends.micros(),
                (3, _) => stored.1 = NEVER,
                _ => {}
            }
        }
    }
}

/// Reads in every way that there is.
fn check(rows: &Snapshot, cache: &CacheDef, model: &Model, random: &mut fastrand::Rng) {
    let live = || model.iter().filter(|(_, (_, ends))| *ends > rows.time());
    let whole = |(key, (n, ends)): (&[i64; 2], &(Value, i64))| {
        vec![Value::Int(key[0]), Value::Int(key[1]), n.clone(), time(*ends)]
    };
    let wanted: Vec<Vec<Value>> = live().map(whole).collect();
    let same = |mut found: Vec<Vec<Value>>, keep: &dyn Fn(&[Value]) -> bool| {
        found.sort_by_key(|row| [0, 1].map(|at| if let Value::Int(part) = row[at] { part } else { unreachable!() }));
        assert_eq!(found, wanted.iter().filter(|row| keep(row)).cloned().collect::<Vec<_>>());
    };
    let (all, owner, n) = (cache.schema.all(), Value::Int(random.i64(0..FAMILIES)), Value::Int(random.i64(0..100)));
    let decoded = |segment: Segment| segment.rows(&cache.schema, &all).unwrap();
    assert_eq!(rows.len(cache.id), wanted.len() as u64);
    same(scan(rows, cache, Rows::All), &|_| true);
    same(scan(rows, cache, Rows::Grouped), &|_| true);
    same(scan(rows, cache, Rows::Affinity(owner.clone())), &|row| row[1] == owner);
    let (low, high) = (Bound::Included(n.clone()), Bound::Included(n.clone()));
    same(scan(rows, cache, Rows::Range { column: 2, low, high, affinity: None }), &|row| row[2] == n);
    same(rows_of(rows.segments(cache.id).unwrap().map(decoded)), &|_| true);
    let (segments, rest) = rows.parts(cache.id, &all).unwrap();
    same(rows_of(segments.into_iter().map(decoded).chain(rest.batches())), &|_| true);

    let mut owners = Column::new(Type::Int);
    (0..FAMILIES).for_each(|owner| owners.push(Value::Int(owner).as_ref()).unwrap());
    let lacking: Vec<u32> = (0..FAMILIES as u32).filter(|&it| live().all(|(key, _)| key[1] != i64::from(it))).collect();
    assert_eq!(rows.lacking(cache.id, &owners).unwrap(), lacking);
    for key in (0..8).map(|_| [random.i64(0..MEMBERS), random.i64(0..FAMILIES)]) {
        let (exists, keys) = (live().any(|(other, _)| *other == key), ints(cache, ChangeKind::Delete, [key]).rows);
        assert_eq!(rows.get(cache.id, &keys, 0, &all, &mut cache.schema.batch(&all).unwrap()), Ok(exists));
        assert_eq!(rows.get_cells(cache.id, &packed(&key.map(Value::Int)), &all, &mut Vec::new()), Ok(exists));
    }
    let until = rows.time() + 3_000_000;
    assert_eq!(rows.last_due(None, until), live().map(|(_, (_, ends))| *ends).filter(|&ends| ends <= until).max());
}

#[test]
fn every_way_of_reading_and_writing_leaves_out_just_the_expired_rows() {
    for_seeds(3, |random| {
        let cache = sessions();
        let (store, mut model, mut now) = (partition(&Memory::unlimited(), &[&cache]), Model::new(), 0);
        store.reach_horizon(now);
        for _ in 0..50 {
            let change = random_change(random, &cache, now);
            let (before, mut draft) = (store.snapshot(), Draft::new(store.snapshot()));
            apply(&mut model, &change, now);
            draft.write(&change).unwrap();
            let drafted = random.choice([draft.snapshot().clone(), before.overlaid(std::slice::from_ref(&change))]);
            check(&drafted.unwrap(), &cache, &model, random);
            store.apply(&Vec::from_iter(before.in_the_way(&change)));
            if change.columns.len() == 4 && random.bool() {
                let segments = Segment::seal(&cache.schema, &change.columns, &change.rows);
                segments.into_iter().for_each(|segment| store.adopt(cache.id, segment));
            } else {
                store.apply(&[change]);
            }
            now += random.i64(0..3) * 500_000;
            store.reach_horizon(now);
            match random.u8(..6) {
                0 => store.upkeep(),
                1 => store.settle(),
                2 => store.survey(now),
                3 => {
                    for rows in store.snapshot().due_keys(cache.id, now).into_iter().flat_map(|due| due.batches()) {
                        store.apply(&[Change { cache: cache.id, kind: ChangeKind::Expire, columns: vec![0, 1], rows }]);
                    }
                    model.retain(|_, (_, ends)| *ends > now);
                    store.survey(now);
                }
                _ => {}
            }
            assert_eq!(store.snapshot().stored().len(cache.id), model.len() as u64);
            check(&store.snapshot().at(now + random.i64(-4..5) * 500_000), &cache, &model, random);
        }
    });
}

#[test]
fn the_rows_that_are_due_are_found_without_a_look_at_the_others() {
    let cache = sessions();
    let store = partition(&Memory::unlimited(), &[&cache]);
    let row = |id: i64| [Value::Int(id), Value::Int(id), Value::Null, time(id * 7919 % 20_000 * 1_000_000)];
    store.apply(&[change(&cache, ChangeKind::Put, &[0, 1, 2, 3], (0..20_000).map(row))]);
    store.upkeep();
    let (mut due, mut keys) = (store.snapshot().due_keys(cache.id, 9_000_000).unwrap(), cache.key_batch());
    due.fill(&mut keys, usize::MAX);
    assert_eq!((keys.len(), due.examined()), (10, 10));

    store.apply(&[Change { cache: cache.id, kind: ChangeKind::Expire, columns: vec![0, 1], rows: keys }]);
    store.survey(9_000_000);
    assert_eq!([9_999_999, 10_000_000].map(|time| store.snapshot().may_be_due(time)), [false, true]);
}

#[test]
fn eviction_hits_nearly_as_often_as_exact_lru() {
    const KEYS: usize = 20_000;
    const ROOM: usize = 1500;
    const READS: usize = 40_000;
    let cache = CacheDef { evict_above: Some(1), ..cache(1, "pages", "id int", "id", None) };
    let (store, mut random) = (partition(&Memory::unlimited(), &[&cache]), fastrand::Rng::with_seed(1));
    let (mut by_age, mut ages, mut hits, mut exact_hits) = (BTreeMap::new(), BTreeMap::new(), 0, 0);
    for read in 0..READS {
        // The chance of a key falls with its number.
        let id = (KEYS as f64).powf(random.f64()) as i64;
        exact_hits += usize::from(ages.insert(id, read).and_then(|age| by_age.remove(&age)).is_some());
        by_age.insert(read, id);
        if by_age.len() > ROOM {
            ages.remove(&by_age.pop_first().unwrap().1);
        }
        if store.snapshot().get_cells(cache.id, &packed(&[Value::Int(id)]), &[0], &mut Vec::new()).unwrap() {
            hits += 1;
            continue;
        }
        store.apply(&[ints(&cache, ChangeKind::Put, [[id]])]);
        if store.snapshot().size(cache.id).1 > ROOM as u64 {
            let cold = store.snapshot().coldest(cache.id, ROOM / 16).unwrap();
            assert_eq!(cold.change.rows.len(), ROOM / 16);
            store.apply(&Vec::from_iter(store.snapshot().still_cold(&cold.change, cold.tick)));
            store.upkeep();
        }
    }
    assert!(exact_hits > READS / 2 && hits + READS / 50 > exact_hits, "{hits} hits beside {exact_hits}");
}

#[test]
fn a_row_that_is_read_in_any_way_outlasts_the_others() {
    let cache = CacheDef { evict_above: Some(1), ..cache(1, "lines", "id int, owner int", "id,owner", None) };
    let store = partition(&Memory::unlimited(), &[&cache]);
    store.apply(&[ints(&cache, ChangeKind::Put, (0..1000).map(|id| [id, id / 10]))]);
    let (rows, first) = (store.snapshot(), ints(&cache, ChangeKind::Delete, [[0, 0]]).rows);
    let before = rows.coldest(cache.id, 500).unwrap();
    rows.get(cache.id, &first, 0, &[0], &mut Batch::new([Type::Int])).unwrap();
    scan(&rows, &cache, Rows::Affinity(Value::Int(1)));
    let is_read = |row: &Vec<Value>| row[0] == Value::Int(0) || row[1] == Value::Int(1);
    assert!(rows_of([before.change.rows.clone()]).iter().any(is_read));
    for cold in [rows.still_cold(&before.change, before.tick).unwrap(), rows.coldest(cache.id, 500).unwrap().change] {
        assert!(cold.rows.len() > 400 && !rows_of([cold.rows]).iter().any(is_read));
    }
}
