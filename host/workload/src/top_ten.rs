//! The top ten customers by revenue, asked for in each way that the demo and benchmarks compare.

use std::fmt;

use futures::{StreamExt, TryStreamExt, stream};
use top_customers::{Invoice, Revenue, Top, largest, merge};
use wasmgrid_client::{Compute, Decimal, Grid, Job, Module, Record, Result, UntypedCache};

const TOP: Top = Top { n: 10 };
/// Enough to keep every node sending while the client adds up.
const PULLS_AT_ONCE: usize = 6;

/// A way to get the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Approach {
    /// Streams the two columns that are needed from all nodes at once, and totals each partition in the client.
    Pull,
    /// As `Pull`, but streams all the columns, as a grid that stores whole objects must.
    PullRows,
    /// Ships the job to each node, and reduces in the cluster.
    Broadcast,
    /// Runs the job once for each partition, and reduces in the cluster.
    Partitions,
}

/// Asks a grid that holds the workload for its top ten.
pub struct TopTen {
    invoices: UntypedCache,
    compute: Compute,
    job: Job,
}

impl TopTen {
    /// `module` is the `top-customers` job's.
    pub async fn open(grid: &Grid, module: &Module) -> Result<Self> {
        let invoices = grid.untyped("invoices").await?;
        Ok(Self { invoices, compute: grid.compute(["invoices"]), job: module.job("top_customers") })
    }

    /// The top ten, largest first.
    pub async fn ask(&self, approach: Approach) -> Result<Vec<Revenue>> {
        match approach {
            Approach::Pull => self.pull(false).await,
            Approach::PullRows => self.pull(true).await,
            Approach::Broadcast => self.compute.broadcast(&self.job, &TOP).reduce().await,
            Approach::Partitions => self.compute.each_partition(&self.job, &TOP).reduce().await,
        }
    }

    async fn pull(&self, whole_rows: bool) -> Result<Vec<Revenue>> {
        let mut columns = self.invoices.definition().bind(Invoice::FIELDS)?;
        if whole_rows {
            let others: Vec<u16> =
                self.invoices.schema().all().into_iter().filter(|at| !columns.contains(at)).collect();
            columns.extend(others);
        }
        let parts =
            stream::iter(0..self.invoices.partition_count()).map(|number| self.pull_partition(&columns, number));
        Ok(merge(parts.buffer_unordered(PULLS_AT_ONCE).try_collect().await?, &TOP))
    }

    /// A customer never spans partitions. As in the job, neighbouring rows are folded, with no map.
    async fn pull_partition(&self, columns: &[u16], number: u32) -> Result<Vec<Revenue>> {
        let batches: Vec<_> = self.invoices.scan_partitions(columns, [number]).try_collect().await?;
        let mut totals = Vec::<(i64, Decimal)>::new();
        for rows in batches {
            for row in 0..rows.len() {
                let invoice = Invoice::read(&rows.columns, row)?;
                match totals.last_mut() {
                    Some((customer, total)) if *customer == invoice.customer_id => *total += invoice.total,
                    _ => totals.push((invoice.customer_id, invoice.total)),
                }
            }
        }
        // A scan promises no order, but gives a few sorted runs, which this merges as the node does for the job.
        totals.sort_by_key(|&(customer, _)| customer);
        totals.dedup_by(|(customer, more), (kept, total)| (customer == kept).then(|| *total += *more).is_some());
        Ok(largest(totals, TOP.n))
    }
}

impl fmt::Display for Approach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pull => "pull",
            Self::PullRows => "pull-rows",
            Self::Broadcast => "broadcast",
            Self::Partitions => "partitions",
        })
    }
}
