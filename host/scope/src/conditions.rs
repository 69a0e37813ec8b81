//! A guest's conditions, as the store takes them. The store checks that their values fit their columns.

use std::ops::Bound::{self, Excluded, Included, Unbounded};

use wasmgrid_model::{Error, Result, Schema};
use wasmgrid_record::Value;
use wasmgrid_store::{Condition, Test};

use crate::values;

const CONDITIONS_MAX: usize = 64;
/// The values of all a scan's conditions, which are held for as long as it is open.
const VALUES_BYTES_MAX: usize = 1 << 20;

/// The conditions of `scan-where`.
pub(crate) fn read<'a>(
    schema: &Schema,
    given: impl ExactSizeIterator<Item = (&'a str, u32, &'a [u8])>,
) -> Result<Vec<Condition>> {
    let too_large = || {
        Error::refused(format!(
            "a filter has at most {CONDITIONS_MAX} conditions, with {} MiB of values; test the rest in the job",
            VALUES_BYTES_MAX >> 20
        ))
    };
    if given.len() > CONDITIONS_MAX {
        return Err(too_large());
    }
    let (mut conditions, mut bytes) = (Vec::<Condition>::new(), 0);
    for (name, code, cells) in given {
        bytes += cells.len();
        if bytes > VALUES_BYTES_MAX {
            return Err(too_large());
        }
        let column = schema.position(name)?;
        let test = test(code, values(cells)?).map_err(|error| error.context(format_args!("the filter on `{name}`")))?;
        if !conditions.iter_mut().any(|earlier| earlier.column == column && narrow(&mut earlier.test, &test)) {
            conditions.push(Condition { column, test });
        }
    }
    Ok(conditions)
}

/// The condition of `lookup`.
pub(crate) fn range(schema: &Schema, column: &str, low: &[u8], high: &[u8], exclusive: u32) -> Result<Condition> {
    if exclusive > 3 {
        return Err(Error::refused(format!("{exclusive} does not say which bounds are exclusive")));
    }
    let test = Test::Range { low: bound(low, exclusive & 1 != 0)?, high: bound(high, exclusive & 2 != 0)? };
    Ok(Condition { column: schema.position(column)?, test })
}

fn test(code: u32, values: Vec<Value>) -> Result<Test> {
    if values.contains(&Value::Null) {
        return Err(Error::refused("nothing compares with a null; test for it with `is_null`"));
    }
    let range = |low, high| Test::Range { low, high };
    Ok(match (code, &values[..]) {
        // As a range it can use an index.
        (1, [value]) => range(Included(value.clone()), Included(value.clone())),
        (1, _) => Test::In(values),
        (2, _) => Test::NotIn(values),
        (3, [value]) => range(Unbounded, Excluded(value.clone())),
        (4, [value]) => range(Unbounded, Included(value.clone())),
        (5, [value]) => range(Excluded(value.clone()), Unbounded),
        (6, [value]) => range(Included(value.clone()), Unbounded),
        (7, []) => Test::Null,
        (8, []) => Test::NotNull,
        (9, [Value::Text(text)]) => Test::Prefix(text.clone()),
        (10, [Value::Text(text)]) => Test::Suffix(text.clone()),
        (11, [Value::Text(text)]) => Test::Contains(text.clone()),
        _ => return Err(Error::refused(format!("there is no test {code} that takes those values"))),
    })
}

/// Gives a range the end that it lacks, if `other` is just that. An index serves a range best with both its ends.
fn narrow(test: &mut Test, other: &Test) -> bool {
    match (test, other) {
        (Test::Range { low: end @ Unbounded, .. }, Test::Range { low: bound, high: Unbounded })
        | (Test::Range { high: end @ Unbounded, .. }, Test::Range { low: Unbounded, high: bound }) => {
            end.clone_from(bound);
            true
        }
        _ => false,
    }
}

fn bound(cells: &[u8], exclusive: bool) -> Result<Bound<Value>> {
    let mut values = values(cells)?;
    match values.pop() {
        None => Ok(Unbounded),
        Some(_) if !values.is_empty() => Err(Error::refused("a bound is one value, or none")),
        Some(value) if exclusive => Ok(Excluded(value)),
        Some(value) => Ok(Included(value)),
    }
}
