//! Puts and deletes with a condition, and sums.

use futures::future::join_all;
use wasmgrid_client::{Condition, Value, Verdict};
use wasmgrid_node::testing::TestCluster;

use super::*;

#[derive(Clone, Debug, PartialEq, Record)]
struct Tally {
    #[key]
    name: String,
    count: Option<i64>,
    #[decimal(30, 2)]
    money: Option<Decimal>,
    ratio: Option<f64>,
}

#[tokio::test]
async fn a_condition_decides_the_write_and_a_failed_one_gives_the_row() {
    let cluster = TestCluster::start(3).await;
    let (customers, invoices) = (customers(&cluster.grid()).await, invoices(&cluster.grid()).await);
    let (named, absent) = (|name: &str| Customer { id: 1, name: name.into() }, Condition::absent());
    assert_eq!(customers.put_if(&named("a"), &Condition::present()).await, Ok(Verdict::Unmet(None)));
    assert_eq!(customers.delete_if(1, &absent).await, Ok(Verdict::Applied));

    let racers: Vec<Customer> = (0..16).map(|n| named(&n.to_string())).collect();
    let verdicts = join_all(racers.iter().map(|row| customers.put_if(row, &absent))).await;
    let winner = customers.get(1).await.unwrap().unwrap();
    for (row, verdict) in racers.iter().zip(verdicts) {
        assert_eq!(verdict, Ok(if *row == winner { Verdict::Applied } else { Verdict::Unmet(Some(winner.clone())) }));
    }
    let unchanged = Condition::equals("name", winner.name.clone()).and("ID", 1);
    assert_eq!(customers.put_if(&named("b"), &unchanged).await, Ok(Verdict::Applied));
    assert_eq!(customers.delete_if(1, &unchanged).await, Ok(Verdict::Unmet(Some(named("b")))));

    // The other rules still hold.
    fails(invoices.put_if(&invoice(1, 2), &absent).await, ErrorKind::Refused, &["no row with id = 2"]);
    assert_eq!(invoices.put_if(&invoice(100, 1), &absent).await, Ok(Verdict::Applied));
    fails(customers.delete_if(1, &Condition::present()).await, ErrorKind::Refused, &["cannot be deleted"]);
    assert_eq!(invoices.delete_if((100, 1), &Condition::equals("total", 1)).await, Ok(Verdict::Applied));

    fails(customers.delete_if(1, &Condition::equals("nme", "b")).await, ErrorKind::NotFound, &["`name`"]);
    fails(customers.delete_if(1, &Condition::equals("name", 7)).await, ErrorKind::Refused, &["text", "7"]);
    fails(customers.delete_if(1, &absent.and("name", "b")).await, ErrorKind::Refused, &["absent"]);
    assert_eq!(customers.get(1).await, Ok(Some(named("b"))));
}

#[tokio::test]
async fn sums_are_atomic_exact_and_refused_if_they_do_not_fit() {
    let cluster = TestCluster::start(3).await;
    let tallies = cluster.grid().create::<Tally>(CacheConfig::new("tallies").partitions(2)).await.unwrap();
    let sums = join_all((0..100).map(|_| tallies.add("a", "count", 1i64))).await;
    let mut sums: Vec<i64> = sums.into_iter().map(Result::unwrap).collect();
    sums.sort_unstable();
    assert_eq!(sums, Vec::from_iter(1..=100));
    assert_eq!(tallies.add("a", "count", -101i64).await, Ok(-1));
    fails(tallies.add("a", "count", i64::MIN).await, ErrorKind::Refused, &["does not fit", "`count`"]);

    let (mut random, mut money, mut ratio) = (seeded(), Decimal::ZERO, 0.0);
    for _ in 0..20 {
        let (cents, more) = (Decimal::new(random.i128(-(1 << 80)..1 << 80) >> random.u8(..80), 2), random.f64() - 0.5);
        (money, ratio) = (money.checked_add(cents).unwrap(), ratio + more);
        assert_eq!(tallies.add("a", "money", cents).await, Ok(money));
        assert_eq!(tallies.add("a", "ratio", more).await, Ok(ratio));
    }
    fails(tallies.add("a", "name", 1).await, ErrorKind::Refused, &["in the key"]);
    fails(tallies.add("a", "count", Value::Null).await, ErrorKind::Refused, &["null"]);
    fails(tallies.add("a", "count", 0.5).await, ErrorKind::Refused, &["`count`"]);
    let tally = Tally { name: "a".into(), count: Some(-1), money: Some(money), ratio: Some(ratio) };
    assert_eq!(tallies.get("a").await, Ok(Some(tally)));
}
