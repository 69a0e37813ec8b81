//! The workload as real rows arrive: in no order, and with some of them changed later.

use wasmgrid_client::{Batch, ChangeKind, Grid, Result};

use crate::rows::{INVOICES_EACH, customers, invoice_total, invoices_with, java_random, load_batches};

/// The rows that are made at a time.
const ROWS_PER_BATCH: usize = 8192;
/// The rows of one request that overwrites drafts.
const OVERWRITES_AT_ONCE: usize = 1000;
/// One invoice in this many is first loaded as a draft, with a total that no finished invoice has.
const DRAFT_EVERY: u32 = 10;
const DRAFT_TOTAL: i64 = 1;

/// Customers 1 to some number, then their invoices, each in a fixed random order. A tenth of the invoices are drafts,
/// so the reports give the right answers only after [`overwrite`](Self::overwrite).
///
/// The Java drivers of `benches/peers` make the same order.
pub struct Shuffled {
    customers: Vec<u32>,
    invoices: Vec<u32>,
}

impl Shuffled {
    /// Works out the order, so that a timed load need not.
    pub fn new(customers: i64) -> Self {
        Self { customers: shuffled(customers), invoices: shuffled(customers * INVOICES_EACH) }
    }

    /// The rows of `customers`.
    pub fn customers(&self) -> impl Iterator<Item = Batch> {
        self.customers.chunks(ROWS_PER_BATCH).map(|some| customers(some.iter().map(|&number| i64::from(number) + 1)))
    }

    /// The rows of `invoices`, drafts among them.
    pub fn invoices(&self) -> impl Iterator<Item = Batch> {
        let first_form = |&number: &u32| {
            let (customer, seq, total) = invoice(number);
            (customer, seq, if is_draft(number) { DRAFT_TOTAL } else { total })
        };
        self.invoices.chunks(ROWS_PER_BATCH).map(move |some| invoices_with(some.iter().map(first_form)))
    }

    /// The rows that replace the drafts.
    pub fn overwrites(&self) -> impl Iterator<Item = Batch> {
        let mut finished = self.invoices.iter().copied().filter(|&number| is_draft(number)).map(invoice);
        std::iter::repeat_with(move || invoices_with(finished.by_ref().take(OVERWRITES_AT_ONCE)))
            .take_while(|rows| !rows.is_empty())
    }

    /// Loads the customers, then the invoices.
    pub async fn load(&self, grid: &Grid) -> Result<()> {
        load_batches(&grid.untyped("customers").await?, self.customers()).await?;
        load_batches(&grid.untyped("invoices").await?, self.invoices()).await.map(drop)
    }

    /// Replaces the drafts by ordinary writes, which a store cannot treat as a bulk load.
    pub async fn overwrite(&self, grid: &Grid) -> Result<()> {
        let cache = grid.untyped("invoices").await?;
        for rows in self.overwrites() {
            cache.write(ChangeKind::Put, &cache.schema().all(), rows).await?;
        }
        Ok(())
    }
}

fn is_draft(number: u32) -> bool {
    number.is_multiple_of(DRAFT_EVERY)
}

/// The customer, number and total of an invoice, counting all invoices from 0.
fn invoice(number: u32) -> (i64, i64, i64) {
    let (customer, seq) = (i64::from(number) / INVOICES_EACH + 1, i64::from(number) % INVOICES_EACH + 1);
    (customer, seq, invoice_total(customer, seq))
}

/// The numbers below `count`, by Fisher and Yates's method.
fn shuffled(count: i64) -> Vec<u32> {
    let mut numbers: Vec<u32> = (0..count as u32).collect();
    let mut random = java_random(count);
    for last in (1..count).rev() {
        numbers.swap(last as usize, ((random() * (last + 1)) >> 32) as usize);
    }
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_the_java_drivers() {
        assert_eq!(shuffled(10), [8, 6, 1, 5, 3, 0, 9, 2, 4, 7]);
    }

    #[test]
    fn every_row_comes_once_and_a_tenth_come_again() {
        let order = Shuffled::new(5000);
        let mut numbers = order.invoices.clone();
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..15_000));
        assert_eq!(order.customers().map(|rows| rows.len()).sum::<usize>(), 5000);
        assert_eq!(order.overwrites().map(|rows| rows.len()).sum::<usize>(), 1500);
    }
}
