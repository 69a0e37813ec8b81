//! Joins of every kind. One side is held in a table, and the other streams past it.

mod apply;
mod index;
mod table;

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, UInt32Array, new_null_array};
use async_trait::async_trait;
use wasmgrid_expr::Expr;
use wasmgrid_model::Result;

use self::index::NONE;
pub use self::table::Table;
use self::table::{Keys, Pairs, Test};
use super::chunk::take;
use super::coded::{all_plain, coded};
use super::evaluate::Evaluated;
use super::rows::Ready;
use super::{CHUNK_ROWS, Chunk, Env, Operator, Rows};
use crate::error::fault;
use crate::plan::{Column, Join, JoinKey, JoinKind, Method, Op, Plan, conjuncts, ids};

/// A chunk of pairs has about this many cells at most.
const CHUNK_CELLS_MAX: usize = 32 * CHUNK_ROWS;

pub async fn open<'a>(plan: &'a Plan, join: &'a Join, env: &Env) -> Result<Rows<'a>> {
    let (streamed, held) = match &join.method {
        Method::Apply(outer) => return apply::open(plan, join, outer, env).await,
        Method::BuildRight => (&plan.inputs[0], &plan.inputs[1]),
        Method::BuildLeft => (&plan.inputs[1], &plan.inputs[0]),
    };
    let shape = Shape::new(join, &held.columns);
    let table = match &held.op {
        Op::Keep(id, renaming) => {
            let build = async {
                let rows = env.keep(*id, &held.inputs[0], &renaming.sources[0]).await?;
                Table::new(rows, &renaming.columns, &shape.keys, false, env).await
            };
            env.run.tables.get(std::ptr::from_ref(join).addr(), build).await?
        }
        _ => {
            let rows = Arc::new(env.gather_coded(held).await?);
            Arc::new(Table::new(rows, &held.columns, &shape.keys, env.partition.is_some(), env).await?)
        }
    };
    let held_columns = if let Op::Keep(_, renaming) = &held.op { &renaming.columns } else { &held.columns };
    let rows = match table.rows.chunk.rows == 0 && !shape.gives_unmatched_streamed() {
        true => Ready::of(Chunk::default(), env.budget().nothing()),
        false => super::open_coded(streamed, env).await?,
    };
    shape.start(rows, &streamed.columns, table, held_columns, &plan.columns, env)
}

/// A join, in terms of the side that streams and the one that is held.
struct Shape {
    kind: JoinKind,
    holds_left: bool,
    keys: Keys,
    condition: Vec<Expr>,
    /// The part of the condition and of the test that is not keys.
    rest: Vec<Expr>,
}

impl Shape {
    fn new(join: &Join, held: &[Column]) -> Self {
        let (held, mut keys, mut rest) = (ids(held).into_iter().collect(), Keys::default(), Vec::new());
        for condition in &join.condition {
            JoinKey::of(condition, &held).map_or_else(|| rest.push(condition.clone()), |key| keys.push(key));
        }
        if let JoinKind::Mark(_, Some(test)) = &join.kind {
            let key = |part: &Expr| JoinKey::of(part, &held).filter(|key| !key.nulls_match);
            match conjuncts(test.clone()).iter().map(key).collect::<Option<Vec<_>>>() {
                Some(of_test) => {
                    keys.of_test = of_test.len();
                    of_test.into_iter().for_each(|key| keys.push(key));
                }
                None => rest.push(test.clone()),
            }
        }
        Self {
            kind: join.kind.clone(),
            holds_left: join.method == Method::BuildLeft,
            keys,
            condition: join.condition.clone(),
            rest,
        }
    }

    fn gives_unmatched_streamed(&self) -> bool {
        self.kind == JoinKind::Full || !self.holds_left && !matches!(self.kind, JoinKind::Inner | JoinKind::Semi)
    }

    /// Whether it gives held rows at the end, by whether they had a match.
    fn marks_held(&self) -> bool {
        self.kind == JoinKind::Full || self.holds_left && self.kind != JoinKind::Inner
    }

