//! `CALL`, which runs a deployed job.

mod rows;
mod syntax;

use std::sync::Arc;

use futures::TryStreamExt;
use wasmgrid_client::Grid;
use wasmgrid_expr::{Expr, PgKind, PgType, ResultColumn, Session, array_of, read_parameter, to_column};
use wasmgrid_model::{ClusterMap, ColumnDef, Error, ErrorKind, JobInfo, Result, SqlState};
use wasmgrid_net::Role;
use wasmgrid_net::message::{AsOf, SqlCall};
use wasmgrid_record::{Type, Value, cells};

use self::syntax::{Plain, Syntax};
use super::ask::{Ask, cancelled};
use super::entry::Run;
use super::planned::{Described, describe};
use super::transaction::read_only;
use super::{Engine, Outcome, Part, Transaction};
use crate::error::fault;
use crate::exec::Chunk;

impl Engine {
    /// Runs a `CALL` for a session. If that has prepared it, it has been told what to expect.
    pub(super) async fn call(
        self: &Arc<Self>,
        mut ask: Ask,
        described: Option<&Described>,
        within: Option<&mut Transaction>,
    ) -> Result<Outcome> {
        if let Some(transaction) = within {
            transaction.check()?;
            if !transaction.is_read_only() {
                return Err(in_transaction());
            }
            ask.as_of = transaction.snapshot().await?;
        }
        let declared = described.map_or(&[][..], |it| &it.parameters[..it.parameters_used]);
        if described.is_some() {
            ask.parameters.truncate(declared.len());
        }
        let (call, info) = self.work_out_call(&ask, declared).await?;
        check_described(described, &declared_columns(&info))?;
        let command = format!("a CALL of `{}`, which writes,", info.name);
        let refusal = ask.caller.require(Role::Writer, &command).err();
        let refusal = refusal.or_else(|| (ask.as_of != AsOf::Now).then(|| read_only(&command)));
        let grid = Grid::from_router(self.grid.router().reading(ask.as_of));
        let making = grid.make_sql_call(call, described.is_none() || !info.emits.is_empty(), refusal);
        // A writer is left to its own time limit, at which it is known to have changed nothing more.
        let (stream, are_rows) = match info.writes {
            true => ask.caller.cancel.run_until_cancelled(making).await.unwrap_or_else(|| Err(cancelled_writer()))?,
            false => ask.guard(making).await?,
        };
        let (notices, columns) =
            (stream.notices().to_vec(), result_columns(if are_rows { stream.columns() } else { &[] }));
        // The job may have been deployed again as it began.
        check_described(described, &columns)
            .map_err(|error| if info.writes { error.with_kind(ErrorKind::Partial) } else { error })?;
        let rows = if are_rows { rows::relay(self, stream, ask.caller) } else { rows::gather(stream).await? };
        Ok(Outcome { notices, columns, rows, ..Outcome::done("CALL") })
    }

    /// The call that a statement stands for, and its job as it is now.
    pub(super) async fn work_out_call(self: &Arc<Self>, ask: &Ask, declared: &[PgType]) -> Result<(SqlCall, JobInfo)> {
        let (syntax, map) = (Syntax::parse(&ask.text)?, self.cluster.map());
        let (job, info) = find_job(&syntax, &map)?;
        let mut values = match plain_values(&syntax, &ask.parameters) {
            Some(values) => values?,
            None => Box::pin(self.select_values(&syntax, ask, declared)).await?,
        }
        .into_iter();
        let [cache, key, args, request_id] = syntax.arguments.map(|given| given.and_then(|_| values.next()));
        let text = |value: Option<Value>| value.filter(|it| *it != Value::Null).map(|it| it.to_string());
        let cache = text(cache).ok_or_else(|| Error::refused("the cache of a CALL cannot be null"))?;
        let (column, mut packed) = (map.cache_named(&cache)?.schema.affinity_column(), Vec::new());
        let key = match key {
            // As a quoted literal does, it takes the type that is wanted.
            Some(Value::Text(text)) if column.ty != Type::Text => {
                Some(value_of(&read_parameter(&text, PgType::of_column(column), ask.caller.session.zone)?)?)
            }
            key => key,
        };
        key.iter().for_each(|key| cells::push(&mut packed, key.as_ref()));
        let call = SqlCall {
            job,
            cache,
            key: packed,
            args: text(args).unwrap_or_else(|| "null".into()),
            request_id: text(request_id),
            timeout_micros: ask.caller.timeout.as_micros() as u64,
            memory_bytes: ask.caller.memory_bytes,
        };
        Ok((call, info.clone()))
    }

