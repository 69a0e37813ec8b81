//! SQL's `CALL`, once a node has worked its arguments out.

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde_json::value::RawValue;
use wasmgrid_model::{ColumnDef, Error, JobInfo, Result, SqlState};
use wasmgrid_net::message::{SqlCall, SqlDone};
use wasmgrid_record::{Batch, Column, Type, ValueRef, cells};

use super::{Call, Compute, Job, Output, Scope};
use crate::{Grid, QueryRows, QueryStream};

type Batches = BoxStream<'static, Result<Batch>>;

type Outputs = BoxStream<'static, Result<Output<Box<RawValue>>>>;

/// What a `CALL` gives.
enum Given {
    Results(Vec<Box<RawValue>>),
    /// The first that the job emitted, and all that follows them.
    Rows(QueryRows, Outputs),
}

impl Grid {
    /// Makes a call, and says whether it gives the rows that the job emits, which it may only if it `takes_rows`.
    /// A job that writes fails with `write_refusal`, if there is one.
    #[doc(hidden)]
    pub async fn make_sql_call(
        &self,
        sql: SqlCall,
        takes_rows: bool,
        write_refusal: Option<Error>,
    ) -> Result<(QueryStream, bool)> {
        let SqlCall { job, cache, key, args, request_id, timeout_micros, memory_bytes } = sql;
        let (job, args) = (Job::named(&job), RawValue::from_string(args).map_err(not_json)?);
        let (timeout, notices) = (Duration::from_micros(timeout_micros), Arc::<Mutex<Vec<String>>>::default());
        let logged = notices.clone();
        let compute = Compute { timeout, memory_bytes, request_id, write_refusal, ..self.compute([cache]) }
            .on_log(move |line| logged.lock().push(format!("[{}] {}", line.node, line.text)));
        // The node has just seen the job, and its answer has told of any newer map.
        let map = if self.router.is_behind() { self.refresh().await? } else { self.map() };
        let found = job.find(&map)?.expect("it goes by name");
        let info = &found.deployment.jobs[found.at];
        let scope = match cells::Reader::new(&key).next().transpose()? {
            Some(key) => Scope::AffinityKey(key.to_value()),
            None if info.writes => Scope::EachPartition,
            None => Scope::Broadcast,
        };
        let is_one = info.reduces || !key.is_empty();
        let given = Given::of(compute.call(scope, &job, &args), is_one, takes_rows && info.may_emit).await?;
        let are_rows = matches!(given, Given::Rows(..)) || !info.emits.is_empty();
        let (columns, parts) = given.into_table(info)?;
        let notices = std::mem::take(&mut *notices.lock());
        let done = SqlDone { command: "CALL".into(), notices, ..SqlDone::default() };
        Ok((QueryStream { columns, parts, done }, are_rows))
    }
}

impl Given {
    /// Results are all awaited, since a reader that went away after the first would leave a writer half done.
    async fn of(call: Call, reduce: bool, takes_rows: bool) -> Result<Self> {
        let mut outputs: Outputs = match (takes_rows, reduce) {
            (true, _) => call.outputs(reduce),
            (false, true) => return Ok(Self::Results(vec![call.reduce().await?])),
            (false, false) => call.parts().map_ok(Output::Result).boxed(),
        };
        let mut results = Vec::new();
        while let Some(output) = outputs.try_next().await? {
            match output {
                Output::Rows(first) => return Ok(Self::Rows(first, outputs)),
                Output::Result(part) => results.push(part.result),
            }
        }
        Ok(Self::Results(results))
    }

    fn into_table(self, job: &JobInfo) -> Result<(Arc<[ColumnDef]>, Batches)> {
        let (columns, batch): (Arc<[ColumnDef]>, _) = match self {
            Self::Rows(first, rest) => {
                let rows = |output: Output<_>| {
                    ready(Ok(if let Output::Rows(rows) = output { Some(rows.into_batch()) } else { None }))
                };
                let (columns, first) = (first.columns().into(), stream::iter([Ok(first.into_batch())]));
                return Ok((columns, first.chain(rest.try_filter_map(rows)).boxed()));
            }
            Self::Results(_) if !job.emits.is_empty() => {
                let columns = job.emits.iter().map(|(name, ty)| ColumnDef::new(name.clone(), *ty)).collect();
                (columns, Batch::new(job.emits.iter().map(|(_, ty)| *ty)))
            }
            Self::Results(results) => {
                let mut column = Column::new(Type::Text);
                results.iter().try_for_each(|result| column.push(ValueRef::Text(result.get())))?;
                ([ColumnDef::new("result", Type::Text)].into(), Batch { columns: vec![column] })
            }
        };
        Ok((columns, stream::iter([Ok(batch)]).boxed()))
    }
}

fn not_json(error: serde_json::Error) -> Error {
    Error::refused(format!("`args` is not JSON ({error}); text needs its own quotes, as in '\"a\"'"))
        .with_state(SqlState::INVALID_TEXT_REPRESENTATION)
}
