//! What is refused, and what the refusal says.

use std::ops::Bound;

use wasmgrid_model::ChangeKind::{Delete, Insert, Put};
use wasmgrid_model::{CacheDef, ErrorKind, Memory};
use wasmgrid_record::{Batch, Type, Value};
use wasmgrid_store::{Draft, Partition, Rows};

use crate::{cache, change, ints, partition, scan, shared};

fn shop(invoice_key: &str) -> (CacheDef, CacheDef, Partition) {
    let customers = cache(1, "customers", "id int, rank int", "id", None);
    let invoices = cache(2, "invoices", "invoice_id int, customer_id int, total int not null", invoice_key, Some(1));
    let store = partition(&Memory::unlimited(), &[&customers, &invoices]);
    store.apply(&[ints(&customers, Put, [[1], [2]])]);
    (customers, invoices, store)
}

#[test]
fn a_cache_placed_by_the_wrong_column_is_told_the_likely_one() {
    let (_, invoices, store) = shop("customer_id,invoice_id");
    let error = store.check(&[ints(&invoices, Put, [[101, 1, 5]])]).unwrap_err();
    assert!(error.message().contains("invoice_id = 101"), "{error}");
    assert!(error.message().contains("--affinity customer_id"), "{error}");

    let (_, invoices, store) = shop("invoice_id,customer_id");
    let error = store.check(&[ints(&invoices, Put, [[101, 1, 5], [301, 3, 5]])]).unwrap_err();
    assert!(error.message().contains("no row with id = 3. Write the parent row first"), "{error}");
}

#[test]
fn a_parent_goes_only_with_its_children() {
    let (customers, invoices, store) = shop("invoice_id,customer_id");
    store.apply(&[ints(&invoices, Put, [[101, 1, 5]])]);
    let (parent, child) = (ints(&customers, Delete, [[2], [1], [9]]), ints(&invoices, Delete, [[101, 1]]));
    let error = store.check(std::slice::from_ref(&parent)).unwrap_err();
    assert!(error.message().contains("`invoices` has rows with customer_id = 1"), "{error}");
    assert_eq!(store.check(&[parent, child]), Ok(3));
}

#[test]
fn an_insert_and_a_new_row_name_their_key() {
    let (customers, invoices, store) = shop("invoice_id,customer_id");
    for (rows, key) in [([[3], [2]], "id = 2"), ([[3], [3]], "id = 3")] {
        let error = store.check(&[ints(&customers, Insert, rows)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
        assert!(error.message().contains(key), "{error}");
    }
    let error = store.check(&[ints(&invoices, Put, [[101, 1]])]).unwrap_err();
    assert!(
        error.message().contains("invoice_id = 101, customer_id = 1 is new, so it needs column `total`"),
        "{error}"
    );
}

#[test]
fn a_read_that_does_not_fit_the_cache_is_an_error() {
    let (customers, _, store) = shop("invoice_id,customer_id");
    let (snapshot, id) = (store.snapshot(), customers.id);
    let key = ints(&customers, Delete, [[1]]).rows;
    assert!(snapshot.get(id, &key, 1, &[0], &mut Batch::new([Type::Int])).is_err());
    assert!(snapshot.get(id, &key, 0, &[0], &mut Batch::new([Type::Text])).is_err());
    assert!(snapshot.get(id, &Batch::default(), 0, &[], &mut Batch::default()).is_err());
    assert!(snapshot.scan(id, &[2], Rows::All).is_err());
    assert!(snapshot.scan(id, &[0], Rows::Affinity(Value::Null)).is_err());
    assert!(snapshot.scan(id, &[0], Rows::Affinity(Value::Text("1".into()))).is_err());
    store.set_caches(&[]);
    assert_eq!(store.snapshot().cache(id).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(scan(&snapshot, &customers, Rows::All).len(), 2);
    store.apply(&[ints(&customers, Put, [[7]])]);
    store.set_caches(&shared(&[&customers]));
    assert_eq!(store.snapshot().len(id), 0);
}

#[test]
fn a_draft_that_writes_each_row_it_scans_meets_each_once() {
    let (customers, _, store) = shop("invoice_id,customer_id");
    let mut draft = Draft::new(store.snapshot());
    draft.write(&ints(&customers, Put, [[3, 0]])).unwrap();
    let mut cursor = draft.scan(customers.id, &[0], Rows::All).unwrap();
    let mut met = cursor.batch();
    while cursor.fill(&mut met, 1) {
        draft.write(&ints(&customers, Put, (1..9).map(|id| [id, 1]))).unwrap();
    }
    assert_eq!(met, ints(&customers, Put, [[1], [2], [3]]).rows);
    assert_eq!((draft.snapshot().len(customers.id), store.snapshot().len(customers.id)), (8, 2));
}

#[test]
fn the_two_zeros_are_equal_in_a_range() {
    let points = cache(1, "points", "id int, x float", "id", None);
    let store = partition(&Memory::unlimited(), &[&points]);
    let rows = (0..).zip([-1.0, -0.0, 0.0, f64::NAN]).map(|(id, x)| [Value::Int(id), Value::Float(x)]);
    store.apply(&[change(&points, Put, &[0, 1], rows)]);
    let zero = || Bound::Included(Value::Float(0.0));
    assert_eq!(
        scan(&store.snapshot(), &points, Rows::Range { column: 1, low: zero(), high: zero(), affinity: None }).len(),
        2
    );
}
