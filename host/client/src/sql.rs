//! SQL.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};
use wasmgrid_model::lexer::Kind;
use wasmgrid_model::{ColumnDef, Error, NodeId, Result, unknown_name};
use wasmgrid_net::message::{Response, SqlDone, SqlQuery, SqlRequest, SqlResponse, unexpected};
use wasmgrid_net::{Responses, StreamChoice};
use wasmgrid_record::{AsValue, Batch, Column, Field, Record, Source, Value, ValueError, cells};
use wasmgrid_routing::{Attempt, Policy, Route};

use crate::{Grid, Transaction};

/// The most that [`Query::fetch`] gathers.
const FETCH_BYTES_MAX: usize = 1 << 30;

/// A statement that has not been sent yet.
#[derive(Clone)]
#[must_use = "a statement runs at `execute`, `fetch` or `stream`"]
pub struct Query {
    grid: Grid,
    pub(crate) request: SqlQuery,
    pub(crate) within: Option<Transaction>,
}

/// A query's result, in parts as they arrive. Dropping it stops the query.
///
/// The result is whole only if the stream ends without an error.
pub struct QueryStream {
    pub(crate) columns: Arc<[ColumnDef]>,
    pub(crate) parts: BoxStream<'static, Result<Batch>>,
    pub(crate) done: SqlDone,
}

/// Some or all of a query's result, or some of the rows that a job emits.
#[derive(Clone, Debug, PartialEq)]
pub struct QueryRows {
    pub(crate) columns: Arc<[ColumnDef]>,
    pub(crate) batch: Batch,
}

/// One row of [`QueryRows`].
#[derive(Clone, Copy, Debug)]
pub struct QueryRow<'a> {
    rows: &'a QueryRows,
    row: usize,
}

impl Grid {
    /// Starts a statement, which is a transaction of its own. Pass values with [`Query::bind`], never by pasting them
    /// into the text.
    pub fn sql(&self, text: impl Into<String>) -> Query {
        let request = SqlQuery {
            text: text.into(),
            parameters: Vec::new(),
            timeout_micros: Query::TIMEOUT_DEFAULT.as_micros() as u64,
            memory_bytes: Query::MEMORY_BYTES_DEFAULT,
            assume_large: false,
            within: None,
            write: None,
            as_of: self.router.as_of(),
            wants_one_answer: false,
        };
        Query { grid: self.clone(), request, within: None }
    }
}

impl Query {
    /// How long a query may work unless it says otherwise.
    pub const TIMEOUT_DEFAULT: Duration = Duration::from_secs(30);
    /// The memory that a query may take on each node unless it says otherwise.
    pub const MEMORY_BYTES_DEFAULT: u64 = 1 << 30;

    /// Gives the next of `$1`, `$2` and so on its value.
    pub fn bind(mut self, value: impl AsValue) -> Self {
        cells::push(&mut self.request.parameters, value.as_value());
        self
    }

