//! One call of the SDK at a time, by name, over the caches of the `wide` benchmark. Each gives a count of rows.

use wasmgrid_sdk::record::FieldType;
use wasmgrid_sdk::{AsValue, Context, Decimal, Field, Record, Result, Row, Transaction, Value, ValueRef, job};

/// An int or a text, as the shape has it.
#[derive(PartialEq)]
struct Id(Value);

impl AsValue for Id {
    fn as_value(&self) -> ValueRef<'_> {
        self.0.as_ref()
    }
}

impl Field for Id {
    const TYPE: FieldType = FieldType::Any;

    fn from_value(value: ValueRef<'_>) -> Option<Self> {
        Some(Self(value.to_value()))
    }
}

#[derive(Record)]
struct Item {
    #[key]
    id: Id,
    #[affinity]
    owner: Id,
    amount: Decimal,
}

#[job(reduce = add)]
pub fn read(cx: &Context, call: String) -> Result<usize> {
    let items = cx.cache::<Item>("items")?;
    Ok(match &*call {
        "len" => items.len() as usize,
        "scan" => items.scan().filter(|item| !item.amount.is_negative()).count(),
        "scan by name" => cx.cache::<Row>("items")?.scan().count(),
        "batches" => cx.cache::<Row>("items")?.batches().map(|batch| batch.rows()).sum(),
        "fold_by_affinity" => items.fold_by_affinity::<Id, usize>(0, |n, _| *n += 1)?.map(|(_, n)| n).sum(),
        "get" => {
            items.scan().try_fold(0, |n, item| items.get((item.id, item.owner)).map(|row| n + row.iter().len()))?
        }
        "find" => items.find("kind", "k3")?.count(),
        "range" => items.range("amount", 10..12)?.count(),
        "sql" => cx.sql("select kind, sum(amount) as total from items group by kind").fetch::<Row>()?.len(),
        other => return Err(format!("there is no call {other:?}").into()),
    })
}

#[job(reduce = add)]
pub fn write(tx: &Transaction) -> Result<usize> {
    let items = tx.cache::<Item>("items")?;
    items.scan().try_fold(0, |n, item| items.put(&item).map(|()| n + 1))
}

fn add(parts: Vec<usize>) -> usize {
    parts.iter().sum()
}
