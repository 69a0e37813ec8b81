//! Running a job over a whole group on a client's behalf, so that of its results only the final one leaves the cluster.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use wasmgrid_model::{Emitted, Error, Result, WriteId};
use wasmgrid_net::message::{JobCall, JobPart};
use wasmgrid_routing::{Dispatch, Yield};

use super::merge::Merge;
use super::{Line, Lines, Running, after_commit};

type Parts = BoxStream<'static, Result<Yield>>;

impl Running<'_> {
    pub(super) async fn coordinate(
        &self,
        call: JobCall,
        each: bool,
        write: Option<WriteId>,
        list_nodes: bool,
        lines: Lines,
    ) -> Result<JobPart> {
        let dispatch = self.dispatch(call, write, lines)?;
        let all = Vec::from_iter(0..self.services.cluster.map().group(self.group)?.partition_count());
        let total = if dispatch.changes() {
            self.merge_written(dispatch.cover(all, each, true)).await?
        } else if self.outlet.is_some() {
            // Rows cannot be taken back, so it may neither guess at the snapshot nor start over.
            self.merge_read(dispatch.cover(all, each, true), None).await?
        } else {
            let cover = |router| Dispatch { router, ..dispatch.clone() }.cover(all.clone(), each, true);
            dispatch.router.at_one_moment(|router| self.merge_read(cover(router), None)).await?
        };
        Ok(JobPart { partitions: Vec::new(), nodes: if list_nodes { total.nodes } else { Vec::new() }, ..total })
    }

    /// Does a coordinator's work for some of the partitions, at the moment that it has chosen.
    pub(super) async fn relay(&self, call: JobCall, numbers: Vec<u32>, each: bool, lines: Lines) -> Result<JobPart> {
        self.check_partitions(&numbers)?;
        let dispatch = self.dispatch(call, None, lines)?;
        if dispatch.changes() {
            return Err(Error::refused("a job that puts rows into a cache cannot be relayed"));
        }
        self.merge_read(dispatch.cover(numbers.clone(), each, true), Some(&numbers)).await
    }

    fn dispatch(&self, call: JobCall, write: Option<WriteId>, lines: Lines) -> Result<Dispatch> {
        if !self.call.export().reduces {
            return Err(Error::refused(format!(
                "job `{}` has no `reduce`, so it has a result for each node or partition; ask for its parts, or give it one",
                call.job
            )));
        }
        Ok(Dispatch {
            router: self.services.grid.router().reading(call.as_of),
            call,
            source: self.call.module.source().clone(),
            writes: write.is_some(),
            chosen_id: write,
            on_log: Some(Arc::new(move |line| drop(lines.send(Line::Log(line))))),
        })
    }

    /// `relayed` has the partitions, if they are not all.
    async fn merge_read(&self, mut parts: Parts, relayed: Option<&[u32]>) -> Result<JobPart> {
        let (mut merge, mut merged) = (Merge::new(self), 0);
        loop {
            let part = tokio::select! {
                biased;
                part = parts.try_next() => part?,
                error = self.call.watch.cancelled() => return Err(error),
            };
            let Some(yielded) = part else { break };
            merged += usize::from(matches!(yielded, Yield::Part(_)));
            self.take(&mut merge, yielded, relayed.unwrap_or_default()).await?;
        }
        tracing::debug!(target: "wasmgrid_node::merges", "merged {merged} results");
        merge.into_one(relayed.is_none()).await
    }

    /// Hears every partition out, whatever becomes of the merge: only then is it known which were written.
    async fn merge_written(&self, mut parts: Parts) -> Result<JobPart> {
        let (mut merge, mut merged, mut changed) = (Merge::new(self), Ok(()), false);
        while let Some(yielded) = parts.try_next().await? {
            changed |= matches!(&yielded, Yield::Part(part) if part.changed);
            if merged.is_ok() {
                merged = self.take(&mut merge, yielded, &[]).await;
            }
        }
        merged.map_err(|error| after_commit(error, changed))?;
        merge.into_one(true).await.map_err(|error| after_commit(error, changed))
    }

    async fn take(&self, merge: &mut Merge<'_>, yielded: Yield, partitions: &[u32]) -> Result<()> {
        match yielded {
            Yield::Part(part) => merge.add(part).await,
            Yield::Rows(rows) => {
                self.outlet.as_ref().ok_or_else(Emitted::unwanted)?.send(partitions.to_vec(), rows).await
            }
        }
    }
}
