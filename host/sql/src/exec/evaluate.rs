//! Evaluates expressions within bounds of time and memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, BooleanArray};
use wasmgrid_expr::{Expr, Function, Meter, Program, SqlType, Stop};
use wasmgrid_model::{Error, Result};

use super::chunk::concat;
use super::coded::plain;
use super::env::too_slow;
use super::{Chunk, Env, Rows, open, open_coded};
use crate::budget::Held;
use crate::error::panicked;
use crate::limits::BUILT_BYTES_MAX;
use crate::plan::{Column, ColumnSet, ExprExt, Plan};

/// What is built from several rows at once. With more, they are taken fewer at a time.
const CHUNK_BUILT_BYTES_MAX: usize = 2 << 20;
/// Expressions that take longer than this over one chunk move to a thread of their own, where they hold up no other query.
const QUICK: Duration = Duration::from_millis(20);

/// It takes coded columns, and passes one on as it is where an expression is nothing more.
pub struct Evaluator {
    /// For each expression, the column that it passes on. The program gives the others.
    passed_on: Vec<Option<usize>>,
    program: Arc<Program>,
    /// The columns that the program reads.
    read: Vec<usize>,
    slow: bool,
    /// The last values.
    held: Held,
    env: Env,
}

/// An input's chunks, each with the values of some expressions.
pub struct Evaluated<'a> {
    input: Rows<'a>,
    evaluator: Evaluator,
    /// The rest of a chunk that was too large, last first.
    waiting: Vec<Chunk>,
}

/// Tells the thread of a slow expression that nobody waits for it any more.
struct Wanted(Arc<AtomicBool>);

impl Drop for Wanted {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

impl Evaluator {
    pub fn new<'e>(exprs: impl IntoIterator<Item = &'e Expr>, input: &[Column], env: &Env) -> Result<Self> {
        let (mut passed_on, mut computed) = (Vec::new(), Vec::new());
        for expr in exprs {
            let expr = env.resolve(expr)?;
            let column = input.iter().position(|column| expr.as_column() == Some(column.id));
            passed_on.push(column);
            computed.extend(column.is_none().then_some(expr));
        }
        let used: ColumnSet = computed.iter().flat_map(ExprExt::columns).collect();
        let (read, ids): (_, Vec<_>) =
            input.iter().map(|it| it.id).enumerate().filter(|(_, id)| used.contains(id)).unzip();
        let program = Arc::new(Program::new(&computed, &ids)?);
        Ok(Self { passed_on, program, read, slow: false, held: env.budget().nothing(), env: env.clone() })
    }

