use std::ops::Bound;

use wasmgrid_sdk::testing::{Grid, Scope};
use wasmgrid_sdk::{AffinityKey, Context, Date, Decimal, Record, Result, Row, Scan, Shape, Timestamp, Transaction};

use crate::{Invoice, assert_fails, shop};

fn ids(scan: Scan<Invoice>) -> Vec<i64> {
    let mut ids: Vec<i64> = scan.map(|invoice| invoice.id).collect();
    ids.sort_unstable();
    ids
}

fn open<T: Shape>(grid: &Grid, cache: &str) -> Result<()> {
    grid.run("invoices", Scope::All, |cx: &Context| cx.cache::<T>(cache).map(drop))
}

#[test]
fn a_scan_gives_each_row_once_across_batches() -> Result<()> {
    shop(20_000).run("invoices", Scope::All, |cx: &Context| {
        let invoices = cx.cache::<Invoice>("invoices")?;
        assert_eq!((ids(invoices.scan()), invoices.len()), ((0..20_000).collect(), 20_000));
        let mut ended = invoices.scan();
        assert_eq!((ended.by_ref().count(), ended.next()), (20_000, None));
        // Far more than may be open at once, so each must close as it is dropped.
        assert!((0..200).all(|_| invoices.scan().next().is_some()));
        Ok(())
    })
}

#[test]
fn a_key_sees_its_own_rows_and_the_replicated_ones() -> Result<()> {
    shop(30).run("customers", Scope::key(3), |cx: &Context| {
        let invoices = cx.cache::<Invoice>("invoices")?;
        assert_eq!((ids(invoices.scan()), cx.affinity_key::<u8>()?), (vec![3, 13, 23], 3));
        assert_eq!(invoices.get((13, 3))?, Some(Invoice { id: 13, customer_id: 3, total: 13.into() }));
        assert_eq!(invoices.get(AffinityKey::new(14, 3))?, None);
        assert_fails(invoices.get((14, 4)), "outside this job's scope");
        assert_fails(invoices.get(13), "is (id, customer_id)");
        assert_fails(invoices.get(("13", 3)), "key column `id`");
        assert_fails(cx.affinity_key::<String>(), "does not fit");
        assert_fails(cx.cache::<Row>("orders"), "not colocated");
        assert!(cx.cache::<Row>("countries")?.get("JP")?.is_some());
        Ok(())
    })
}

#[test]
fn an_affinity_key_is_refused_where_it_would_be_read_backwards() {
    let get = |cx: &Context| cx.cache::<Row>("orders")?.get(AffinityKey::new(1, 1));
    assert_fails(shop(0).run("orders", Scope::key(1), get), "placed by `customer_id`");
}