    /// Sets how long it may work. Time spent waiting for you to read its rows does not count.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout_micros = timeout.min(Grid::TIMEOUT_MAX).as_micros() as u64;
        self
    }

    /// Sets the bytes of memory that it may take on each node.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.request.memory_bytes = bytes;
        self
    }

    /// Plans it as if every cache were large, so that tests reach the shuffles with few rows.
    #[doc(hidden)]
    pub fn assume_large(mut self, large: bool) -> Self {
        self.request.assume_large = large;
        self
    }

    /// Runs it, and gives how many rows it wrote or removed, or else how many it found.
    pub async fn execute(self) -> Result<u64> {
        let stream = self.stream().await?;
        match stream.rows_changed() {
            Some(count) => Ok(count),
            None => stream.try_fold(0, |count, rows| ready(Ok(count + rows.len() as u64))).await,
        }
    }

    /// Runs it and gathers the whole result, which may take up to 1 GiB.
    pub async fn fetch(self) -> Result<QueryRows> {
        let mut stream = self.stream().await?;
        Ok(QueryRows { batch: stream.gather().await?, columns: stream.columns })
    }

    /// Runs it and returns once the first rows are there. Until then, a statement that loses a node is run again, and
    /// applies once. A write has been committed by then, unless it is in a transaction.
    pub async fn stream(mut self) -> Result<QueryStream> {
        if let Some(transaction) = self.within.take() {
            return Box::pin(transaction.stream(self)).await;
        }
        if let Some(stream) = self.start().await? {
            return Ok(stream);
        }
        // The commit then has this client's id for the write, which no node that dies can take with it.
        let attempt = |transaction: Transaction| {
            let query = self.clone();
            async move {
                let mut stream = transaction.stream(query).await?;
                Ok(QueryStream { parts: stream::iter([Ok(stream.gather().await?)]).boxed(), ..stream })
            }
        };
        Box::pin(self.grid.transaction(attempt)).await
    }

    /// None if it must be sent within a transaction.
    pub(crate) async fn start(&self) -> Result<Option<QueryStream>> {
        let (homes, text) = (&self.grid.homes, &self.request.text);
        let mut home = homes.node(&self.request, &self.grid.router.map());
        loop {
            match self.send(home).await? {
                (attempt, call, SqlResponse::Rows { names, rows, home, done }) => {
                    rows.check()?;
                    home.into_iter().for_each(|home| homes.learn(text, home));
                    let done = done.map_or_else(SqlDone::default, |done| *done);
                    return self.rest((attempt, call), names, rows, done).map(Some);
                }
                (.., SqlResponse::Call(call)) => {
                    return Ok(Some(Box::pin(self.grid.make_sql_call(call, true, None)).await?.0));
                }
                (.., SqlResponse::NeedsTransaction) => return Ok(None),
                (.., SqlResponse::Long) if home.take().is_some() => homes.forget(text),
                _ => return Err(unexpected()),
            }
        }
    }

    /// Gets the first answer.
    async fn send(&self, home: Option<NodeId>) -> Result<(Attempt, Responses, SqlResponse)> {
        let (router, is_lent) = (&self.grid.router, self.request.within.is_some());
        let writes = !is_lent && matches!(Kind::of(&self.request.text), Kind::Write | Kind::Define);
        let send = |attempt: Attempt| {
            let (write, wants_one_answer) = (writes.then(|| attempt.write_id()), home.is_some());
            let request = SqlRequest::Query(SqlQuery { write, wants_one_answer, ..self.request.clone() });
            async move {
                let stream = if wants_one_answer { StreamChoice::Shared } else { StreamChoice::Own };
                let mut call = attempt.open(request, stream).await?;
                let first = call.next().await?.ok_or_else(unexpected)?.into_sql()?;
                Ok((attempt, call, first))
            }
        };
        let (route, policy) = (home.map_or(Route::Any, Route::Rather), Policy { writes, running: self.running() });
        if is_lent { router.retry_unsent(route, policy, send).await } else { router.retry(route, policy, send).await }
    }

    fn running(&self) -> Duration {
        Duration::from_micros(self.request.timeout_micros)
    }

    /// The result that starts with these rows.
    fn rest(
        &self,
        (attempt, call): (Attempt, Responses),
        names: Vec<String>,
        first: Batch,
        done: SqlDone,
    ) -> Result<QueryStream> {
        if names.len() != first.columns.len() {
            return Err(unexpected());
        }
        let columns: Arc<[ColumnDef]> =
            names.into_iter().zip(&first.columns).map(|(name, column)| ColumnDef::new(name, column.ty())).collect();
        let running = self.running();
        let rest =
            stream::try_unfold((attempt, call, columns.clone()), move |(attempt, mut call, columns)| async move {
                let next = attempt.next(&mut call, running).await;
                let Some(response) = next.map_err(|error| error.context("the result is incomplete"))? else {
                    return Ok(None);
                };
                let rows = rows_of(response)?;
                if !rows.columns.iter().map(Column::ty).eq(columns.iter().map(|column| column.ty)) {
                    return Err(unexpected());
                }
                Ok(Some((rows, (attempt, call, columns))))
            });
        Ok(QueryStream { columns, parts: stream::iter([Ok(first)]).chain(rest).fuse().boxed(), done })
    }
}

