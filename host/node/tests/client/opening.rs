//! Connecting, and creating and opening caches.

use futures::future::join_all;
use wasmgrid_client::{
    Alteration, CacheConfig, ColumnDef, Credentials, Decimal, ErrorKind, Grid, Keyed, Record, Role, Type,
};
use wasmgrid_node::testing::TestCluster;

use crate::{Customer, Invoice, customer, customers, fails, invoice, invoices};

#[tokio::test]
async fn one_live_address_is_enough_and_none_is_an_error_that_names_them() {
    let cluster = TestCluster::start(1).await;
    let credentials = || Credentials::from_file(cluster.credentials_file(Role::Reader)).unwrap();
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let nobody = silent.local_addr().unwrap().to_string();

    let grid = Grid::connect([&nobody, &cluster.addresses()[0]], credentials()).await.unwrap();
    assert_eq!(grid.status().await.unwrap()[0].state(), "up");
    fails(Grid::connect([&nobody], credentials()).await, ErrorKind::Unavailable, &[&nobody]);
    fails(Grid::connect([""; 0], credentials()).await, ErrorKind::Refused, &["address"]);

    let other = TestCluster::start(1).await;
    fails(Grid::connect(other.addresses(), credentials()).await, ErrorKind::Refused, &["certificate"]);
}

#[tokio::test]
async fn a_struct_that_disagrees_with_its_cache_is_refused() {
    #[derive(Record)]
    struct WrongType {
        total: f64,
    }
    #[derive(Record)]
    struct WrongName {
        totl: Decimal,
    }
    #[derive(Record)]
    struct WrongPlace {
        #[affinity]
        invoice_id: i64,
    }

    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    customers(&grid).await;
    invoices(&grid).await;
    let words = ["`total`", "float", "decimal(12,2)", "`Decimal`"];
    fails(grid.cache::<WrongType>("invoices").await, ErrorKind::Refused, &words);
    fails(grid.cache::<WrongName>("invoices").await, ErrorKind::NotFound, &["`totl`", "`total`"]);
    fails(grid.cache::<WrongPlace>("invoices").await, ErrorKind::Refused, &["`invoice_id`", "`customer_id`"]);
    fails(grid.cache::<Invoice>("invoics").await, ErrorKind::NotFound, &["`invoices`"]);

    let new = || CacheConfig::new("new");
    fails(grid.create::<WrongType>(new()).await, ErrorKind::Refused, &["#[key]"]);
    fails(grid.create::<Invoice>(new().affinity("invoice_id")).await, ErrorKind::Refused, &["#[affinity]"]);
    fails(grid.create::<Invoice>(new().affinity("customerid")).await, ErrorKind::NotFound, &["`customer_id`"]);
    fails(grid.create::<Keyed<i64, i64, Customer>>(new()).await, ErrorKind::Refused, &["`id`", "AffinityKey"]);
    let text_child = grid.create::<Keyed<i64, String, WrongType>>(new().colocate_with("customers")).await;
    fails(text_child, ErrorKind::Refused, &["text", "int"]);
    assert_eq!(grid.refresh().await.unwrap().caches.len(), 2);
}

#[tokio::test]
async fn get_or_create_lists_the_settings_that_differ() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    customers(&grid).await;
    let other = CacheConfig::new("customers").partitions(16).backups(2).memory_only().index("name");
    let words =
        ["partitions: asked for 16, but it has 8", "backups: asked for 2, but it has 1", "memory_only", "`name`"];
    fails(grid.get_or_create::<Customer>(other).await, ErrorKind::Refused, &words);
    fails(grid.create::<Customer>(CacheConfig::new("Customers")).await, ErrorKind::AlreadyExists, &["customers"]);

    grid.alter_cache("customers", Alteration::AddColumn(ColumnDef::new("note", Type::Text))).await.unwrap();
    let widened = grid.get_or_create::<Customer>(CacheConfig::new("customers")).await.unwrap();
    assert_eq!(widened.untyped().schema().columns.len(), 3);
}

#[tokio::test]
async fn clients_that_create_one_cache_at_once_all_get_it() {
    let cluster = TestCluster::start(3).await;
    let grids = join_all((0..6).map(|_| cluster.connect(Role::Admin))).await;
    let caches = join_all(grids.iter().map(customers)).await;
    for (id, cache) in (0..).zip(&caches) {
        cache.put(&customer(id)).await.unwrap();
    }
    assert_eq!(caches[0].len().await.unwrap(), 6);
}

#[tokio::test]
async fn a_handle_never_reaches_a_cache_made_again_under_its_name() {
    let cluster = TestCluster::start(3).await;
    let (admin, other) = (cluster.grid(), cluster.connect(Role::Admin).await);
    let (old_customers, old_invoices) = (customers(&other).await, invoices(&other).await);
    old_customers.put(&customer(1)).await.unwrap();

    fails(admin.drop_cache("customers").await, ErrorKind::Refused, &["invoices"]);
    admin.drop_cache("invoices").await.unwrap();
    let new_invoices = invoices(&admin).await;
    fails(old_invoices.put(&invoice(11, 1)).await, ErrorKind::NotFound, &["dropped"]);
    assert!(new_invoices.is_empty().await.unwrap());

    admin.drop_cache("invoices").await.unwrap();
    admin.drop_cache("customers").await.unwrap();
    let new_customers = customers(&admin).await;
    fails(old_customers.put(&customer(2)).await, ErrorKind::NotFound, &["dropped"]);
    fails(old_customers.put_all((0..50).map(customer)).await, ErrorKind::NotFound, &["dropped"]);
    fails(old_customers.get(1).await, ErrorKind::NotFound, &["dropped"]);
    assert!(new_customers.is_empty().await.unwrap());

    customers(&other).await.put(&customer(3)).await.unwrap();
    assert_eq!(new_customers.get(3).await.unwrap(), Some(customer(3)));
}
