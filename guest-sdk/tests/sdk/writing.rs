use wasmgrid_sdk::testing::Scope;
use wasmgrid_sdk::{AffinityKey, ErrorKind, Record, Result, Row, Transaction};

use crate::{Invoice, assert_fails, shop};

fn invoice(id: i64, customer_id: i64) -> Invoice {
    Invoice { id, customer_id, total: 1.into() }
}

#[test]
fn a_transaction_reads_its_own_writes_and_commits_them() -> Result<()> {
    let grid = shop(10);
    grid.run("invoices", Scope::key(1), |tx: &Transaction| {
        let invoices = tx.cache("invoices")?;
        invoices.insert(&invoice(100, 1))?;
        assert_eq!(invoices.insert(&invoice(100, 1)).unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!((invoices.delete((1, 1))?, invoices.delete((1, 1))?), (true, false));
        assert_eq!(invoices.scan().collect::<Vec<_>>(), [invoice(100, 1)]);
        Ok(())
    })?;
    let rows = grid.rows::<Invoice>("invoices")?;
    assert!(rows.len() == 10 && rows.contains(&invoice(100, 1)));
    Ok(())
}

#[test]
fn a_scan_does_not_meet_the_rows_written_during_it() -> Result<()> {
    shop(50_000).run("invoices", Scope::key(1), |tx: &Transaction| {
        let invoices = tx.cache::<Invoice>("invoices")?;
        invoices.scan().try_for_each(|old| invoices.put(&invoice(-old.id, 1)))?;
        assert_eq!(invoices.len(), 10_000);
        Ok(())
    })
}

#[test]
fn an_error_a_panic_or_a_broken_rule_leaves_nothing() -> Result<()> {
    type Fault = fn(&Transaction) -> Result<()>;
    let faults: [(Fault, &str); 5] = [
        (|_| Err("second thoughts".into()), "second thoughts"),
        (|_| panic!("a needle"), "a needle"),
        (|tx| tx.cache("invoices")?.put(&invoice(1, 2)), "outside this job's scope"),
        (|tx| tx.cache::<Row>("countries")?.delete("JP").map(drop), "replicated"),
        (|tx| tx.cache::<Row>("customers")?.delete(1).map(drop), "invoices"),
    ];
    let grid = shop(0);
    for (fault, cause) in faults {
        let job = |tx: &Transaction| tx.cache("invoices")?.put(&invoice(1, 1)).and_then(|()| fault(tx));
        assert_fails(grid.run("invoices", Scope::key(1), job), cause);
        assert_eq!(grid.rows::<Invoice>("invoices")?, []);
    }
    assert_fails(grid.run("invoices", Scope::All, |_: &Transaction| Ok(())), "by affinity key or by partition");
    Ok(())
}

#[test]
fn a_write_sets_only_the_columns_that_it_names() -> Result<()> {
    #[derive(Record)]
    struct Note {
        note: String,
    }
    shop(10).run("invoices", Scope::key(1), |tx: &Transaction| {
        let (notes, note) = (tx.cache("invoices")?, Note { note: "paid".into() });
        assert_fails(notes.put(&note), "column `id`");
        notes.put_at(AffinityKey::new(1, 1), &note)?;

        let totals = tx.columns("invoices", &["total", "id", "customer_id"])?;
        totals.put(totals.new_row().set("id", 1)?.set("customer_id", 1)?.set("total", 5)?)?;
        let row = tx.cache::<Row>("invoices")?.get((1, 1))?.unwrap();
        assert_eq!(serde_json::to_string(&row)?, r#"{"id":1,"customer_id":1,"total":"5.00","note":"paid"}"#);
        assert_fails(totals.put(&row), "no column `note`");
        Ok(())
    })
}

#[test]
fn a_transaction_over_several_keys_commits_in_all_their_partitions_or_in_none() -> Result<()> {
    let (grid, keys) = (shop(0), [5, 1, 2, 3, 1, 4]);
    let bill_each = |tx: &Transaction| {
        assert!(tx.partitions().len() > 1);
        assert_fails(tx.affinity_key::<i64>(), "one affinity key, but was called with");
        assert_fails(tx.cache("invoices")?.put(&invoice(1, 6)), "affinity keys 5, 1, 2, 3, 4");
        tx.affinity_keys()?.into_iter().try_for_each(|key| tx.cache("invoices")?.insert(&invoice(1, key)))
    };
    // No customer has any of these ids, and they lie in different partitions.
    for orphan in 100..108 {
        assert_fails(grid.run("invoices", Scope::keys(keys.into_iter().chain([orphan])), bill_each), "customers");
        assert_eq!(grid.rows::<Invoice>("invoices")?, []);
    }
    grid.run("invoices", Scope::keys(keys), bill_each)?;
    assert_eq!(grid.rows::<Invoice>("invoices")?.len(), 5);
    assert_fails(grid.run("invoices", Scope::Keys(Vec::new()), bill_each), "at least one");
    Ok(())
}

#[test]
fn only_a_writer_is_called_with_several_keys() {
    #[wasmgrid_sdk::job]
    fn look(_: &wasmgrid_sdk::Context) -> Result<()> {
        Ok(())
    }
    assert_fails(shop(0).affinity_call_many::<look>("invoices", [1, 2], ()), "for a job that writes");
}

#[test]
fn a_new_row_gets_its_defaults_and_a_key_within_the_scope() -> Result<()> {
    #[derive(Record)]
    struct Text {
        text: String,
    }
    #[derive(Record)]
    struct Note {
        id: i64,
        text: String,
        stars: i64,
        token: wasmgrid_sdk::Uuid,
    }
    let mut grid = shop(0);
    let columns = "id serial, text varchar(4), stars int not null default 3, token uuid default gen_random_uuid()";
    grid.new_cache("notes", columns).key(["id"]).partitions(8).create()?;
    let add = |tx: &Transaction, text: &str| tx.cache("notes")?.put(&Text { text: text.into() });
    grid.run("notes", Scope::Partitions(vec![5]), |tx: &Transaction| {
        (0..20).try_for_each(|_| add(tx, "new"))?;
        assert_fails(add(tx, "too long"), "character varying(4)");
        let notes = tx.cache::<Note>("notes")?;
        let first = notes.scan().next().unwrap();
        tx.cache("notes")?.put_at(first.id, &Text { text: "old".into() })?;
        assert!(notes.get(first.id)?.is_some_and(|note| note.token == first.token && note.text == "old"));
        Ok(())
    })?;
    let notes = grid.rows::<Note>("notes")?;
    assert!(notes.len() == 20 && notes.iter().all(|note| note.stars == 3));
    assert_fails(grid.run("notes", Scope::key(1), |tx: &Transaction| add(tx, "")), "outside this job's scope");
    Ok(())
}
