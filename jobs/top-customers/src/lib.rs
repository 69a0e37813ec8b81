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
    let invoices = cx.cache::<Invoice>("invoices")?;
    let totals = invoices.fold_by_affinity(Decimal::ZERO, |total, invoice| *total += invoice.total)?;
    Ok(largest(totals, args.n))
}

/// The top customers of several scopes.
pub fn merge(parts: Vec<Vec<Revenue>>, args: &Top) -> Vec<Revenue> {
    largest(parts.into_iter().flatten().map(|revenue| (revenue.customer_id, revenue.total)), args.n)
}

/// The `n` customers with the largest totals, largest first, and ties by lower id.
pub fn largest(totals: impl IntoIterator<Item = (i64, Decimal)>, n: usize) -> Vec<Revenue> {
    // The heap's top is the worst of the best so far, so most customers cost one comparison.
    let mut best = BinaryHeap::new();
    for (customer_id, total) in totals {
        let rank = (Reverse(total), customer_id);
        if best.len() < n {
            best.push(rank);
        } else if let Some(mut worst) = best.peek_mut().filter(|worst| rank < **worst) {
            *worst = rank;
        }
    }
    best.into_sorted_vec().into_iter().map(|(Reverse(total), customer_id)| Revenue { customer_id, total }).collect()
}

export!(top_customers);

#[cfg(test)]
mod tests;
