//! Segments that come from elsewhere, or go there.

use std::collections::BTreeMap;

use wasmgrid_model::{ChangeKind, Memory};
use wasmgrid_record::{Column, Type, Value};
use wasmgrid_store::Segment;

use crate::{cache, change, for_seeds, partition, rows_of, through_bytes, value};

#[test]
fn adopted_segments_replace_rows_and_are_read_back_in_parts() {
    for_seeds(30, |random| {
        let ty = random.choice([Type::Int, Type::Text, Type::Date]).unwrap();
        let items = cache(1, "items", &format!("n int, owner {ty}, version int"), "n,owner", None);
        let (store, mut model) = (partition(&Memory::unlimited(), &[&items]), BTreeMap::new());
        let row = |(owner, n): (i64, i64), version| vec![Value::Int(n), value(ty, owner), Value::Int(version)];
        for version in 0..12 {
            let (count, first) = (random.choice([2, 40, 300]).unwrap(), random.i64(-100..0));
            let keys: Vec<_> = (0..count).map(|_| (random.i64(first..first + 150), random.i64(-2..2))).collect();
            let kind = if random.u8(..4) == 0 { ChangeKind::Delete } else { ChangeKind::Put };
            let written = change(&items, kind, &[0, 1, 2], keys.iter().map(|&key| row(key, version)));
            match kind {
                ChangeKind::Put => model.extend(keys.iter().map(|&key| (key, version))),
                _ => model.retain(|key, _| !keys.contains(key)),
            }
            if kind == ChangeKind::Put && random.u8(..4) > 0 {
                let segment = &Segment::seal_hastily(&items.schema, &[0, 1, 2], &written.rows)[0];
                store.adopt(items.id, through_bytes(segment, &items));
            } else {
                store.apply(&[written]);
            }

            let snapshot = store.snapshot();
            let expected: Vec<_> = model.iter().map(|(&key, &version)| row(key, version)).collect();
            assert_eq!(snapshot.len(items.id), model.len() as u64);
            let (segments, rest) = snapshot.parts(items.id, &[0, 1, 2]).unwrap();
            let read = |segment: &Segment| Segment::read_rows(&segment.to_bytes(), &items.schema, &[0, 1, 2]).unwrap();
            let found = rows_of(segments.iter().map(read).chain(rest.batches()));
            assert!(found.len() == expected.len() && expected.iter().all(|row| found.contains(row)));

            let mut owners = Column::new(ty);
            (-220..220).for_each(|twice| owners.push(value(ty, twice >> 1).as_ref()).unwrap());
            let lacks = |&at: &u32| model.keys().all(|&(owner, _)| owner != (i64::from(at) - 220) >> 1);
            assert_eq!(snapshot.lacking(items.id, &owners).unwrap(), Vec::from_iter((0..440).filter(lacks)));
        }
    });
}
