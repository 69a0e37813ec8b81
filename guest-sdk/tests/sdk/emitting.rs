//! The rows that a job emits, on the test grid.

use wasmgrid_sdk::testing::Scope;
use wasmgrid_sdk::{Context, Decimal, Record, Result, Row, Transaction, Value, job};

use crate::{Invoice, assert_fails, shop};

#[derive(Debug, PartialEq, Record)]
struct Loose {
    id: i64,
    value: Value,
}

#[job(emits = Invoice)]
fn list(cx: &Context) -> Result<u64> {
    let invoices = cx.cache::<Invoice>("invoices")?;
    invoices.scan().try_for_each(|invoice| cx.emit(&invoice))?;
    Ok(invoices.len())
}

#[job(emits = Invoice)]
fn misdeclared(tx: &Transaction) -> Result<()> {
    tx.cache::<Invoice>("invoices")?.delete((3, 3))?;
    tx.emit(&Loose { id: 1, value: Value::Null })
}

#[job]
fn whole(cx: &Context) -> Result<()> {
    cx.cache::<Row>("invoices")?.scan().try_for_each(|row| cx.emit(&row))
}

/// Emits what it can, and returns why it could not emit the rest.
#[job]
fn mixed(cx: &Context) -> Result<Vec<String>> {
    let fine = Value::Decimal("0.000000000001".parse()?);
    let values = [Value::Null, Value::Int(2), Value::Bool(true), fine, Value::Int(5)];
    let outcomes = (0..).zip(values).map(|(id, value)| cx.emit(&Loose { id, value })).collect::<Vec<_>>();
    let other = cx.emit(&Invoice { id: 1, customer_id: 1, total: Decimal::ZERO });
    Ok(outcomes.into_iter().chain([other]).filter_map(Result::err).map(|error| error.to_string()).collect())
}

#[test]
fn every_row_comes_once_however_many_there_are() -> Result<()> {
    for count in [0, 1, 40_000] {
        let mut results = shop(count).broadcast::<list>("invoices", ())?;
        let mut rows: Vec<Invoice> = results.rows()?;
        rows.sort_by_key(|invoice| invoice.id);
        assert!(rows.into_iter().eq((0..count).map(|id| Invoice { id, customer_id: id % 10, total: id.into() })));
        assert_eq!(results.parts::<i64>()?.iter().sum::<i64>(), count);
    }
    Ok(())
}

#[test]
fn rows_that_nobody_takes_or_that_were_not_declared_are_an_error() -> Result<()> {
    let grid = shop(10);
    assert_fails(grid.affinity_call::<list>("invoices", 3, ())?.value::<u64>(), "nobody asked for");
    assert_fails(grid.run("invoices", Scope::All, list), "nobody asked for");
    assert_fails(grid.affinity_call::<misdeclared>("invoices", 3, ()), "but it emitted (id, value)");
    assert_eq!(grid.rows::<Invoice>("invoices")?.len(), 10);
    Ok(())
}

#[test]
fn a_column_with_no_type_takes_that_of_its_values() -> Result<()> {
    let grid = shop(10);
    let rows: Vec<Row> = grid.affinity_call::<whole>("invoices", 3, ())?.rows()?;
    assert_eq!((rows.len(), rows[0].get("total")?, rows[0].get("note")?), (1, Decimal::from(3), None::<String>));

    let mut results = grid.affinity_call::<mixed>("invoices", 3, ())?;
    let shown: Vec<_> = results.rows::<Loose>()?.iter().map(|row| (row.id, row.value.as_ref().quoted())).collect();
    let wanted = [(0, "null"), (1, "2.000000000000"), (3, "0.000000000001"), (4, "5.000000000000")];
    assert_eq!(shown, wanted.map(|(id, value)| (id, value.to_owned())));
    let errors: Vec<String> = results.value()?;
    assert!(
        errors.len() == 2 && errors[0].contains("column `value`") && errors[1].contains("(id, value)"),
        "{errors:?}"
    );
    Ok(())
}
