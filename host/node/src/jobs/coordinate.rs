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
        if !self.call.export().reduces {
            return Err(Error::refused(format!(
                "job `{}` has no `reduce`, so it has a result for each node or partition; ask for its parts, or give it one",
                call.job
            )));
        }
        let (partitions, writes) = (self.services.cluster.map().group(self.group)?.partition_count(), write.is_some());
        let dispatch = Dispatch {
            router: self.services.grid.router().reading(call.as_of),
            call,
            source: self.call.module.source().clone(),
            writes,
            chosen_id: write,
            on_log: Some(Arc::new(move |line| drop(lines.send(Line::Log(line))))),
        };
        let total = if dispatch.changes() {
            self.merge_written(dispatch.cover(partitions, each, true)).await?
        } else if self.outlet.is_some() {
            // Rows cannot be taken back, so it may neither guess at the snapshot nor start over.
            self.merge_read(dispatch.cover(partitions, each, true)).await?
        } else {
            let read = |router| self.merge_read(Dispatch { router, ..dispatch.clone() }.cover(partitions, each, true));
            dispatch.router.at_one_moment(read).await?
        };
        Ok(JobPart { partitions: Vec::new(), nodes: if list_nodes { total.nodes } else { Vec::new() }, ..total })
    }

    async fn merge_read(&self, mut parts: Parts) -> Result<JobPart> {
        let mut merge = Merge::new(self);
        loop {
            let part = tokio::select! {
                biased;
                part = parts.try_next() => part?,
                error = self.call.watch.cancelled() => return Err(error),
            };
            match part {
                Some(yielded) => self.take(&mut merge, yielded).await?,
                None => return merge.into_one(true).await,
            }
        }
    }

    /// Hears every partition out, whatever becomes of the merge: only then is it known which were written.
    async fn merge_written(&self, mut parts: Parts) -> Result<JobPart> {
        let (mut merge, mut merged, mut changed) = (Merge::new(self), Ok(()), false);
        while let Some(yielded) = parts.try_next().await? {
            changed |= matches!(&yielded, Yield::Part(part) if part.changed);
            if merged.is_ok() {
                merged = self.take(&mut merge, yielded).await;
            }
        }
        merged.map_err(|error| after_commit(error, changed))?;
        merge.into_one(true).await.map_err(|error| after_commit(error, changed))
    }

    async fn take(&self, merge: &mut Merge<'_>, yielded: Yield) -> Result<()> {
        match yielded {
            Yield::Part(part) => merge.add(part).await,
            Yield::Rows(rows) => self.outlet.as_ref().ok_or_else(Emitted::unwanted)?.send(Vec::new(), rows).await,
        }
    }
}
