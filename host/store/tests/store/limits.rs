//! Many rows, large rows, and the memory that they take.

use std::ops::Bound;

use wasmgrid_model::ChangeKind::{Delete, Put};
use wasmgrid_model::{CacheDef, Memory};
use wasmgrid_record::{Value, ValueRef};
use wasmgrid_store::{BATCH_BYTES, Draft, Partition, Rows, index_bytes};

use crate::{cache, change, for_seeds, ints, noise, partition, rows_of, scan, shared};

fn events() -> CacheDef {
    cache(1, "events", "n int, source int, size int", "n,source", None)
}

fn count(store: &Partition, cache: &CacheDef, rows: Rows) -> u64 {
    store.snapshot().scan(cache.id, &[], rows).unwrap().count()
}

fn sizes(low: i64, high: i64) -> Rows {
    Rows::Range {
        column: 2,
        low: Bound::Included(Value::Int(low)),
        high: Bound::Excluded(Value::Int(high)),
        affinity: None,
    }
}

#[test]
fn one_affinity_key_can_fill_several_segments_and_be_indexed_later() {
    const ROWS: i64 = 140_000;
    let mut events = events();
    let store = partition(&Memory::unlimited(), &[&events]);
    store.apply(&[ints(&events, Put, (0..ROWS).map(|n| [n, 7, n * 7919 % ROWS]))]);
    store.apply(&[ints(&events, Delete, (65_530..65_540).map(|n| [n, 7]))]);
    assert_eq!(count(&store, &events, Rows::Affinity(Value::Int(7))), ROWS as u64 - 10);
    assert!(!store.needs_upkeep());

    let found = |store: &Partition| {
        let mut rows = scan(&store.snapshot(), &self::events(), sizes(100, 110));
        rows.sort_by_key(|row| row[0].to_string());
        rows
    };
    let (plain_bytes, unindexed) = (store.bytes(), found(&store));
    events.schema.indexes = vec![2];
    store.set_caches(&shared(&[&events]));
    assert!(store.needs_upkeep());
    assert_eq!(store.snapshot().rows_examined(events.id, sizes(100, 110)), Ok(ROWS as u64));
    store.upkeep();
    assert!(!store.needs_upkeep());
    assert_eq!(store.snapshot().rows_examined(events.id, sizes(100, 110)), Ok(10));
    assert_eq!((unindexed.len(), &unindexed), (10, &found(&store)));
    assert!(store.bytes() - plain_bytes <= index_bytes(ROWS as u64));

    store.set_caches(&shared(&[&self::events()]));
    store.upkeep();
    assert_eq!(store.bytes(), plain_bytes);
}

#[test]
fn endless_overwrites_level_off_and_deletes_free_memory() {
    let (events, memory) = (events(), Memory::unlimited());
    let store = partition(&memory, &[&events]);
    assert_eq!(memory.used(), 0);
    let batch = |round: i64| ints(&events, Put, (0..100).map(move |n| [round % 20 * 100 + n, n, round]));
    (0..20).for_each(|round| store.apply(&[batch(round)]));
    let live_bytes = memory.used();
    for round in 0..200 {
        store.apply(&[batch(round)]);
        assert!(memory.used() < 2 * live_bytes, "{} bytes for {live_bytes} of live rows", memory.used());
        if store.needs_upkeep() {
            store.upkeep();
        }
    }
    let pinned = store.snapshot();
    store.apply(&[ints(&events, Delete, (0..2000).map(|n| [n, n % 100]))]);
    store.upkeep();
    assert_eq!((store.bytes(), pinned.len(events.id)), (0, 2000));
    assert!(memory.used() > 0);
    drop(pinned);
    assert_eq!(memory.used(), 0);
}

