//! Writers over several affinity keys.

use futures::future::try_join_all;
use serde_json::{Value, json};
use wasmgrid_client::{Compute, Decimal, ErrorKind, Result};

use crate::{Bank, assert_fails, built};

async fn transfer(compute: &Compute, keys: [i64; 2], [from, to]: [i64; 2], amount: i64) -> Result<Value> {
    let args = json!({"from": from, "to": to, "amount": amount.to_string()});
    compute.affinity_call_many(keys, &built("transfer").only_job(), &args).await
}

async fn balances(bank: &Bank, ids: impl IntoIterator<Item = i64>) -> Vec<Decimal> {
    bank.accounts.get_all(ids).await.unwrap().into_iter().map(|account| account.unwrap().balance).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn transfers_among_a_few_accounts_each_apply_once() {
    let (bank, mut random) = (Bank::open().await, fastrand::Rng::with_seed(1));
    let moves: Vec<[i64; 2]> = (0..150).map(|_| [random.i64(94..100), random.i64(94..100)]).collect();
    try_join_all(moves.iter().map(|&ids| transfer(&bank.compute, ids, ids, 1))).await.unwrap();
    let net = |id: i64| moves.iter().map(|&[from, to]| i64::from(to == id) - i64::from(from == id)).sum::<i64>();
    assert_eq!(balances(&bank, 94..100).await, (94..100).map(|id| (id + net(id)).into()).collect::<Vec<_>>());
    bank.await_no_calls().await;
}

#[tokio::test]
async fn a_request_id_holds_in_whatever_order_the_keys_come() {
    let bank = Bank::open().await;
    let compute = bank.compute.clone().request_id("rent");
    for keys in [[50, 60], [60, 50], [50, 60]] {
        assert_eq!(transfer(&compute, keys, [50, 60], 40).await, Ok(json!({"from": "10.00", "to": "100.00"})));
    }
    assert_fails(transfer(&compute, [50, 60], [50, 60], 1).await, ErrorKind::Refused, "request id");
    assert_eq!(balances(&bank, [50, 60]).await, [10.into(), 100.into()]);
}

#[tokio::test]
async fn a_job_that_fails_or_strays_changes_nothing() {
    let bank = Bank::open().await;
    assert_fails(transfer(&bank.compute, [5, 6], [5, 6], 7).await, ErrorKind::JobFailed, "not enough money");
    assert_fails(transfer(&bank.compute, [5, 1000], [5, 1000], 1).await, ErrorKind::JobFailed, "1000");
    assert!(transfer(&bank.compute, [5, 6], [5, 7], 1).await.is_err());
    let reader = bank.compute.affinity_call_many::<Value>([1, 2], &bank.job("total"), &()).await;
    assert_fails(reader, ErrorKind::Refused, "only reads");
    let too_many = bank.compute.affinity_call_many::<Value>(0..2000, &built("transfer").only_job(), &()).await;
    assert_fails(too_many, ErrorKind::Refused, "1024");
    assert_eq!(balances(&bank, 5..8).await, [5.into(), 6.into(), 7.into()]);
    bank.await_no_calls().await;
}
