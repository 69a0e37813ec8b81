use wasmgrid_sdk::testing::{Grid, Scope};
use wasmgrid_sdk::{Condition, Context, Decimal, Record, Result, Row, Text, Transaction, col};

use crate::{Invoice, assert_fails, shop};

#[derive(Record)]
struct Noted {
    id: i64,
    #[affinity]
    customer_id: i64,
    total: Decimal,
    note: Option<Text>,
}

fn noted_shop() -> Result<Grid> {
    let mut grid = shop(0);
    grid.load("invoices", (0..3000).map(|id| (id, id % 10, id % 100, (id % 7 != 0).then(|| format!("é{id}")))))?;
    Ok(grid)
}

type Model = fn(&Noted) -> bool;

fn cases() -> Vec<(Condition, Model)> {
    fn note(row: &Noted, test: impl FnOnce(&Text) -> bool) -> bool {
        row.note.as_ref().is_some_and(test)
    }
    vec![
        (col("total").eq(47), |row| row.total == 47.into()),
        (col("total").lt(60), |row| row.total < 60.into()),
        (col("total").le(47), |row| row.total <= 47.into()),
        (col("total").gt(20), |row| row.total > 20.into()),
        (col("TOTAL").ge(47), |row| row.total >= 47.into()),
        (col("customer_id").is_in([3, 7, 99]), |row| [3, 7].contains(&row.customer_id)),
        (col("id").is_in(None::<i64>), |_| false),
        (col("id").is_not_in([3, 13]), |row| ![3, 13].contains(&row.id)),
        (col("note").ne("é13"), |row| note(row, |note| note != "é13")),
        (col("note").is_null(), |row| row.note.is_none()),
        (col("note").is_not_null(), |row| row.note.is_some()),
        (col("note").starts_with("é1"), |row| note(row, |note| note.starts_with("é1"))),
        (col("note").ends_with("3"), |row| note(row, |note| note.ends_with('3'))),
        (col("note").contains("47"), |row| note(row, |note| note.contains("47"))),
    ]
}

fn ids(rows: impl Iterator<Item = i64>) -> Vec<i64> {
    let mut ids = Vec::from_iter(rows);
    ids.sort_unstable();
    ids
}

#[test]
fn each_pair_of_conditions_picks_what_the_job_would() -> Result<()> {
    let grid = noted_shop()?;
    for scope in [Scope::All, Scope::keys([3, 4, 7])] {
        grid.run("invoices", scope, |cx: &Context| {
            let (invoices, all) = (cx.cache::<Invoice>("invoices")?, Vec::from_iter(cx.cache("invoices")?.scan()));
            for (first, passes_first) in cases() {
                for (second, passes_second) in cases() {
                    let picked = invoices.filter(first.clone()).filter(second.clone()).scan()?;
                    let right = all.iter().filter(|row| passes_first(row) && passes_second(row));
                    assert_eq!(ids(picked.map(|row| row.id)), ids(right.map(|row| row.id)), "{first:?} {second:?}");
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_filter_sees_the_jobs_writes_and_can_be_folded() -> Result<()> {
    shop(100).run("invoices", Scope::keys([1, 2, 3]), |tx: &Transaction| {
        let invoices = tx.cache::<Invoice>("invoices")?;
        invoices.put(&Invoice { id: 1, customer_id: 1, total: 500.into() })?;
        let large =
            invoices.filter(col("total").ge(93)).fold_by_affinity(Decimal::ZERO, |sum, row| *sum += row.total)?;
        assert_eq!(large.collect::<Vec<_>>(), [(1, 500.into()), (3, 93.into())]);
        Ok(())
    })
}

#[test]
fn a_condition_that_does_not_fit_is_refused() -> Result<()> {
    shop(0).run("invoices", Scope::All, |cx: &Context| {
        let invoices = cx.cache::<Row>("invoices")?;
        for (condition, cause) in [
            (col("totl").eq(1), "`total`"),
            (col("total").gt(Decimal::new(1, 3)), "does not fit"),
            (col("id").contains("1"), "`id`"),
            (col("note").eq(None::<&str>), "is_null"),
            (col("id").is_in(0..5000), "at most 4096"),
            (col("note").eq("x".repeat(1 << 20)), "1 MiB"),
        ] {
            assert_fails(invoices.filter(condition).scan(), cause);
        }
        let many = (0..64).fold(invoices.filter(col("id").ne(0)), |rows, id| rows.filter(col("id").ne(id)));
        assert_fails(many.batches(), "64 conditions");
        Ok(())
    })
}
