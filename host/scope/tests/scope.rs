//! A session, called as a guest would call it.

use std::collections::BTreeMap;
use std::sync::Arc;

use wasmgrid_model::{
    Assignment, CacheDef, CacheId, Change, ChangeKind, ClusterMap, ColumnDef, Error, Group, GroupId, Memory, Result,
    Schema, partition_of,
};
use wasmgrid_record::{Batch, FieldDef, Value, ValueRef, cells};
use wasmgrid_scope::{Opened, Scope, Session, Surroundings, Table};
use wasmgrid_store::{Partition, Snapshot};

const PARTITIONS: u32 = 4;
const ROWS: i64 = 20_000;

struct Alone;

impl Surroundings for Alone {
    fn replicated(&self, _: &Group) -> Result<Snapshot> {
        Err(Error::refused("there are no replicated caches"))
    }

    fn sql(
        &self,
        _: &str,
        _: &[Value],
        _: &mut dyn FnMut(&str) -> Result<Table>,
        _: &dyn wasmgrid_scope::Writes,
    ) -> Result<(Vec<String>, Vec<Batch>)> {
        Err(Error::refused("there is no SQL"))
    }
}

/// A session over some partitions of `rows`, in which the row `id` has the owner `id % 100` and the amount `id`.
fn session(numbers: &[u32], keys: &[i64], writes: bool) -> Session {
    let columns = ColumnDef::parse_list("id int, owner int, amount int").unwrap();
    let schema = Schema::new(&columns, &["id".into(), "owner".into()], Some("owner")).unwrap();
    let (id, name) = (CacheId(1), String::from("rows"));
    let cache = Arc::new(CacheDef::new(id, GroupId(1), name.clone(), schema));
    let partitions = vec![Assignment::default(); PARTITIONS as usize];
    let group =
        Group { id: cache.group, name, replicated: false, backups: 0, memory_only: true, label: None, partitions };
    let snapshot = |&number: &u32| {
        let (partition, columns) = (Partition::new(&Memory::unlimited()), cache.schema.all());
        let mut rows = cache.schema.batch(&columns).unwrap();
        for id in (0..ROWS).filter(|id| place(id % 100) == number) {
            rows.columns.iter_mut().zip([id, id % 100, id]).for_each(|(to, n)| to.push(ValueRef::Int(n)).unwrap());
        }
        partition.set_caches(std::slice::from_ref(&cache));
        partition.apply(&[Change { cache: id, kind: ChangeKind::Put, columns, rows }]);
        (number, partition.snapshot())
    };
    let (partitions, group) = (numbers.iter().map(snapshot).collect(), Arc::new(group));
    let (caches, groups) = ([cache].into_iter().collect(), BTreeMap::from([(group.id, group.clone())]));
    let map = Arc::new(ClusterMap { caches, groups, ..ClusterMap::default() });
    let scope = Scope { map, group, partitions, keys: keys.iter().copied().map(Value::Int).collect(), writes };
    Session::new(scope, Arc::new(Alone), &Memory::unlimited())
}

fn place(owner: i64) -> u32 {
    partition_of(ValueRef::Int(owner), PARTITIONS)
}

fn ints(numbers: &[i64]) -> Vec<u8> {
    let mut packed = Vec::new();
    numbers.iter().for_each(|&number| cells::push(&mut packed, ValueRef::Int(number)));
    packed
}

/// The first column of all the rows from this batch on, in order.
fn drain(session: &mut Session, (mut batch, mut rest): (Batch, u32)) -> Vec<i64> {
    let mut found = Vec::new();
    loop {
        let wasmgrid_record::Values::I64(ids) = batch.columns[0].values() else { panic!("the ids are ints") };
        found.extend(ids);
        if rest == 0 {
            found.sort_unstable();
            return found;
        }
        (batch, rest) = session.next(rest).unwrap();
    }
}

#[test]
fn scans_lookups_counts_and_gets_agree_on_the_scope() {
    let all = &[0, 1, 2, 3][..];
    for (numbers, keys) in
        [(all, &[][..]), (&[1, 3], &[]), (&[place(7)], &[7]), (all, &[7, 7]), (all, &[9, 7, 1, 2, 7, 3])]
    {
        let within = |id: &i64| numbers.contains(&place(id % 100)) && (keys.is_empty() || keys.contains(&(id % 100)));
        let mut session = session(numbers, keys, false);
        let cache = session.open("ROWS", &[]).unwrap();
        let (scan, right) = (session.scan(cache).unwrap(), Vec::from_iter((0..ROWS).filter(within)));
        assert_eq!(drain(&mut session, scan), right);
        assert_eq!((session.count(cache), session.read().rows), (Ok(right.len() as u64), right.len() as u64));
        let lookup = session.lookup(cache, "amount", &ints(&[107]), &ints(&[15_007]), 1).unwrap();
        assert_eq!(drain(&mut session, lookup), Vec::from_iter((108..=15_007).filter(within)));
        for id in 0..100 {
            assert_eq!(session.get(cache, &ints(&[id, id])).ok(), within(&id).then(|| ints(&[id, id, id])));
        }
    }
}

