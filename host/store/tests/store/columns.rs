//! Batches against plain vectors of values.

use fastrand::Rng;
use wasmgrid_record::{Batch, Column, Type, Value, Values};

use crate::{TYPES, for_seeds, rows_of, value};

/// Rows of every type, with no nulls, some or all.
pub fn random_batch(random: &mut Rng) -> Batch {
    let (mut batch, rows) = (Batch::new(TYPES), random.usize(..40));
    for column in &mut batch.columns {
        let nulls = random.choice([0.0, 0.1, 0.5, 1.0]).unwrap();
        for _ in 0..rows {
            let cell = if random.f64() < nulls { Value::Null } else { value(column.ty(), random.i64(-999..999)) };
            column.push(cell.as_ref()).unwrap();
        }
    }
    batch
}

#[test]
fn a_batch_follows_a_plain_vector() {
    for_seeds(100, |random| {
        let (mut batch, mut model) = (Batch::new(TYPES), Vec::new());
        for _ in 0..12 {
            let source = random_batch(random);
            let (rows, end) = (rows_of([source.clone()]), random.usize(..=source.len()));
            match random.u8(..4) {
                0 => {
                    let run = random.usize(..=end)..end;
                    batch.extend_from(&source, run.clone());
                    model.extend_from_slice(&rows[run]);
                }
                1 => {
                    let listed: Vec<u32> = (0..end).map(|_| random.u32(..end as u32)).collect();
                    batch.gather_from(&source, &listed);
                    model.extend(listed.iter().map(|&row| rows[row as usize].clone()));
                }
                2 => {
                    batch.columns.iter_mut().for_each(|column| column.extend_nulls(end));
                    model.resize(model.len() + end, vec![Value::Null; TYPES.len()]);
                }
                _ => {
                    batch.truncate(end);
                    model.truncate(end);
                }
            }
            batch.check().unwrap();
            assert_eq!(rows_of([batch.clone()]), model);
        }
    });
}

#[test]
fn a_column_that_passes_its_check_can_be_read() {
    for_seeds(20, |random| {
        let mut passed = 0;
        for _ in 0..2000 {
            let data: String = (0..random.usize(..3)).map(|_| random.choice(['a', 'é']).unwrap()).collect();
            let offsets = (0..random.usize(..4)).map(|_| random.u32(..4)).collect();
            let nulls = (0..random.usize(..2)).map(|_| random.u8(..4)).collect();
            let column = Column::from_parts(Type::Text, Values::Text { offsets, data }, nulls);
            if column.check().is_ok() {
                let mut copy = Column::new(Type::Text);
                copy.extend_from(&column, 0..column.len());
                assert!((0..column.len()).all(|row| copy.get(row) == column.get(row)));
                passed += 1;
            }
        }
        assert!(passed > 0);
    });
}

#[test]
fn values_outside_the_type_fail_the_check() {
    for (ty, values) in [
        (Type::Decimal { precision: 2, scale: 0 }, Values::I64(vec![-100])),
        (Type::Decimal { precision: 20, scale: 0 }, Values::I64(vec![1])),
        (Type::Date, Values::I32(vec![i32::MAX])),
        (Type::Timestamp, Values::I64(vec![i64::MIN])),
        (Type::Int, Values::F64(vec![1.0])),
    ] {
        assert!(Column::from_parts(ty, values, Vec::new()).check().is_err(), "{ty}");
    }
}
