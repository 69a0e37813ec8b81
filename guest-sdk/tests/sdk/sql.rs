use wasmgrid_sdk::testing::Scope;
use wasmgrid_sdk::{Context, Result, Row, Transaction};

use crate::{Invoice, assert_fails, shop};

#[test]
fn a_query_sees_the_scope_and_the_jobs_writes() -> Result<()> {
    shop(30).run("invoices", Scope::key(3), |tx: &Transaction| {
        let new = Invoice { id: 99, customer_id: 3, total: 100.into() };
        tx.cache("invoices")?.put(&new)?;
        let large = tx.sql("select note, total, customer_id, id from invoices where total > $1").bind(50);
        assert_eq!(large.fetch::<Invoice>()?, [new]);

        let query =
            "select name, sum(total) as revenue from invoices join customers c on c.id = customer_id group by 1";
        let rows = tx.sql(query).fetch::<Row>()?;
        assert_eq!(serde_json::to_string(&rows)?, r#"[{"name":"customer 3","revenue":"139.00"}]"#);
        assert!(tx.sql("select * from customers where name = $1").bind("' or ''='").fetch::<Row>()?.is_empty());
        Ok(())
    })
}

#[test]
fn a_writer_writes_in_its_scope_and_a_statement_that_fails_changes_nothing() -> Result<()> {
    let grid = shop(30);
    grid.run("invoices", Scope::key(3), |tx: &Transaction| {
        let run = |text| tx.sql(text).fetch::<Row>();
        assert_eq!(tx.sql("update invoices set total = 1 returning *").fetch::<Invoice>()?.len(), 3);
        run("insert into invoices (id, customer_id, total) values (99, 3, 10)")?;
        assert_fails(run("insert into invoices (id, customer_id, total) values (98, 3, 1), (97, 4, 1)"), "outside");
        assert_fails(run("insert into invoices (id, customer_id, total) values (98, 3, 1), (99, 3, 1)"), "already has");
        assert_fails(run("update invoices set customer_id = 4"), "outside");
        assert_fails(run("delete from customers"), "delete those first");
        assert_fails(run("truncate invoices"), "cannot run here");
        Ok(())
    })?;
    grid.run("invoices", Scope::key(3), |cx: &Context| {
        assert_fails(cx.sql("delete from invoices where false").fetch::<Row>(), "may only read");
        let sum = cx.sql("select sum(total) from invoices").fetch::<Row>()?;
        assert_eq!(serde_json::to_string(&sum)?, r#"[{"sum":"13.00"}]"#);
        Ok(())
    })
}

#[test]
fn a_query_is_refused_if_it_leaves_the_scope_or_disagrees_with_its_record() -> Result<()> {
    shop(20_000).run("invoices", Scope::All, |cx: &Context| {
        let fetch = |query| cx.sql(query).fetch::<Invoice>();
        assert_eq!(fetch("select * from invoices")?.len(), 20_000);
        assert_fails(fetch("select * from orders"), "not colocated");
        assert_fails(fetch("select id from invoices"), "no column `customer_id`");
        assert_fails(fetch("select id, customer_id, note as total from invoices"), "field `total` is decimal");
        Ok(())
    })
}
