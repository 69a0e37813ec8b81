//! Reads and writes through a typed cache.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::TryStreamExt;
use wasmgrid_client::{CacheConfig, Date, Decimal, ErrorKind, Record, Role, Timestamp};
use wasmgrid_node::testing::TestCluster;

use crate::{Customer, Invoice, customer, customers, fails, invoice, invoices, seeded};

#[tokio::test]
async fn a_cache_behaves_as_a_map() {
    let cluster = TestCluster::start(3).await;
    let (cache, mut model, mut random) = (customers(&cluster.grid()).await, BTreeMap::new(), seeded());
    for step in 0..300 {
        let ids: Vec<i64> = (0..random.usize(..20)).map(|_| random.i64(-20..20)).collect();
        let rows: Vec<_> = (0..).zip(&ids).map(|(at, &id)| Customer { id, name: format!("{step}.{at}") }).collect();
        match (random.u8(..7), rows.first()) {
            (0, Some(row)) => {
                cache.put(row).await.unwrap();
                model.insert(row.id, row.clone());
            }
            (1, Some(row)) => {
                let taken = model.contains_key(&row.id).then_some(ErrorKind::AlreadyExists);
                assert_eq!(cache.insert(row).await.err().map(|error| error.kind()), taken);
                model.entry(row.id).or_insert(row.clone());
            }
            (2, Some(row)) => assert_eq!(cache.delete(row.id).await.unwrap(), model.remove(&row.id).is_some()),
            (3, Some(row)) => assert_eq!(cache.get(row.id).await.unwrap().as_ref(), model.get(&row.id)),
            (4, _) => {
                cache.put_all(&rows).await.unwrap();
                model.extend(rows.into_iter().map(|row| (row.id, row)));
            }
            (5, _) => {
                let removed = ids.iter().filter(|id| model.remove(id).is_some()).count();
                assert_eq!(cache.delete_all(&ids).await.unwrap(), removed as u64);
            }
            _ => {
                let wanted: Vec<_> = ids.iter().map(|id| model.get(id).cloned()).collect();
                assert_eq!(cache.get_all(&ids).await.unwrap(), wanted);
            }
        }
    }
    let mut rows: Vec<Customer> = cache.scan().try_collect().await.unwrap();
    rows.sort_by_key(|row| row.id);
    assert_eq!(cache.len().await.unwrap(), model.len() as u64);
    assert_eq!(rows, model.into_values().collect::<Vec<_>>());
}

#[tokio::test]
async fn every_type_comes_back_and_a_narrower_struct_leaves_the_rest_alone() {
    #[derive(Clone, Debug, PartialEq, Record)]
    struct Wide {
        #[key]
        #[column("The Key")]
        key: String,
        flag: bool,
        small: i8,
        ratio: f64,
        price: Decimal,
        blob: Vec<u8>,
        day: Date,
        at: Timestamp,
        note: Option<String>,
    }
    #[derive(Debug, Record)]
    struct Narrow {
        #[column("the key")]
        key: String,
        note: String,
    }

    let cluster = TestCluster::start(1).await;
    let wide = cluster.grid().create::<Wide>(CacheConfig::new("wide").partitions(2)).await.unwrap();
    let (day, at) = ("2024-02-29".parse().unwrap(), "2024-02-29T01:02:03.000004Z".parse().unwrap());
    let (key, price) = ("Zoë".to_owned(), "-1.25".parse().unwrap());
    let row = Wide { key, flag: true, small: -128, ratio: 0.1, price, blob: vec![0, 255], day, at, note: None };
    wide.put(&row).await.unwrap();
    assert_eq!(wide.get("Zoë").await.unwrap().as_ref(), Some(&row));

    let narrow = cluster.grid().cache::<Narrow>("WIDE").await.unwrap();
    fails(narrow.get("Zoë").await, ErrorKind::Refused, &["`note`", "Option"]);
    fails(narrow.scan().try_collect::<Vec<_>>().await, ErrorKind::Refused, &["`note`"]);
    narrow.put(&Narrow { key: "Zoë".into(), note: "kept".into() }).await.unwrap();
    assert_eq!(wide.get("Zoë").await.unwrap(), Some(Wide { note: Some("kept".into()), ..row }));
}

#[tokio::test]
async fn bad_keys_values_and_roles_are_refused_by_name() {
    let cluster = TestCluster::start(1).await;
    let (customers, invoices) = (customers(&cluster.grid()).await, invoices(&cluster.grid()).await);
    customers.put(&customer(1)).await.unwrap();

    fails(invoices.get(11).await, ErrorKind::Refused, &["invoice_id, customer_id"]);
    fails(customers.get("1").await, ErrorKind::Refused, &["`id`", "int"]);
    fails(customers.locate("1"), ErrorKind::Refused, &["`id`", "int"]);
    fails(customers.locate(u64::MAX), ErrorKind::Refused, &["`id`"]);
    fails(customers.scan_partition(8).try_collect::<Vec<_>>().await, ErrorKind::Refused, &["8", "0 to 7"]);
    let fine = Invoice { total: "1.005".parse().unwrap(), ..invoice(12, 1) };
    fails(invoices.put_all([invoice(11, 1), fine]).await, ErrorKind::Refused, &["`total`", "1.005"]);
    let huge = Customer { id: 2, name: "x".repeat(5 << 20) };
    fails(customers.put_all([customer(3), customer(4), huge]).await, ErrorKind::Refused, &["4 MiB"]);
    assert_eq!((customers.len().await.unwrap(), invoices.len().await.unwrap()), (1, 0));

    let read_only = crate::customers(&cluster.connect(Role::Reader).await).await;
    assert_eq!(read_only.get(1).await.unwrap(), Some(customer(1)));
    fails(read_only.put(&customer(2)).await, ErrorKind::Refused, &[]);
    fails(read_only.put_all((2..20).map(customer)).await, ErrorKind::Refused, &[]);
}

#[tokio::test]
async fn a_write_that_one_partition_refuses_is_applied_in_none() {
    let cluster = TestCluster::start(3).await;
    let (customers, invoices) = (customers(&cluster.grid()).await, invoices(&cluster.grid()).await);
    let partition = |id: i64| customers.locate(id).unwrap().partition();
    let stranger = (2..).find(|&id| partition(id) != partition(1)).unwrap();
    customers.put(&customer(1)).await.unwrap();

    let outcome = invoices.put_all([invoice(1, 1), invoice(2, stranger)]).await;
    fails(outcome, ErrorKind::Refused, &[&format!("customer_id = {stranger}"), "customers"]);
    assert_eq!(invoices.get_all([(1, 1), (2, stranger)]).await.unwrap(), [None, None]);
}

#[tokio::test]
async fn an_idle_client_and_locate_cause_no_traffic() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.connect(Role::Admin).await;
    let cache = customers(&grid).await;
    cache.put(&customer(1)).await.unwrap();
    tokio::time::sleep(Duration::from_millis(300)).await;

    let before = grid.bytes_received();
    assert!((0..1000).all(|id| cache.locate(id).unwrap().primary().is_some()));
    tokio::time::sleep(Duration::from_millis(1000)).await;
    // QUIC's own keep-alives and acknowledgements go on.
    assert!(grid.bytes_received() - before < 500, "{} bytes", grid.bytes_received() - before);
}
