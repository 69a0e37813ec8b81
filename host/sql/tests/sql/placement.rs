//! What placement and indexes change: the work, as `EXPLAIN` tells it.

use futures::{StreamExt, TryStreamExt};
use wasmgrid_client::{Alteration, ChangeKind, ColumnDef, Date, Decimal, Grid, Record, Role, Type};
use wasmgrid_workload::{self as workload, load_batches};

use crate::{STAR, answer, batch, eventually, failure, reference, spec, star_report};

async fn explain(grid: &Grid, text: &str) -> String {
    answer(grid.sql(format!("explain analyze {text}"))).await.join("\n")
}

fn figure(plan: &str, name: &str) -> u64 {
    plan.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok()).expect(name)
}

#[tokio::test]
async fn explain_says_where_each_join_runs_and_what_it_moves() {
    let cluster = reference(10_000).await;
    let grid = cluster.grid();
    let loose = spec(
        "loose",
        "invoice_id int, customer_id int, description text, total decimal(12,2), genre_code text, media text",
        "invoice_id",
    );
    load_batches(&grid.create_untyped(&loose).await.unwrap(), [workload::invoices(1..=10_000)]).await.unwrap();
    let shuffled = STAR.replace("from invoices", "from loose");
    assert_eq!(answer(grid.sql(STAR)).await, star_report(10_000));
    assert_eq!(answer(grid.sql(&shuffled)).await, star_report(10_000));

    let (near, far) = (explain(&grid, STAR).await, explain(&grid, &shuffled).await);
    println!("{near}\n{far}");
    assert!(near.contains("local, as both sides are colocated in group `customers`"));
    assert_eq!((near.matches("local, as one side is replicated").count(), near.matches("shuffled").count()), (2, 0));
    assert!(far.contains("shuffled, as groups `loose` and `customers` are not colocated"));
    let moved = |plan| figure(plan, "Bytes moved between nodes");
    assert!(moved(&near) < 80_000 && moved(&far) > 4 * moved(&near));

    for (text, why) in [
        ("countries co left join customers c on c.country_code = co.code", "it keeps rows of the replicated side"),
        ("customers c join invoices i on i.invoice_id = c.id", "it does not equate the two sides' affinity columns"),
    ] {
        let plan = answer(grid.sql(format!("explain select count(*) from {text}"))).await.join("\n");
        assert!(plan.contains(&format!("shuffled, as {why}")), "{plan}");
    }

    let by_key =
        explain(&grid, "select name, total from customers join invoices on customer_id = id where id = 47").await;
    assert!(by_key.contains("Scan of invoices: by affinity key `customer_id`, in 1 of 32 partitions"), "{by_key}");
    assert_eq!((figure(&by_key, "Rows returned"), figure(&by_key, "Rows read")), (3, 4));
}

#[tokio::test]
async fn an_index_is_used_where_it_is_cheaper_and_changes_no_answer_under_writes() {
    const NARROW: &str = "select count(*) from invoices where total between 500 and 502";
    let cluster = reference(20_000).await;
    let grid = cluster.grid();
    let before = answer(grid.sql(NARROW)).await;
    assert_eq!(figure(&explain(&grid, NARROW).await, "Rows read"), 60_000);
    grid.alter_cache("invoices", Alteration::AddIndex("total".into())).await.unwrap();
    assert_eq!(answer(grid.sql("select cache_name, column_name from sys.indexes")).await, ["invoices total"]);
    eventually("the index is used", async || {
        figure(&explain(&grid, NARROW).await, "Rows read").to_string() == before[0]
    })
    .await;
    assert!(explain(&grid, NARROW).await.contains("Scan of invoices: by the index on `total`"));
    assert!(
        explain(&grid, "select count(*) from invoices where total > 20").await.contains("Scan of invoices: all rows")
    );
    let bound = answer(grid.sql("explain analyze select * from invoices where total = $1").bind(500)).await.join("\n");
    assert_eq!(figure(&bound, "Rows read"), figure(&bound, "Rows returned"));

    // Both halves of one query read the same snapshots, and only the first can use the index.
    let both = "select (select sum(invoice_id) from invoices where total between 500 and 502)
        - (select sum(invoice_id) from invoices where total + 1 between 501 and 503)";
    let (invoices, shape) = (grid.untyped("invoices").await.unwrap(), spec("", "a int, b int, c decimal(12,2)", "a"));
    let mut rng = fastrand::Rng::with_seed(1);
    let write = async {
        loop {
            let first = rng.i64(1..19_000);
            let rows = (first..first + 20).map(|id| format!("{},{id},{}", id * 10 + 1, rng.i64(498..505)));
            invoices.write(ChangeKind::Put, &[0, 1, 3], batch(&shape, rows)).await.unwrap();
        }
    };
    let read = async {
        for _ in 0..20 {
            assert_eq!(answer(grid.sql(both)).await, ["0"]);
        }
    };
    tokio::select! { () = write => {}, () = read => {} }
}