#[test]
fn a_type_that_disagrees_is_refused_with_the_fix() {
    macro_rules! refused {
        ($cause:literal, $($fields:tt)*) => {{
            #[derive(Record)]
            struct Wrong { $($fields)* }
            assert_fails(open::<Wrong>(&shop(0), "invoices"), $cause);
        }};
    }
    refused!("the nearest are `total`", totl: Decimal);
    refused!("field `total` is float, but its column is decimal(12,2); make it a `Decimal`", total: f64);
    refused!("is decimal(10,2), but its column is decimal(12,2)", #[decimal(10, 2)] total: Decimal);
    refused!("the rows are placed by `customer_id`", #[affinity] id: i64);
    refused!("the key fields are (id), but the key is (id, customer_id)", #[key] id: i64);
    refused!("in that order", #[key] customer_id: i64, #[key] id: i64);
    assert_fails(open::<Invoice>(&shop(0), "invoics"), "`invoices`");
}

#[test]
fn a_value_that_does_not_fit_stops_the_job_and_names_the_column() {
    #[derive(Record)]
    struct Note {
        note: String,
    }
    #[derive(Record)]
    struct Small {
        id: u8,
    }
    assert_fails(shop(1).rows::<Note>("invoices"), "column `note` holds a null; read it as an `Option`");
    assert_fails(shop(257).rows::<Small>("invoices"), "column `id` holds 256, which does not fit `u8`");
}

#[test]
fn every_type_comes_back_as_it_was_written() -> Result<()> {
    #[derive(Debug, Default, PartialEq, Record)]
    struct All {
        #[key]
        #[column("The Id")]
        id: u64,
        flag: Option<bool>,
        ratio: Option<f64>,
        wide: Option<Decimal>,
        r#type: Option<String>,
        blob: Option<Vec<u8>>,
        day: Option<Date>,
        at: Option<Timestamp>,
    }
    let mut grid = Grid::new();
    let columns =
        r#""the id" int, flag bool, ratio float, wide decimal(38,4), type text, blob bytes, day date, at timestamp"#;
    grid.new_cache("all", columns).key(["the id"]).create()?;
    let full = All {
        id: 1,
        flag: Some(true),
        ratio: Some(-0.5),
        wide: Some("-1234567890123456789012345678901234.5678".parse()?),
        r#type: Some("größe".into()),
        blob: Some(vec![0, 255]),
        day: Date::from_ymd(1, 1, 1),
        at: Some("9999-12-31T23:59:59.999999Z".parse()?),
    };
    for row in [full, All::default()] {
        grid.run("all", Scope::key(row.id), |tx: &Transaction| tx.cache("all")?.put(&row))?;
        grid.run("all", Scope::key(row.id), |cx: &Context| {
            let all = cx.cache::<All>("all")?;
            assert_eq!((all.get(row.id)?.as_ref(), all.scan().next().as_ref()), (Some(&row), Some(&row)));
            Ok(())
        })?;
    }
    assert_fails(grid.put_all("all", [&All { id: u64::MAX, ..All::default() }]), "does not fit int");
    Ok(())
}

#[test]
fn columns_can_be_read_by_name() -> Result<()> {
    shop(10).run("invoices", Scope::key(7), |cx: &Context| {
        let whole = cx.cache::<Row>("invoices")?.scan().next();
        assert_eq!(serde_json::to_string(&whole)?, r#"{"id":7,"customer_id":7,"total":"7.00","note":null}"#);
        let row = cx.columns("invoices", &["note", "total"])?.get((7, 7))?.unwrap();
        assert_eq!((row.get::<Decimal>("TOTAL")?, row.get::<Option<String>>("note")?), (7.into(), None));
        assert_fails(row.get::<i64>("id"), "among `note`, `total`");
        assert_fails(row.get::<i64>("total"), "does not fit `i64`");
        Ok(())
    })
}

#[test]
fn whole_columns_never_pass_a_null_for_a_zero() -> Result<()> {
    shop(10_000).run("invoices", Scope::All, |cx: &Context| {
        let (mut ids, mut cents) = (0, 0);
        for batch in cx.cache::<Row>("invoices")?.batches() {
            ids += batch.ints("id")?.iter().sum::<i64>();
            cents += batch.decimals("total")?.0.iter().sum::<i64>();
            assert_fails(batch.texts("note"), "holds a null");
            assert_fails(batch.ints("total"), "is decimal(12,2), not int");
        }
        assert_eq!((ids, cents), (49_995_000, 4_999_500_000));
        let countries = cx.cache::<Row>("countries")?.batches().next().unwrap();
        assert_eq!(countries.texts("code")?.max(), Some("JP"));
        Ok(())
    })
}

#[test]
fn lookups_keep_to_their_bounds_and_the_scope_with_or_without_an_index() -> Result<()> {
    let grid = shop(100);
    for column in ["total", "id"] {
        grid.run("invoices", Scope::All, |cx: &Context| {
            let invoices = cx.cache::<Invoice>("invoices")?;
            assert_eq!(ids(invoices.find(column, 47)?), [47]);
            assert_eq!(ids(invoices.range(column, 5..7)?), [5, 6]);
            assert_eq!(ids(invoices.range(column, ..=1)?), [0, 1]);
            assert_eq!(ids(invoices.range::<i64>(column, (Bound::Excluded(98), Bound::Unbounded))?), [99]);
            assert_fails(invoices.find("totl", 1), "`total`");
            Ok(())
        })?;
        let own =
            grid.run("invoices", Scope::key(3), |cx: &Context| Ok(ids(cx.cache("invoices")?.range(column, ..20)?)));
        assert_eq!(own?, [3, 13]);
    }
    Ok(())
}

#[test]
fn a_fold_by_affinity_gives_each_key_once() -> Result<()> {
    fn totals(cx: &Context) -> Result<Vec<(i64, Decimal)>> {
        let invoices = cx.cache::<Invoice>("invoices")?;
        let mut totals: Vec<_> = invoices.fold_by_affinity(Decimal::ZERO, |sum, row| *sum += row.total)?.collect();
        totals.sort_unstable();
        Ok(totals)
    }
    let grid = shop(50_000);
    let total = |customer| (customer, (customer..50_000).step_by(10).sum::<i64>().into());
    assert_eq!(grid.run("invoices", Scope::All, totals)?, (0..10).map(total).collect::<Vec<_>>());
    assert_eq!(grid.run("invoices", Scope::key(3), totals)?, [total(3)]);
    assert_eq!(shop(0).run("invoices", Scope::All, totals)?, []);
    Ok(())
}

#[test]
fn a_fold_by_affinity_needs_the_marked_field() {
    #[derive(Record)]
    struct Unmarked {
        customer_id: i64,
    }
    let unmarked =
        |cx: &Context| cx.cache::<Unmarked>("invoices")?.fold_by_affinity::<i64, ()>((), |(), _| ()).map(drop);
    assert_fails(shop(1).run("invoices", Scope::All, unmarked), "#[affinity]");
}

#[test]
fn a_fold_by_affinity_sees_the_jobs_own_puts() -> Result<()> {
    let grid = shop(100);
    let partition = grid.run("invoices", Scope::key(3), |cx: &Context| Ok(cx.partitions()[0]))?;
    grid.run("invoices", Scope::Partitions(vec![partition]), |tx: &Transaction| {
        let invoices = tx.cache::<Invoice>("invoices")?;
        invoices.scan().try_for_each(|invoice| invoices.put(&Invoice { id: invoice.id + 100, ..invoice }))?;
        let counts = Vec::from_iter(invoices.fold_by_affinity::<i64, u64>(0, |count, _| *count += 1)?);
        assert!(counts.contains(&(3, 20)) && counts.iter().all(|&(_, count)| count == 20), "{counts:?}");
        Ok(())
    })
}

#[test]
fn a_fold_gives_the_same_however_it_is_consumed() -> Result<()> {
    shop(20_000).run("invoices", Scope::All, |cx: &Context| {
        let invoices = cx.cache::<Invoice>("invoices")?;
        let sums = || invoices.fold_by_affinity::<i64, i64>(0, |sum, row| *sum += row.id);
        let right = Vec::from_iter(sums()?);
        for taken in 0..=11 {
            let mut rest = sums()?;
            let mut all: Vec<_> = (0..taken).filter_map(|_| rest.next()).collect();
            rest.for_each(|sum| all.push(sum));
            assert_eq!((&all, all.len()), (&right, 10));
        }
        Ok(())
    })
}

#[test]
fn many_keys_give_what_each_would() -> Result<()> {
    let mut grid = shop(3000);
    // Rows so large that the node answers only some of the keys at a time.
    grid.load("invoices", (0..40).map(|id| (id, id % 10, id, "x".repeat(200_000))))?;
    grid.run("invoices", Scope::All, |cx: &Context| {
        let (invoices, keys) = (cx.cache::<Invoice>("invoices")?, (0..5000).map(|n| (n * 7 % 4000, n % 10 * 7 % 10)));
        let each = keys.clone().map(|key| invoices.get(key)).collect::<Result<Vec<_>>>()?;
        assert!(each.contains(&None) && invoices.get_all(keys)? == each);
        let notes = cx.columns("invoices", &["id", "note"])?.get_all((-1..40).map(|id| (id, id % 10)))?;
        assert!(notes.iter().map(|row| row.as_ref()?.get("id").ok()).eq((-1..40).map(|id| (id >= 0).then_some(id))));
        assert_eq!(invoices.get_all(None::<i64>)?, []);
        assert_fails(invoices.get_all([1, 2]), "is (id, customer_id)");
        Ok(())
    })?;
    let outside = |cx: &Context| cx.cache::<Invoice>("invoices")?.get_all([(1, 1), (2, 2)]);
    assert_fails(grid.run("invoices", Scope::key(1), outside), "outside this job's scope");
    Ok(())
}

#[test]
fn borrowed_text_outlives_its_scan_and_can_be_written() -> Result<()> {
    #[derive(Record)]
    struct Customer {
        #[key]
        id: i64,
        name: wasmgrid_sdk::Text,
    }
    let grid = shop(0);
    let all = grid.rows::<Customer>("customers")?;
    assert!(all.len() == 10 && all.iter().all(|customer| customer.name == format!("customer {}", customer.id)));
    grid.run("customers", Scope::key(11), |tx: &Transaction| {
        let customers = tx.cache("customers")?;
        customers.put(&Customer { id: 11, name: all[1].name.clone() })?;
        let name = customers.get(11)?.unwrap().name;
        assert_eq!((serde_json::to_value(&name)?, &name), (all[1].name.as_str().into(), &all[1].name));
        Ok(())
    })
}