#[test]
fn a_compaction_catches_up_with_the_writes_beside_it() {
    for_seeds(1, |random| {
        let events = events();
        let store = partition(&Memory::unlimited(), &[&events]);
        let mut model: Vec<Option<i64>> = vec![Some(0); 20_000];
        let all = ints(&events, Put, (0..model.len() as i64).map(|n| [n, n / 3, 0]));
        store.apply(&[all.clone(), all]);
        std::thread::scope(|scope| {
            let upkeep = scope.spawn(|| store.upkeep());
            for round in (1..100_000).take_while(|_| !upkeep.is_finished()) {
                let (n, kind) = (random.i64(0..model.len() as i64), random.choice([Put, Delete]).unwrap());
                store.apply(&[ints(&events, kind, [[n, n / 3, round]])]);
                model[n as usize] = (kind == Put).then_some(round);
            }
        });
        let mut found = vec![None; model.len()];
        for row in scan(&store.snapshot(), &events, Rows::All) {
            let [Value::Int(n), _, Value::Int(size)] = row[..] else { panic!("{row:?}") };
            assert_eq!(found[n as usize].replace(size), None);
        }
        assert!(found == model);
    });
}

#[test]
fn large_rows_come_in_bounded_batches_and_are_not_copied_by_updates() {
    const TEXT_BYTES: usize = 300_000;
    let (blobs, memory) = (cache(1, "blobs", "id int, hits int, body text", "id", None), Memory::unlimited());
    let store = partition(&memory, &[&blobs]);
    let body = |id: i64| (id % 10).to_string().repeat(TEXT_BYTES);
    for id in 0..70 {
        store.apply(&[change(&blobs, Put, &[0, 2], [[Value::Int(id), Value::Text(body(id))]])]);
    }
    let before = memory.used();
    store.apply(&[ints(&blobs, Put, (0..1000).map(|hits| [69, hits]))]);
    (0..70).for_each(|id| store.apply(&[ints(&blobs, Put, [[id, 1]])]));
    assert!(store.growth(&[ints(&blobs, Put, [[7, 2]])]) < 100);
    assert!(memory.used() < before + TEXT_BYTES as u64 / 10);
    let pinned = store.snapshot();
    store.settle();
    store.apply(&[ints(&blobs, Put, [[7, 2]])]);
    assert!(memory.used() < before + TEXT_BYTES as u64 / 5);
    drop(pinned);

    let mut ids = Vec::new();
    for rows in store.snapshot().scan(blobs.id, &[0, 2], Rows::All).unwrap().batches() {
        assert!(rows.bytes() <= BATCH_BYTES + 100);
        for row in 0..rows.len() {
            let ValueRef::Int(id) = rows.columns[0].get(row) else { panic!("an id is an int") };
            assert!(rows.columns[1].get(row) == ValueRef::Text(&body(id)));
            ids.push(id);
        }
    }
    ids.sort_unstable();
    assert_eq!(ids, (0..70).collect::<Vec<_>>());

    store.apply(&[ints(&blobs, Delete, (0..60).map(|id| [id]))]);
    store.upkeep();
    assert!(memory.used() < 15 * TEXT_BYTES as u64);
}

#[test]
fn a_draft_stops_at_the_memory_budget_and_gives_it_back() {
    let (events, memory) = (events(), Memory::new(1 << 20));
    let store = partition(&memory, &[&events]);
    let (mut draft, again) = (Draft::new(store.snapshot()), ints(&events, Put, (0..1000).map(|n| [n, 1, 1])));
    let error = (0..1000).find_map(|_| draft.write(&again).err()).unwrap();
    assert!(error.message().contains("memory"), "{error}");
    assert_eq!(draft.into_changes(), [again]);
    assert_eq!(memory.used(), 0);
}

#[test]
fn a_grouped_scan_keeps_families_whole_across_segments_and_later_writes() {
    const ROWS: i64 = 140_000;
    let events = events();
    let sources: [fn(i64) -> i64; 3] = [|n| n / 7, |n| n % 20_000, |n| n % 2];
    for source in sources {
        let store = partition(&Memory::unlimited(), &[&events]);
        store.apply(&[ints(&events, Put, (0..ROWS).map(|n| [n, source(n), 0]))]);
        let cursor = store.snapshot().scan(events.id, &[1], Rows::Grouped).unwrap();
        store.apply(&[ints(&events, Put, (ROWS - 50..ROWS + 50).map(|n| [n, n % 2, 1]))]);
        let mut found = rows_of(cursor.batches());
        assert_eq!(found.len() as i64, ROWS);
        found.dedup();
        assert_eq!(found.len() as i64, (0..ROWS).map(source).max().unwrap() + 1);
    }
}