    fn start<'a>(
        self,
        rows: Rows<'a>,
        streamed: &[Column],
        table: Arc<Table>,
        held: &[Column],
        wanted: &[Column],
        env: &Env,
    ) -> Result<Rows<'a>> {
        let test = if let JoinKind::Mark(_, test) = &self.kind { test.clone() } else { None };
        let whole = |more: Option<Expr>| self.condition.iter().cloned().chain(more).collect();
        let unproven = if table.index.is_exact() { self.rest.clone() } else { whole(test.clone()) };
        let source = |column: &Column| {
            let position = |side: &[Column]| side.iter().position(|other| other.id == column.id);
            (
                position(streamed).map(Source::Streamed).or(position(held).map(Source::Held)).unwrap_or(Source::Mark),
                *column,
            )
        };
        let marks = if self.marks_held() { table.rows.chunk.rows } else { 0 };
        Ok(Box::new(Joining {
            input: Some(Evaluated::new(rows, streamed, &self.keys.streamed, env)?),
            test: Test::new(unproven, streamed, held, env)?,
            null_test: test.map(|test| Test::new(whole(Some(test.is_null())), streamed, held, env)).transpose()?,
            outputs: wanted.iter().map(source).collect(),
            probe: None,
            _held: env.budget().hold(marks)?,
            held_matched: vec![false; marks],
            held_given: 0,
            shape: self,
            table,
            env: env.clone(),
        }))
    }
}

#[derive(Clone, Copy)]
enum Source {
    Streamed(usize),
    Held(usize),
    Mark,
}

struct Joining<'a> {
    shape: Shape,
    table: Arc<Table>,
    /// None once it has ended.
    input: Option<Evaluated<'a>>,
    test: Test,
    /// For `ANY`, the pairs for which its test is null.
    null_test: Option<Test>,
    outputs: Vec<(Source, Column)>,
    probe: Option<Probe>,
    held_matched: Vec<bool>,
    held_given: usize,
    _held: crate::budget::Held,
    env: Env,
}

/// A streamed chunk whose pairs are being listed.
struct Probe {
    chunk: Chunk,
    /// Each row's next candidate. The rows before `row` have had all theirs.
    candidates: Vec<u32>,
    row: usize,
    matched: Vec<bool>,
}

#[async_trait]
impl Operator for Joining<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            self.env.pause().await;
            let chunk = match (self.probe.take(), &mut self.input) {
                (Some(probe), _) => self.pair(probe).await?,
                (None, Some(input)) => match input.next().await? {
                    Some((chunk, keys)) => self.begin(chunk, &keys).await?,
                    None => {
                        self.input = None;
                        continue;
                    }
                },
                (None, None) if self.held_given < self.held_matched.len() => self.finish()?,
                (None, None) => return Ok(None),
            };
            if chunk.rows > 0 {
                return Ok(Some(chunk));
            }
        }
    }
}

