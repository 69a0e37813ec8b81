//! The customers with the most revenue. The demo's pull and the native benchmark run this code too.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};
use wasmgrid_sdk::{Context, Decimal, HashMap, Record, Result, export, job};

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

/// Revenue by customer.
#[derive(Default)]
pub struct Totals(HashMap<i64, Decimal>);

impl Totals {
    /// Counts an invoice.
    #[inline]
    pub fn add(&mut self, invoice: &Invoice) {
        *self.0.entry(invoice.customer_id).or_default() += invoice.total;
    }

    /// The `n` largest, largest first, and ties by lower id.
    pub fn largest(self, n: usize) -> Vec<Revenue> {
        largest(self.0.into_iter().map(|(customer_id, total)| Revenue { customer_id, total }), n)
    }
}

/// The top customers in the scope. Cutting to `n` here is safe only because a customer never spans scopes.
#[job(reduce = merge)]
pub fn top_customers(cx: &Context, args: Top) -> Result<Vec<Revenue>> {
    let mut totals = Totals::default();
    for invoice in cx.cache::<Invoice>("invoices")?.scan() {
        totals.add(&invoice);
    }
    Ok(totals.largest(args.n))
}

/// The top customers of several scopes.
pub fn merge(parts: Vec<Vec<Revenue>>, args: &Top) -> Vec<Revenue> {
    largest(parts.into_iter().flatten(), args.n)
}

fn largest(revenues: impl Iterator<Item = Revenue>, n: usize) -> Vec<Revenue> {
    // The heap's top is the worst of the best so far, so most customers cost one comparison.
    let mut best = BinaryHeap::new();
    for Revenue { customer_id, total } in revenues {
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