    async fn select_values(
        self: &Arc<Self>,
        syntax: &Syntax<'_>,
        ask: &Ask,
        declared: &[PgType],
    ) -> Result<Vec<Value>> {
        let ask = Ask { text: syntax.select().into(), ..ask.clone() };
        let plan = self.plan(&ask, declared).await?;
        let (mut outcome, mut rows) = (self.perform(Run::new(plan.clone(), ask), None).await?, plan.result().empty());
        while rows.len() <= 1
            && let Some(Part::Arrays { columns, rows: count }) = outcome.rows.try_next().await?
        {
            if count > 0 {
                plan.result().append(&mut rows, &Chunk { columns, rows: count })?;
            }
        }
        let several =
            || Error::refused("each argument of a CALL is one value").with_state(SqlState::CARDINALITY_VIOLATION);
        if rows.len() == 1 { Ok(rows.row(0)) } else { Err(several()) }
    }
}

/// Checks a `CALL`, and finds the types of its result and of the parameters that are given none.
pub fn describe_call(engine: &Engine, text: &str, given: &[Option<PgType>], session: &Session) -> Result<Described> {
    let (syntax, map, mut given) = (Syntax::parse(text)?, engine.cluster.map(), given.to_vec());
    let columns = declared_columns(find_job(&syntax, &map)?.1);
    let plain = |at: usize| syntax.arguments[at].as_ref().and_then(|argument| argument.plain.as_ref());
    if let (Some(Plain::Text(cache)), Some(&Plain::Parameter(key))) = (plain(0), plain(1)) {
        given.resize(given.len().max(key + 1), None);
        given[key].get_or_insert(PgType::of_column(map.cache_named(cache)?.schema.affinity_column()));
    }
    Ok(Described { columns, ..describe(engine, &syntax.select(), &given, session)? })
}

pub fn in_transaction() -> Error {
    Error::refused(
        "CALL commits by itself, so it cannot run in a transaction that may write; send it alone with autocommit on, or \
         for a job that only reads, BEGIN READ ONLY",
    )
    .with_state(SqlState::ACTIVE_SQL_TRANSACTION)
}

/// The job, as `NAME:FUNCTION`, and what its module says of it.
fn find_job<'a>(syntax: &Syntax<'_>, map: &'a ClusterMap) -> Result<(String, &'a JobInfo)> {
    let (deployment, name) = (map.deployment_named(&syntax.module)?, syntax.function.as_deref());
    let in_any_case =
        || deployment.jobs.iter().position(|job| name.is_some_and(|it| it.eq_ignore_ascii_case(&job.name)));
    let info = &deployment.jobs[JobInfo::find(&deployment.jobs, name).or_else(|error| in_any_case().ok_or(error))?];
    Ok((format!("{}:{}", deployment.name, info.name), info))
}

/// The arguments that are given, if all are plain and the last parameter is among them.
fn plain_values(syntax: &Syntax<'_>, parameters: &[Expr]) -> Option<Result<Vec<Value>>> {
    let plain: Vec<&Plain> = syntax.arguments.iter().flatten().map(|it| it.plain.as_ref()).collect::<Option<_>>()?;
    let used = plain.iter().map(|it| if let Plain::Parameter(at) = it { at + 1 } else { 0 }).max();
    let value = |plain: &Plain| match plain {
        Plain::Int(number) => Ok(Value::Int(*number)),
        Plain::Text(text) => Ok(Value::Text(text.clone())),
        Plain::Parameter(at) => value_of(&parameters[*at]),
    };
    (used == Some(parameters.len())).then(|| plain.into_iter().map(value).collect())
}

fn value_of(constant: &Expr) -> Result<Value> {
    let Expr::Constant(value, ty) = constant else { return Err(fault("a parameter is not a constant")) };
    Ok(to_column(&array_of(&[value], *ty), *ty)?.get(0).to_value())
}

/// The columns of a call, as far as they are known before it runs.
fn declared_columns(job: &JobInfo) -> Arc<[ResultColumn]> {
    result_columns(&job.emits.iter().map(|(name, ty)| ColumnDef::new(name.clone(), *ty)).collect::<Vec<_>>())
}

/// Those of emitted rows, or with none the one for the job's results.
fn result_columns(emitted: &[ColumnDef]) -> Arc<[ResultColumn]> {
    let column = |name: &str, ty| ResultColumn { name: name.into(), ty, table: 0, column: 0, is_loose: false };
    match emitted {
        [] => [column("result", PgKind::Json.into())].into(),
        _ => emitted.iter().map(|it| column(&it.name, PgType::of_column(it))).collect(),
    }
}

fn check_described(described: Option<&Described>, columns: &[ResultColumn]) -> Result<()> {
    described.map_or(Ok(()), |described| described.check_columns(columns))
}

fn cancelled_writer() -> Error {
    cancelled().with_kind(ErrorKind::OutcomeUnknown).context("the job may already have committed")
}
