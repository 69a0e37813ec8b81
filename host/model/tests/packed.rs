//! Rows that are packed, as messages and logs hold them.

use wasmgrid_model::{CacheId, Change, ChangeKind, PackedRow};
use wasmgrid_record::{Batch, Column, Value};

const CELLS: [(&str, &str); 9] = [
    ("bool", "true"),
    ("int", "-300"),
    ("float", "1.5"),
    ("decimal(12,2)", "7.25"),
    ("decimal(38,0)", "-99999999999999999999999999999999999999"),
    ("text", "né"),
    ("bytes", "0x00ff"),
    ("date", "1970-01-03"),
    ("timestamp", "1970-01-01T00:00:01Z"),
];

/// Each listed cell at its own position, or a null in its place.
fn change(cells: impl Iterator<Item = (usize, bool)>) -> Change {
    let mut change =
        Change { cache: CacheId(3), kind: ChangeKind::Insert, columns: Vec::new(), rows: Batch::default() };
    for (at, null) in cells {
        let mut column = Column::new(CELLS[at].0.parse().unwrap());
        let value = if null { Value::Null } else { Value::parse(column.ty(), CELLS[at].1).unwrap() };
        column.push(value.as_ref()).unwrap();
        change.columns.push(at as u16);
        change.rows.columns.push(column);
    }
    change
}

fn any_change(random: &mut fastrand::Rng) -> Change {
    change((0..random.usize(..6)).map(|_| (random.usize(..CELLS.len()), random.u8(..4) == 0)))
}

fn bytes_of(row: &PackedRow) -> Vec<u8> {
    postcard::from_bytes(&postcard::to_stdvec(row).unwrap()).unwrap()
}

#[test]
fn a_row_comes_back_as_it_was_whatever_was_unpacked_before() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let change = any_change(&mut random);
        assert_eq!(PackedRow::of(&change).with(Change::clone), Ok(change));
    }
}

#[test]
fn damaged_bytes_are_refused_or_give_sound_columns() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..5000 {
        let mut bytes = bytes_of(&PackedRow::of(&any_change(&mut random)));
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
        bytes.truncate(bytes.len() - random.usize(..2));
        let row: PackedRow = postcard::from_bytes(&postcard::to_stdvec(&bytes).unwrap()).unwrap();
        assert!(row.with(|change| change.rows.check().is_ok()).unwrap_or(true), "{row:?}");
    }
}

#[test]
fn the_layout_that_logs_hold_stays() {
    let row = PackedRow::of(&change([0, 1, 2, 3, 5, 6, 7, 8].map(|at| (at, false)).into_iter().chain([(4, true)])));
    let cells: [&[u8]; 10] = [
        &[3, 1],
        &[0, 0, 1, 1],
        &[1, 1, 2, 215, 4],
        &[2, 2, 3, 0, 0, 0, 0, 0, 0, 248, 63],
        &[3, 3, 12, 2, 4, 170, 11, 2],
        &[5, 4, 5, 3, 110, 195, 169],
        &[6, 5, 6, 2, 0, 255],
        &[7, 6, 7, 4],
        &[8, 7, 8, 128, 137, 122],
        &[4, 3, 38, 0, 0],
    ];
    assert_eq!(bytes_of(&row), cells.concat());
}