impl QueryStream {
    /// The result's columns.
    pub fn columns(&self) -> &[ColumnDef] {
        &self.columns
    }

    /// PostgreSQL's name for the statement, such as `SELECT`, `UPDATE` or `CREATE TABLE`.
    pub fn command(&self) -> &str {
        if self.done.command.is_empty() { "SELECT" } else { &self.done.command }
    }

    /// How many rows the statement wrote or removed, if it is of a kind that does.
    pub fn rows_changed(&self) -> Option<u64> {
        self.done.count
    }

    /// Its remarks, such as that `DROP TABLE IF EXISTS` found no table.
    pub fn notices(&self) -> &[String] {
        &self.done.notices
    }

    async fn gather(&mut self) -> Result<Batch> {
        let mut batch = self.parts.try_next().await?.ok_or_else(unexpected)?;
        while let Some(part) = self.parts.try_next().await? {
            if batch.bytes() + part.bytes() > FETCH_BYTES_MAX {
                let limit = FETCH_BYTES_MAX >> 20;
                return Err(Error::refused(format!(
                    "`fetch` gathers at most {limit} MiB, and so does a write; use `stream` for a query's result"
                )));
            }
            batch.extend_from(&part, 0..part.len());
        }
        Ok(batch)
    }
}

impl Stream for QueryStream {
    type Item = Result<QueryRows>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.parts.poll_next_unpin(context).map_ok(|batch| QueryRows { columns: self.columns.clone(), batch })
    }
}

impl QueryRows {
    /// The result's columns.
    pub fn columns(&self) -> &[ColumnDef] {
        &self.columns
    }

    /// How many rows there are.
    pub fn len(&self) -> usize {
        self.batch.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.batch.is_empty()
    }

    /// The rows, one by one.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = QueryRow<'_>> {
        (0..self.len()).map(|row| QueryRow { rows: self, row })
    }

    /// The rows as records, whose fields are matched to the columns by name.
    pub fn records<R: Record>(&self) -> Result<Vec<R>> {
        let columns = R::FIELDS.iter().map(|field| self.column(field.name)).collect::<Result<Vec<_>>>()?;
        (0..self.len()).map(|row| Ok(R::build(&mut Fields { columns: &columns, row })?)).collect()
    }

    /// The rows as columns.
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// The rows as columns, without a copy.
    pub fn into_batch(self) -> Batch {
        self.batch
    }

    fn column(&self, name: &str) -> Result<&Column> {
        let names = || self.columns.iter().map(|column| &*column.name);
        let position = names().position(|other| other.eq_ignore_ascii_case(name));
        position.map(|at| &self.batch.columns[at]).ok_or_else(|| unknown_name("column", name, names()))
    }
}

impl QueryRow<'_> {
    /// The value in the column with this name. It fails if there is none, or the value does not fit `F`.
    pub fn get<F: Field>(&self, name: &str) -> Result<F> {
        Ok(Fields { columns: &[self.rows.column(name)?], row: self.row }.field(0, name)?)
    }

    /// A copy of all its values, in the columns' order.
    pub fn values(&self) -> Vec<Value> {
        self.rows.batch.row(self.row)
    }
}

/// One row of the columns that a record's fields name.
struct Fields<'a> {
    columns: &'a [&'a Column],
    row: usize,
}

impl Source for Fields<'_> {
    fn field<F: Field>(&mut self, at: usize, name: &str) -> Result<F, ValueError> {
        let value = self.columns[at].get(self.row);
        F::from_value(value).ok_or_else(|| ValueError::misread::<F>(name, value))
    }
}

fn rows_of(response: Response) -> Result<Batch> {
    let SqlResponse::Rows { rows, .. } = response.into_sql()? else { return Err(unexpected()) };
    rows.check()?;
    Ok(rows)
}
