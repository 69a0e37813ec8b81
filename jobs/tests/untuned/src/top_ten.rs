//! The top customers as a first attempt would find them: with a map, and not `fold_by_affinity`.

use serde::{Deserialize, Serialize};
use wasmgrid_sdk::{Context, Decimal, HashMap, Record, Result, job};

#[derive(Record)]
struct Invoice {
    #[affinity]
    customer_id: i64,
    total: Decimal,
}

#[derive(Deserialize)]
pub struct Top {
    n: usize,
}

#[derive(Deserialize, Serialize)]
pub struct Revenue {
    customer_id: i64,
    total: Decimal,
}

#[job(reduce = merge)]
pub fn top_customers(cx: &Context, args: Top) -> Result<Vec<Revenue>> {
    let mut totals = HashMap::<i64, Decimal>::default();
    for invoice in cx.cache::<Invoice>("invoices")?.scan() {
        *totals.entry(invoice.customer_id).or_default() += invoice.total;
    }
    Ok(cut(totals.into_iter().map(|(customer_id, total)| Revenue { customer_id, total }), args.n))
}

fn merge(parts: Vec<Vec<Revenue>>, args: &Top) -> Vec<Revenue> {
    cut(parts.into_iter().flatten(), args.n)
}

fn cut(all: impl Iterator<Item = Revenue>, n: usize) -> Vec<Revenue> {
    let mut best = Vec::<Revenue>::new();
    for next in all {
        let beats = |other: &Revenue| (next.total, other.customer_id) > (other.total, next.customer_id);
        if best.len() < n || best.last().is_some_and(beats) {
            best.insert(best.partition_point(|other| !beats(other)), next);
            best.truncate(n);
        }
    }
    best
}
