//! Running a job over a whole group on a client's behalf, so that only the final result leaves the cluster.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use wasmgrid_model::{Error, Result, WriteId};
use wasmgrid_net::message::{JobCall, JobPart};
use wasmgrid_routing::Dispatch;

use super::merge::Merge;
use super::{Lines, Running, after_commit};

type Parts = BoxStream<'static, Result<JobPart>>;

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
            on_log: Some(Arc::new(move |line| drop(lines.send(line)))),
        };
        let total = if writes {
            self.merge_written(dispatch.cover(partitions, each, true)).await?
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
                Some(part) => merge.add(part).await?,
                None => return merge.into_one(true).await,
            }
        }
    }

    /// Hears every partition out, whatever becomes of the merge: only then is it known which were written.
    async fn merge_written(&self, mut parts: Parts) -> Result<JobPart> {
        let (mut merge, mut merged) = (Merge::new(self), Ok(()));
        while let Some(part) = parts.try_next().await? {
            if merged.is_ok() {
                merged = merge.add(part).await;
            }
        }
        merged.map_err(after_commit)?;
        merge.into_one(true).await.map_err(after_commit)
    }
}
