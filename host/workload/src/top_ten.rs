//! The top ten customers by revenue, asked for in each way that the demo and benchmarks compare.

use std::fmt;

use futures::TryStreamExt;
use top_customers::{Invoice, Revenue, Top, Totals};
use wasmgrid_client::{Compute, Grid, Job, Module, Record, Result, UntypedCache};

const TOP: Top = Top { n: 10 };

/// A way to get the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Approach {
    /// Streams the two columns that are needed from all nodes at once, and runs the job's aggregation in the client.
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
        let (mut batches, mut totals) = (self.invoices.scan(&columns), Totals::default());
        while let Some(rows) = batches.try_next().await? {
            for row in 0..rows.len() {
                totals.add(&Invoice::read(&rows.columns, row)?);
            }
        }
        Ok(totals.largest(TOP.n))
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