#[test]
fn columns_that_hold_only_nulls_take_no_memory() {
    const ROWS: i64 = 20_000;
    let wide = |count| {
        let columns: String = (0..count).map(|n| format!(", c{n} decimal(30,2)")).collect();
        cache(1, "wide", &format!("id int, n int{columns}"), "id", None)
    };
    let (memory, few, many) = (Memory::unlimited(), wide(100), wide(500));
    let store = partition(&memory, &[&few]);
    let load = ints(&few, Put, (0..ROWS).map(|id| [id, id]));
    assert!(store.growth(std::slice::from_ref(&load)) < 40 * ROWS as u64);
    store.apply(&[load]);
    store.set_caches(&shared(&[&many]));
    store.apply(&[ints(&many, Put, (0..ROWS).map(|id| [id, -id]))]);
    store.apply(&[change(&many, Put, &[0, 400], [[Value::Int(7), Value::Int(1)]])]);
    store.upkeep();
    let copy = partition(&memory, &[&many]);
    store.snapshot().all_segments().for_each(|(cache, segment)| copy.adopt(cache, segment));
    for store in [store, copy] {
        assert!(store.bytes() < 70 * ROWS as u64, "{} bytes", store.bytes());
        let cells = rows_of(store.snapshot().scan(many.id, &[1, 400], Rows::All).unwrap().batches());
        let filled: Vec<_> = cells.iter().filter(|row| row[1] != Value::Null).map(|row| &row[0]).collect();
        assert_eq!((cells.len() as i64, filled), (ROWS, vec![&Value::Int(-7)]));
    }
}

#[test]
fn a_table_that_fills_its_budget_is_compacted_a_part_at_a_time() {
    const BUDGET: u64 = 16 << 20;
    const ROWS: i64 = 6200;
    const BODY_BYTES: usize = 2000;
    for_seeds(2, |random| {
        let (docs, memory) =
            (cache(1, "docs", "id int, shelf int, n int, body bytes", "id,shelf", None), Memory::new(BUDGET));
        let store = partition(&memory, &[&docs]);
        let body = |id: i64| Value::Bytes(noise(id as u64, BODY_BYTES));
        let mut model = std::collections::BTreeMap::new();
        for id in 0..ROWS {
            store.apply(&[change(
                &docs,
                Put,
                &[0, 1, 2, 3],
                [[Value::Int(id), Value::Int(id % 50), Value::Int(0), body(id)]],
            )]);
            model.insert(id, 0);
            store.compact();
        }
        let mut rounds = 0;
        for n in 1..60 {
            let ids: Vec<i64> = model.keys().copied().filter(|_| random.u8(..100) == 0).collect();
            let kind = random.choice([Put, Put, Put, Delete]).unwrap();
            let write = [ints(&docs, kind, ids.iter().map(|&id| [id, id % 50, n]))];
            assert!(kind == Delete || store.growth(&write) >= ids.len() as u64 * BODY_BYTES as u64);
            store.apply(&write);
            ids.iter().for_each(|id| _ = if kind == Put { model.insert(*id, n) } else { model.remove(id) });
            // It keeps the old table, so what is in use afterwards is the compaction's peak.
            let pinned = store.snapshot();
            rounds += u32::from(store.compact());
            assert!(memory.used() <= BUDGET / 5 * 6, "{} bytes are in use", memory.used());
            drop(pinned);
            assert_eq!(memory.used(), store.bytes());
        }
        assert!(rounds > 5 && memory.used() < BUDGET / 5 * 4, "{} bytes after {rounds} rounds", memory.used());
        let row = |(&id, &n): (&i64, &i64)| vec![Value::Int(id), Value::Int(id % 50), Value::Int(n), body(id)];
        let mut found = scan(&store.snapshot(), &docs, Rows::Grouped);
        assert_eq!(found.chunk_by(|a, b| a[1] == b[1]).count(), 50);
        found.sort_by_key(|row| row[0].to_string().parse::<i64>().unwrap());
        assert!(found == model.iter().map(row).collect::<Vec<_>>());
        let on_shelf = model.keys().filter(|&id| id % 50 == 7).count() as u64;
        assert_eq!(count(&store, &docs, Rows::Affinity(Value::Int(7))), on_shelf);
    });
}