    /// The values for the last of the waiting chunks, or for as much of its start as fits.
    async fn step(&mut self, waiting: &mut Vec<Chunk>) -> Result<Option<(Chunk, Vec<ArrayRef>)>> {
        let mut bytes_max = CHUNK_BUILT_BYTES_MAX;
        while let Some(chunk) = waiting.pop() {
            self.env.pause().await;
            match self.attempt(&chunk, bytes_max).await {
                Ok(values) => {
                    let computed = Chunk { columns: values, rows: chunk.rows };
                    self.held.set(computed.bytes())?;
                    let mut computed = computed.columns.into_iter();
                    let value =
                        |at: &Option<usize>| at.map_or_else(|| computed.next(), |at| Some(chunk.columns[at].clone()));
                    let values = self.passed_on.iter().filter_map(value).collect();
                    return Ok(Some((chunk, values)));
                }
                Err(Stop::TooLarge(_)) if chunk.rows > 1 => waiting.extend(chunk.halves()),
                Err(Stop::TooLarge(_)) if bytes_max < BUILT_BYTES_MAX => {
                    bytes_max *= 2;
                    // A value is put together, and then copied into its array.
                    self.held.set(2 * bytes_max)?;
                    waiting.push(chunk);
                }
                Err(Stop::TooLarge(error) | Stop::Failed(error)) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn attempt(&mut self, chunk: &Chunk, bytes_max: usize) -> Result<Vec<ArrayRef>, Stop> {
        if self.passed_on.iter().all(Option::is_some) {
            return Ok(Vec::new());
        }
        let columns = self.read.iter().map(|&at| plain(&chunk.columns[at])).collect::<Result<_>>();
        let chunk = Chunk { columns: columns.map_err(Stop::Failed)?, rows: chunk.rows };
        let interrupt =
            |stop: bool| if stop { Err(Error::job_failed("an expression was interrupted")) } else { Ok(()) };
        if let Some(limit) = self.env.run.hurry {
            let check = &|| if self.env.run.started.elapsed() > limit { Err(too_slow()) } else { Ok(()) };
            return self.program.run(&chunk.columns, chunk.rows, &Meter { bytes_max, check });
        }
        if !self.slow {
            let (started, overran) = (Instant::now(), std::cell::Cell::new(false));
            let check = || {
                overran.set(started.elapsed() > QUICK);
                interrupt(overran.get())
            };
            let outcome = self.program.run(&chunk.columns, chunk.rows, &Meter { bytes_max, check: &check });
            if !overran.get() {
                return outcome;
            }
        }
        let (wanted, started) = (Wanted(Arc::new(AtomicBool::new(true))), Instant::now());
        let (program, flag) = (self.program.clone(), wanted.0.clone());
        // The query and its reservation last as long as the thread works for it, even if nobody waits.
        let (env, held) = (self.env.clone(), std::mem::replace(&mut self.held, self.env.budget().nothing()));
        let run = move || {
            let meter = Meter { bytes_max, check: &|| interrupt(!flag.load(Relaxed)) };
            (program.run(&chunk.columns, chunk.rows, &meter), held, env)
        };
        let outcome = tokio::task::spawn_blocking(run).await.map(|(outcome, ..)| outcome);
        self.slow = started.elapsed() > QUICK / 2;
        outcome.unwrap_or_else(|error| Err(Stop::Failed(panicked(error.try_into_panic().unwrap_or(Box::new(()))))))
    }

    /// The values for all the rows of a chunk, of which there are some. None is coded.
    pub async fn values(&mut self, chunk: &Chunk) -> Result<Vec<ArrayRef>> {
        let (mut waiting, mut parts, mut held) = (vec![chunk.clone()], Vec::new(), self.env.budget().nothing());
        while let Some((part, values)) = self.step(&mut waiting).await? {
            let values = Chunk { columns: values, rows: part.rows }.plain()?;
            if part.rows == chunk.rows {
                return Ok(values.columns);
            }
            held.grow(parts.push_mut(values).bytes())?;
        }
        self.held = held;
        let column = |at| concat(&parts.iter().map(|part| ArrayRef::clone(&part.columns[at])).collect::<Vec<_>>());
        (0..parts.first().map_or(0, |part| part.columns.len())).map(column).collect()
    }

    /// Where its one expression is true.
    pub async fn passed(&mut self, chunk: &Chunk) -> Result<BooleanArray> {
        let passed = self.values(chunk).await?[0].as_boolean().clone();
        Ok(if passed.null_count() > 0 { arrow_select::filter::prep_null_mask_filter(&passed) } else { passed })
    }
}

/// True where all these conditions are. One that can fail is tested only where those before it are true, and not null.
pub fn all_of(conditions: &[Expr]) -> Expr {
    let guards = conditions.iter().rposition(Expr::can_fail).unwrap_or(0);
    let or_false = |it: &Expr| Expr::Call(Function::Coalesce, vec![it.clone(), Expr::bool(false)], SqlType::Bool);
    Expr::and(conditions[..guards].iter().map(or_false).chain(conditions[guards..].iter().cloned()).collect())
}

/// The values of expressions that use no input, each as an array of one.
pub async fn constants<'e>(exprs: impl IntoIterator<Item = &'e Expr>, env: &Env) -> Result<Vec<ArrayRef>> {
    Evaluator::new(exprs, &[], env)?.values(&Chunk { columns: Vec::new(), rows: 1 }).await
}

/// A number of rows, unless it is null.
pub async fn count(expr: &Expr, clause: &str, env: &Env) -> Result<Option<usize>> {
    let value = constants([expr], env).await?[0].as_primitive::<Int64Type>().iter().next().flatten();
    let negative = |_| Error::job_failed(format!("{clause} must not be negative"));
    value.map(|value| usize::try_from(value).map_err(negative)).transpose()
}

impl<'a> Evaluated<'a> {
    pub fn new<'e>(
        input: Rows<'a>,
        columns: &[Column],
        exprs: impl IntoIterator<Item = &'e Expr>,
        env: &Env,
    ) -> Result<Self> {
        Ok(Self { input, evaluator: Evaluator::new(exprs, columns, env)?, waiting: Vec::new() })
    }

    pub async fn open(input: &'a Plan, exprs: Vec<&Expr>, env: &Env) -> Result<Self> {
        Self::new(open(input, env).await?, &input.columns, exprs, env)
    }

    pub(super) async fn open_coded(input: &'a Plan, exprs: Vec<&Expr>, env: &Env) -> Result<Self> {
        Self::new(open_coded(input, env).await?, &input.columns, exprs, env)
    }

    pub async fn next(&mut self) -> Result<Option<(Chunk, Vec<ArrayRef>)>> {
        if self.waiting.is_empty() {
            self.waiting.extend(self.input.next().await?);
        }
        self.evaluator.step(&mut self.waiting).await
    }
}
