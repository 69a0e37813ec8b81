//! The rows that a job emits.

use std::collections::VecDeque;
use std::future::ready;
use std::sync::Arc;

use futures::stream::{self, BoxStream, Fuse};
use futures::{StreamExt, TryStreamExt};
use serde::de::{DeserializeOwned, IgnoredAny};
use wasmgrid_model::{ColumnDef, Emitted, Error, ErrorKind, Result};
use wasmgrid_net::message::RowsTo;
use wasmgrid_record::{Record, Type};
use wasmgrid_routing::{Dispatch, Yield};

use super::{Call, Part};
use crate::QueryRows;

/// How far ahead it reads for the type of a column whose first rows are all null.
const AHEAD_BYTES_MAX: usize = 8 << 20;

/// One thing that a call gives.
#[derive(Clone, Debug, PartialEq)]
pub enum Output<T> {
    /// One or more of the rows that the job emitted. All of a call's have the same columns.
    Rows(QueryRows),
    /// A result. It comes after the rows of the runs that it covers.
    Result(Part<T>),
}

/// Gives all the rows of a call the columns of its first.
struct Shaper {
    yields: Fuse<BoxStream<'static, Result<Yield>>>,
    ahead: VecDeque<Result<Yield>>,
    /// Both are empty until the first rows.
    columns: Vec<(String, Type)>,
    shown: Arc<[ColumnDef]>,
    dispatch: Dispatch,
}

impl Call {
    /// Runs the job without its `reduce`, and yields the rows that it emits, in columns and in no order.
    ///
    /// Each row comes once, and they are all there only if the stream ends without an error. The job waits while you
    /// are behind. The rows of a job that writes come only once it has committed.
    pub fn rows(self) -> BoxStream<'static, Result<QueryRows>> {
        let rows =
            |output: Output<IgnoredAny>| ready(Ok(if let Output::Rows(rows) = output { Some(rows) } else { None }));
        self.outputs(false).try_filter_map(rows).boxed()
    }

    /// As [`Call::rows`], as records whose fields are matched to the columns by name.
    pub fn records<R: Record + Send + 'static>(self) -> BoxStream<'static, Result<R>> {
        let records = |rows: QueryRows| ready(rows.records::<R>().map(|rows| stream::iter(rows).map(Ok)));
        self.rows().and_then(records).try_flatten().boxed()
    }

    /// As [`Call::rows`], with the job's results: each of them, or with `reduce` the one that [`Call::reduce`] gives.
    pub fn outputs<T: DeserializeOwned + Send + 'static>(
        mut self,
        reduce: bool,
    ) -> BoxStream<'static, Result<Output<T>>> {
        if self.rows == RowsTo::Nobody {
            self.rows = RowsTo::Caller;
        }
        self.stream(reduce)
    }

    /// Has the nodes put the rows that the job emits into this cache, by the names of their columns, wherever its key
    /// places them. It needs a writer's credentials. Then ask for the job's results as usual.
    ///
    /// Like a load it is not atomic: after [`ErrorKind::Partial`] or [`ErrorKind::OutcomeUnknown`], some may be there.
    pub fn into_cache(mut self, cache: impl Into<String>) -> Self {
        self.rows = RowsTo::Cache(cache.into());
        self
    }
}

pub(super) fn outputs<T: DeserializeOwned + Send + 'static>(
    yields: BoxStream<'static, Result<Yield>>,
    dispatch: Dispatch,
) -> BoxStream<'static, Result<Output<T>>> {
    let shaper =
        Shaper { yields: yields.fuse(), ahead: VecDeque::new(), columns: Vec::new(), shown: Arc::default(), dispatch };
    let next = |mut shaper: Shaper| async move { Ok::<_, Error>(shaper.next().await?.map(|output| (output, shaper))) };
    stream::try_unfold(shaper, next).boxed()
}

impl Shaper {
    async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Output<T>>> {
        let next = if self.ahead.is_empty() { self.yields.next().await } else { self.ahead.pop_front() };
        let mut rows = match next.transpose()? {
            Some(Yield::Rows(rows)) => rows,
            Some(Yield::Part(part)) => return Ok(Some(Output::Result(Part::new(part, &self.dispatch)?))),
            None => return Ok(None),
        };
        if self.columns.is_empty() {
            self.learn_columns(&rows).await;
        }
        rows.fit(&self.columns).map_err(|error| self.misfit(error))?;
        Ok(Some(Output::Rows(QueryRows { columns: self.shown.clone(), batch: rows.rows })))
    }

    async fn learn_columns(&mut self, first: &Emitted) {
        let (mut open, mut bytes) = (Vec::from_iter((0..first.names.len()).filter(|&at| first.is_open(at))), 0);
        while !open.is_empty() && bytes < AHEAD_BYTES_MAX {
            let Some(next) = self.yields.next().await else { break };
            match &next {
                Ok(Yield::Rows(rows)) => {
                    open.retain(|&at| rows.is_open(at));
                    bytes += rows.bytes();
                }
                Ok(Yield::Part(part)) => bytes += part.result.len(),
                Err(_) => {}
            }
            self.ahead.push_back(next);
        }
        let later =
            self.ahead.iter().filter_map(|next| if let Ok(Yield::Rows(rows)) = next { Some(rows) } else { None });
        self.columns = Emitted::columns_of([first].into_iter().chain(later));
        self.shown = self.columns.iter().map(|(name, ty)| ColumnDef::new(name.clone(), *ty)).collect();
    }

    fn misfit(&self, error: Error) -> Error {
        let Dispatch { call, writes, .. } = &self.dispatch;
        if *writes {
            return error
                .with_kind(ErrorKind::Partial)
                .context(format_args!("job `{}` wrote, and then failed", call.job));
        }
        error.context(format_args!("job `{}` failed", call.job))
    }
}
