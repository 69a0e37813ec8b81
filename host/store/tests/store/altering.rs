//! Dropped columns, truncation, and the ends of a uuid's range.

use std::ops::Bound;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wasmgrid_model::{Change, ChangeKind, Memory, SqlState, Visibility};
use wasmgrid_record::{Uuid, Value};
use wasmgrid_store::Rows;

use crate::{cache, change, ints, noise, partition, scan, shared};

#[test]
fn a_dropped_column_cannot_be_read_and_its_memory_comes_back() {
    let (mut notes, memory) = (cache(1, "notes", "id int, body bytes, n int", "id", None), Memory::unlimited());
    let store = partition(&memory, &[&notes]);
    let row = |id: i64| [Value::Int(id), Value::Bytes(noise(id as u64, 100 + id as usize % 2 * 3000)), Value::Int(id)];
    store.apply(&[change(&notes, ChangeKind::Put, &[0, 1, 2], (0..500).map(row))]);
    store.settle();
    store.apply(&[change(&notes, ChangeKind::Put, &[0, 1, 2], (500..510).map(row))]);
    // It was logged before the drop, and is applied after it.
    let (late, before) = (change(&notes, ChangeKind::Put, &[0, 1, 2], [row(511)]), memory.used());

    notes.schema.columns[1].visibility = Visibility::Dropped;
    store.set_caches(&shared(&[&notes]));
    store.apply(&[late, change(&notes, ChangeKind::Put, &[0], [[Value::Int(7)]])]);
    let refusal = store.snapshot().scan(notes.id, &[1], Rows::All).err().unwrap();
    assert_eq!(refusal.state(), SqlState::UNDEFINED_COLUMN);
    store.upkeep();
    assert!(!store.needs_upkeep() && memory.used() * 20 < before, "{} of {before} bytes are left", memory.used());
    let rows = scan(&store.snapshot(), &notes, Rows::All);
    assert!(rows.len() == 511 && rows.iter().all(|row| row.len() == 2 && row[0] == row[1]));
}

#[test]
fn a_truncation_keeps_the_rule_of_parents() {
    let (parents, children) =
        (cache(1, "parents", "id int", "id", None), cache(2, "kids", "n int, id int", "n,id", Some(1)));
    let store = partition(&Memory::unlimited(), &[&parents, &children]);
    store.apply(&[ints(&parents, ChangeKind::Put, [[1], [2]]), ints(&children, ChangeKind::Put, [[5, 1]])]);
    let (empty, refill) = (Change::truncate(&parents), |id| ints(&parents, ChangeKind::Insert, [[id]]));
    for changes in [vec![empty.clone()], vec![empty.clone(), refill(2)]] {
        assert_eq!(store.check(&changes).unwrap_err().state(), SqlState::FOREIGN_KEY_VIOLATION);
    }
    assert_eq!(store.check(&[empty.clone(), refill(1)]), Ok(3));
    let (both, before) = ([empty, Change::truncate(&children)], store.snapshot());
    assert_eq!(store.check(&both), Ok(3));
    store.apply(&both);
    assert_eq!((store.snapshot().len(parents.id), store.bytes(), scan(&before, &parents, Rows::All).len()), (0, 0, 2));
}

#[test]
fn upkeep_brings_back_no_row_that_was_truncated_meanwhile() {
    let items = cache(1, "items", "id int, round int", "id", None);
    let (store, done) = (partition(&Memory::unlimited(), &[&items]), AtomicBool::new(false));
    let rounds = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                store.settle();
                std::thread::yield_now();
            }
        });
        let round = |round: i64| {
            let rows = (0..300).map(|id| [round * 300 + id, round]);
            store.apply(&[Change::truncate(&items), ints(&items, ChangeKind::Put, rows)]);
            std::thread::yield_now();
            let rows = scan(&store.snapshot(), &items, Rows::All);
            rows.len() == 300 && rows.iter().all(|row| row[1] == Value::Int(round))
        };
        let rounds = (0..200).map(round).collect::<Vec<_>>();
        done.store(true, Relaxed);
        rounds
    });
    assert!(!rounds.contains(&false));
}

#[test]
fn uuids_keep_their_order_to_both_ends() {
    let (things, mut random) = (cache(1, "things", "id uuid", "id", None), fastrand::Rng::with_seed(1));
    let mut ids: Vec<u128> =
        (0..300).map(|_| random.u128(..)).chain([0, 1, 1 << 127, u128::MAX - 1, u128::MAX]).collect();
    let (store, value) = (partition(&Memory::unlimited(), &[&things]), |id| Value::Uuid(Uuid::from_u128(id)));
    store.apply(&[change(&things, ChangeKind::Put, &[0], ids.iter().map(|&id| [value(id)]))]);
    ids.sort_unstable();
    for _ in 0..2 {
        assert!(
            scan(&store.snapshot(), &things, Rows::Grouped).concat().into_iter().eq(ids.iter().copied().map(value))
        );
        let count =
            |low, high| scan(&store.snapshot(), &things, Rows::Range { column: 0, low, high, affinity: None }).len();
        for (below, &id) in ids.iter().enumerate().filter(|(at, _)| at % 50 < 2 || *at > 300) {
            assert_eq!(count(Bound::Unbounded, Bound::Excluded(value(id))), below);
            assert_eq!(count(Bound::Included(value(id)), Bound::Included(value(id))), 1);
            assert_eq!(count(Bound::Excluded(value(id)), Bound::Unbounded), ids.len() - below - 1);
        }
        store.settle();
    }
}