#[test]
fn a_key_beside_the_row_fills_in_its_columns_and_must_agree_with_it() {
    let mut session = session(&[place(7)], &[7], true);
    let cache = session.open("rows", &["amount", "id"].map(FieldDef::named)).unwrap();
    for (key, row, cause) in [
        (&[][..], &[5, 7][..], "pass the key"),
        (&[8, 7], &[5, 7], "its key has 8"),
        (&[7, 8], &[5, 7], "outside this job's scope"),
        (&[7, 7], &[5], "2 fields"),
        (&[7, 7], &[5, 7, 7], "2 fields"),
    ] {
        let error = session.put(cache, &ints(key), &ints(row)).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    session.put(cache, &ints(&[7, 7]), &ints(&[5, 7])).unwrap();
    assert_eq!(session.get(cache, &ints(&[7, 7])), Ok(ints(&[5, 7])));
    assert_eq!([(); 2].map(|()| session.delete(cache, &ints(&[107, 7]))), [Ok(true), Ok(false)]);
    assert_eq!(session.into_changes()[0].1.iter().map(|change| change.rows.len()).collect::<Vec<_>>(), [1, 1]);
}

#[test]
fn a_writer_of_several_keys_gives_its_changes_by_partition() {
    let keys: Vec<i64> = (0..50).rev().collect();
    let mut session = session(&[0, 1, 2, 3], &keys, true);
    assert_eq!(session.affinity_keys(), ints(&keys));
    let cache = session.open("rows", &[]).unwrap();
    let scan = session.scan(cache).unwrap();
    let written = || keys.iter().copied().filter(|&owner| place(owner) != 2);
    written().for_each(|owner| session.put(cache, &[], &ints(&[-1, owner, 5])).unwrap());
    assert!(session.put(cache, &[], &ints(&[-1, 50, 5])).unwrap_err().message().contains("50 other affinity keys"));
    assert_eq!(drain(&mut session, scan), Vec::from_iter((0..ROWS).filter(|id| id % 100 < 50)));
    assert_eq!(session.count(cache), Ok(ROWS as u64 / 2 + written().count() as u64));

    let changes = session.into_changes();
    assert_eq!(changes.iter().map(|(number, _)| *number).collect::<Vec<_>>(), [0, 1, 3]);
    for (number, changes) in changes {
        let owners = changes[0].column(1).unwrap();
        let right: Vec<_> = written().filter(|&owner| place(owner) == number).map(ValueRef::Int).collect();
        assert!(owners.len() == right.len() && (0..owners.len()).all(|row| right.contains(&owners.get(row))));
    }
}

#[test]
fn a_session_that_takes_up_what_another_opened_answers_as_a_new_one_does() {
    let field = |name, code, marks| FieldDef::from_codes(name, (code, 0, 0), marks).unwrap();
    let choices = [
        vec![],
        vec![field("amount", 2, 0)],
        vec![field("AMOUNT", 0, 0)],
        vec![field("amount", 5, 0)],
        vec![field("amount", 2, 2)],
        vec![field("id", 2, 0)],
        vec![field("id", 2, 0), field("amount", 2, 0)],
        vec![field("id", 0, 0), field("owner", 0, 0), field("amount", 0, 0)],
    ];
    let (scope, mut random) = (session(&[place(7)], &[7], false).scope().clone(), fastrand::Rng::with_seed(1));
    let mut opened = Opened::default();
    for _ in 0..300 {
        let [mut new, mut used] = [(); 2].map(|()| Session::new(scope.clone(), Arc::new(Alone), &Memory::unlimited()));
        used.reuse(opened);
        for _ in 0..3 {
            let (fields, handle, id) = (random.choice(&choices).unwrap(), random.u32(..3), random.i64(7..9));
            let answers = [&mut new, &mut used].map(|it| (it.get(handle, &ints(&[id, 7])), it.open("rows", fields)));
            assert_eq!(answers[0], answers[1]);
        }
        opened = used.close_all();
    }
}

#[test]
fn only_so_many_scans_are_open_at_once() {
    let mut session = session(&[0, 1, 2, 3], &[], false);
    let cache = session.open("rows", &[FieldDef::named("id")]).unwrap();
    let open: Vec<u32> = (0..100).map_while(|_| Some(session.scan(cache).ok()?.1)).collect();
    assert_eq!(open.len(), 64);
    session.close(open[9]);
    assert!(session.next(open[9]).is_err());
    assert!(session.scan(cache).is_ok());
}

#[test]
fn no_handle_or_cells_make_it_panic_or_let_a_write_out_of_its_scope() {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    for writes in [false, true] {
        let mut session = session(&[place(1)], &[1], writes);
        session.open("rows", &[]).unwrap();
        session.open("rows", &[FieldDef::named("amount")]).unwrap();
        for _ in 0..20_000 {
            let [a, b] = [(); 2].map(|()| {
                let mut packed = ints(&[(); 3].map(|()| random.i64(0..3))[..random.usize(..=3)]);
                if !packed.is_empty() && random.u8(..4) == 0 {
                    let at = random.usize(..packed.len());
                    packed[at] = random.u8(..10);
                }
                packed
            });
            let number = random.u32(..4);
            match random.u8(..8) {
                0 => drop(session.get(number, &a)),
                1 => drop(session.put(number, &a, &b)),
                2 => drop(session.insert(number, &a, &b)),
                3 => drop(session.delete(number, &a)),
                4 => drop(session.lookup(number, "amount", &a, &b, random.u32(..5))),
                5 => drop(session.get_many(number, &[a, b].concat(), &[random.u32(..3) * 9, random.u32(..30)])),
                6 => {
                    drop(session.scan_where(number, [("amount", random.u32(..13), &a[..])].into_iter(), random.bool()))
                }
                _ => drop(session.next(number)),
            }
        }
        let changes = session.into_changes();
        assert_eq!(changes.is_empty(), !writes);
        for owners in changes.iter().flat_map(|(_, changes)| changes).map(|change| change.column(1).unwrap()) {
            assert!((0..owners.len()).all(|row| owners.get(row) == ValueRef::Int(1)));
        }
    }
}