#[derive(Debug, PartialEq, Record)]
struct Sale {
    total: Decimal,
    invoice_id: i32,
}

#[tokio::test]
async fn a_client_binds_values_and_streams_or_types_the_rows() {
    let cluster = reference(10_000).await;
    let grid = cluster.connect(Role::Reader).await;
    for customer in 1..=20 {
        let rows = grid.sql("select * from invoices where customer_id = $1 order by 1 limit 1").bind(customer).fetch();
        let (rows, total) =
            (rows.await.unwrap(), Decimal::new(i128::from(workload::invoice_total(customer, 1)) * 100, 2));
        assert_eq!(rows.records::<Sale>().unwrap(), [Sale { total, invoice_id: customer as i32 * 10 + 1 }]);
        let row = rows.iter().next().unwrap();
        assert_eq!(row.get::<i64>("Customer_Id").unwrap(), customer);
        assert!(row.get::<i64>("totl").unwrap_err().message().contains("`total`"));
    }
    let day: Date = "2026-03-01".parse().unwrap();
    let mixed = grid.sql("select $1, $2 + 1, $3, $4 is null, id from customers order by id limit $5");
    let mixed = mixed.bind("'; drop table x").bind(Decimal::new(15, 1)).bind(day).bind(None::<i64>).bind(1);
    assert_eq!(answer(mixed).await, ["'; drop table x 2.5 2026-03-01 true 1"]);
    assert!(failure(grid.sql("select $1, $2").bind(1)).await.message().contains("takes 2 parameters, but got 1"));
    assert!(failure(grid.sql("select ?").bind(1)).await.message().contains("write $1"));

    let parts = grid.sql("select * from invoices").stream().await.unwrap();
    let sizes: Vec<usize> = parts.map(|part| part.map(|rows| rows.len())).try_collect().await.unwrap();
    assert!(sizes.len() > 1 && sizes.iter().sum::<usize>() == 30_000, "{sizes:?}");

    // Every node has a plan for this by now, and none may outlive the columns that it was made for.
    for added in [false, true] {
        for _ in 0..10 {
            let rows = grid.sql("select * from genres").fetch().await.unwrap();
            assert_eq!(rows.columns().len(), 2 + usize::from(added));
        }
        let column = Alteration::AddColumn(ColumnDef::new(format!("note{added}"), Type::Text));
        cluster.grid().alter_cache("genres", column).await.unwrap();
    }
}

#[tokio::test]
async fn the_views_show_the_catalog_and_the_cluster() {
    let cluster = reference(100).await;
    for (text, expected) in [
        ("select cache_mode, partitions_count, backups from sys.cache_groups order by cache_group_id", &["PARTITIONED 32 1", "REPLICATED 1 null", "REPLICATED 1 null"][..]),
        ("select parent_name, key_columns, affinity_column from sys.caches where cache_name = 'invoices'", &["customers invoice_id,customer_id customer_id"]),
        ("select node_name, state from SYS.Nodes order by 1", &["n1 up", "n2 up", "n3 up"]),
        (
            "select p.state, is_primary, count(*), sum(row_count) from sys.partition_states p join sys.nodes using (node_id)
             join sys.cache_groups using (cache_group_id) where cache_group_name = 'customers' group by 1, 2 order by 2",
            &["OWNING false 32 400", "OWNING true 32 400"],
        ),
        ("select kind, what from sys.calls", &["query select kind, what from sys.calls"]),
    ] {
        // A backup applies a write a moment after it is acknowledged.
        eventually(text, async || answer(cluster.grid().sql(text)).await == expected).await;
    }
}