impl Joining<'_> {
    async fn begin(&mut self, chunk: Chunk, keys: &[ArrayRef]) -> Result<Chunk> {
        let (table, env) = (&*self.table, &self.env);
        let candidates = table.index.find(keys, chunk.rows)?;
        if self.shape.kind.pairs() || self.shape.holds_left {
            let matched = vec![false; if self.shape.gives_unmatched_streamed() { chunk.rows } else { 0 }];
            return self.pair(Probe { chunk, candidates, row: 0, matched }).await;
        }
        let found = self.test.any(candidates, &table.index, &chunk, table, env).await?;
        let marks = match &mut self.null_test {
            Some(test) => test.undecided(found, (&chunk, &all_plain(keys)?), &self.shape.keys, table, env).await?,
            None => found.into(),
        };
        self.alone(Some(&chunk), None, marks)
    }

    /// The next pairs of a chunk or, after its last, its rows that had none.
    async fn pair(&mut self, mut probe: Probe) -> Result<Chunk> {
        if probe.row == probe.chunk.rows {
            return self.alone(Some(&probe.chunk), None, probe.matched.into());
        }
        let pairs = self.list(&mut probe);
        let Pairs { streamed, held } = self.test.filter(pairs, &probe.chunk, &self.table, &self.env).await?;
        if !probe.matched.is_empty() {
            streamed.iter().for_each(|&row| probe.matched[row as usize] = true);
        }
        if !self.held_matched.is_empty() {
            held.iter().for_each(|&row| self.held_matched[row as usize] = true);
        }
        let mut joined = Chunk::default();
        if self.shape.kind.pairs() && !held.is_empty() {
            let is_whole = self.table.index.unique && streamed.len() == probe.chunk.rows;
            let (streamed, held, budget) = (UInt32Array::from(streamed), UInt32Array::from(held), self.env.budget());
            let column = |(source, _): &(Source, Column)| match *source {
                Source::Streamed(at) if is_whole => Ok(probe.chunk.columns[at].clone()),
                Source::Streamed(at) => take(&probe.chunk.columns[at], &streamed, budget),
                Source::Held(at) if self.table.few_values[at] => {
                    coded(held.clone(), self.table.rows.chunk.columns[at].clone())
                }
                Source::Held(at) => take(&self.table.rows.chunk.columns[at], &held, budget),
                Source::Mark => Err(fault("a join lacks a column")),
            };
            joined = Chunk { columns: self.outputs.iter().map(column).collect::<Result<_>>()?, rows: held.len() };
        }
        self.probe = (probe.row < probe.chunk.rows || !probe.matched.is_empty()).then_some(probe);
        Ok(joined)
    }

    fn list(&self, probe: &mut Probe) -> Pairs {
        let (index, room) = (
            &self.table.index,
            CHUNK_ROWS.min(1 + CHUNK_CELLS_MAX / (1 + self.table.widest_row + probe.chunk.widest_row())),
        );
        let (start, end) = (probe.row, probe.chunk.rows.min(probe.row + room));
        let candidates = &probe.candidates[start..end];
        if index.unique && !candidates.contains(&NONE) {
            probe.row = end;
            return Pairs { streamed: (start as u32..end as u32).collect(), held: candidates.to_vec() };
        }
        let mut pairs = Pairs { streamed: vec![0; end - start], held: vec![0; end - start] };
        let mut count = 0;
        if index.unique {
            // With no branch, since whether a row has a match is seldom predictable.
            for (row, &candidate) in (start as u32..).zip(candidates) {
                (pairs.streamed[count], pairs.held[count]) = (row, candidate);
                count += usize::from(candidate != NONE);
            }
            probe.row = end;
        }
        pairs.streamed.truncate(count);
        pairs.held.truncate(count);
        // Where only the held rows' marks are wanted, one that has its mark needs no more pairs.
        let only_marks = !self.shape.kind.pairs();
        let marks_whole_chains = only_marks && self.test.passes_all();
        let mut steps = 0;
        while !index.unique && probe.row < probe.chunk.rows && pairs.held.len() < room && steps < 16 * CHUNK_ROWS {
            let (candidate, is_first) =
                (probe.candidates[probe.row], pairs.streamed.last() != Some(&(probe.row as u32)));
            if candidate == NONE || marks_whole_chains && is_first && self.held_matched[candidate as usize] {
                probe.row += 1;
                continue;
            }
            if !(only_marks && self.held_matched[candidate as usize]) {
                pairs.streamed.push(probe.row as u32);
                pairs.held.push(candidate);
            }
            (probe.candidates[probe.row], steps) = (index.after(candidate), steps + 1);
        }
        pairs
    }

    /// The next held rows that are given once all streamed ones have passed.
    fn finish(&mut self) -> Result<Chunk> {
        let (start, rows) = (self.held_given, CHUNK_ROWS.min(self.held_matched.len() - self.held_given));
        self.held_given += rows;
        self.alone(
            None,
            Some(&self.table.rows.chunk.slice(start, rows)),
            self.held_matched[start..start + rows].to_vec().into(),
        )
    }

    /// The rows of one side that the join gives with no partner, by whether each had a match.
    fn alone(&self, streamed: Option<&Chunk>, held: Option<&Chunk>, matched: BooleanArray) -> Result<Chunk> {
        let rows = matched.len();
        let column = |(source, column): &(Source, Column)| match (*source, streamed, held) {
            (Source::Streamed(at), Some(chunk), _) | (Source::Held(at), _, Some(chunk)) => chunk.columns[at].clone(),
            (Source::Mark, ..) => Arc::new(matched.clone()) as ArrayRef,
            _ => new_null_array(&column.ty.arrow(), rows),
        };
        let all = || Chunk { columns: self.outputs.iter().map(column).collect(), rows };
        match self.shape.kind {
            JoinKind::Mark(..) => Ok(all()),
            JoinKind::Semi => all().filter(&matched),
            _ if matched.true_count() == rows => Ok(Chunk::default()),
            _ => all().filter(&BooleanArray::new(!matched.values(), None)),
        }
    }
}
