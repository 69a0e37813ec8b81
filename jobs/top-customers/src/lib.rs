//! The customers with the most revenue. The native benchmark runs this code too.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};
use wasmgrid_sdk::{Context, Decimal, Record, Result, export, job};

/// The two columns that cross into the sandbox.
#[derive(Record)]
pub struct Invoice {
    /// Opening fails unless the cache really is placed by this column.
    #[affinity]
    pub customer_id: i64,
    /// The amount.
    pub total: Decimal,
}

/// The job's argument.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Top {
    /// How many customers to give.
    pub n: usize,
}

impl Default for Top {
    fn default() -> Self {
        Self { n: 10 }
    }
}

/// A customer's revenue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Revenue {
    /// The customer.
    pub customer_id: i64,
    /// The sum of their invoices.
    pub total: Decimal,
}

/// The top customers in the scope. Cutting to `n` here is safe only because a customer never spans scopes.
#[job(reduce = merge)]
pub fn top_customers(cx: &Context, args: Top) -> Result<Vec<Revenue>> {
    let totals = cx.cache::<Invoice>("invoices")?.sum_by_affinity("total")?;
    Ok(largest(totals, args.n))
}

/// The top customers of several scopes.
pub fn merge(parts: Vec<Vec<Revenue>>, args: &Top) -> Vec<Revenue> {
    largest(parts.into_iter().flatten().map(|revenue| (revenue.customer_id, revenue.total)), args.n)
}

/// The `n` customers with the largest totals, largest first, and ties by lower id.
pub fn largest(totals: impl IntoIterator<Item = (i64, Decimal)>, n: usize) -> Vec<Revenue> {
    let mut best = BinaryHeap::new();
    // Most customers are below the worst of the best so far, and cost one comparison. A `fold` is faster than a `for`.
    totals.into_iter().fold(None, |floor, (customer_id, total)| match floor {
        Some(least) if total < least => floor,
        _ => admit(&mut best, n, (Reverse(total), customer_id)),
    });
    best.into_sorted_vec().into_iter().map(|(Reverse(total), customer_id)| Revenue { customer_id, total }).collect()
}

/// Keeps the `n` best, and gives the least total among them once there are that many.
#[cold]
fn admit(best: &mut BinaryHeap<(Reverse<Decimal>, i64)>, n: usize, rank: (Reverse<Decimal>, i64)) -> Option<Decimal> {
    if best.len() < n {
        best.push(rank);
    } else if let Some(mut worst) = best.peek_mut().filter(|worst| rank < **worst) {
        *worst = rank;
    }
    best.peek().filter(|_| best.len() == n).map(|&(Reverse(total), _)| total)
}

export!(top_customers);

#[cfg(test)]
mod tests;
