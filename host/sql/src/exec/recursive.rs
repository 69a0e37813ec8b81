//! `WITH RECURSIVE`. It makes a round only when its rows are wanted, so a `LIMIT` ends an endless one.

use std::sync::Arc;

use async_trait::async_trait;
use wasmgrid_expr::{ColumnId, Expr};
use wasmgrid_model::Result;

use super::aggregate::Groups;
use super::chunk::Gathering;
use super::evaluate::Evaluator;
use super::{Chunk, Env, Operator, Rows, open_as};
use crate::plan::{Plan, Renaming};

struct Recursion<'a> {
    id: ColumnId,
    step: &'a Plan,
    renaming: &'a Renaming,
    round: Rows<'a>,
    /// The rows that this round has given.
    given: Gathering,
    /// If repeats are dropped: the rows' keys, and those seen in all rounds.
    seen: Option<(Evaluator, Groups)>,
    env: Env,
}

pub async fn open<'a>(
    plan: &'a Plan,
    id: ColumnId,
    renaming: &'a Renaming,
    keys: Option<&[Expr]>,
    env: &Env,
) -> Result<Rows<'a>> {
    let seen = match keys {
        Some(keys) => {
            Some((Evaluator::new(keys, &renaming.columns, env)?, Groups::new(keys.iter().map(Expr::ty), env.budget())?))
        }
        None => None,
    };
    let (round, given) = (open_as(&plan.inputs[0], &renaming.sources[0], env).await?, Gathering::new(env.budget()));
    Ok(Box::new(Recursion { id, step: &plan.inputs[1], renaming, round, given, seen, env: env.clone() }))
}

#[async_trait]
impl Operator for Recursion<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        loop {
            self.env.pause().await;
            while let Some(mut chunk) = self.round.next().await? {
                if let Some((keys, seen)) = &mut self.seen {
                    let keys = Chunk { columns: keys.values(&chunk).await?, rows: chunk.rows };
                    chunk = chunk.filter(&seen.first_seen(keys)?)?;
                }
                if chunk.rows > 0 {
                    self.given.push(chunk.clone())?;
                    return Ok(Some(chunk));
                }
            }
            if self.given.rows == 0 {
                return Ok(None);
            }
            let given = std::mem::replace(&mut self.given, Gathering::new(self.env.budget()));
            let mut env = self.env.clone();
            env.rounds.push((self.id, Arc::new(given.finish([], self.env.budget())?)));
            self.round = open_as(self.step, &self.renaming.sources[1], &env).await?;
        }
    }
}
