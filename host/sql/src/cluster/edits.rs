//! Gets an edit to the primaries of its rows, and applies one there.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use tokio::time::timeout;
use wasmgrid_client::{Stepped, Transaction};
use wasmgrid_cluster::{Begun, Editing};
use wasmgrid_model::limits::LOCK_WAIT_MAX;
use wasmgrid_model::{CacheDef, CacheId, Change, Error, PartitionId, Result, Retry, TransactionId, WriteId};
use wasmgrid_net::message::{PartOf, Response, SqlEdit, SqlRequest, SqlResponse, Ticket, unexpected};
use wasmgrid_record::Batch;
use wasmgrid_routing::{Attempt, Policy, Route};
use wasmgrid_store::Snapshot;

use super::Engine;
use crate::error::{fault, panicked};
use crate::threads::THREADS;
use crate::write::{Action, Edit, Edited, gather};

/// The rows of one edit. More go to a partition in several.
const EDIT_BYTES_MAX: usize = 4 << 20;
const EDITS_AT_ONCE: usize = 64;
/// An edit of more rows keeps off the I/O threads.
pub const FEW_ROWS: usize = 64;
/// How long a statement by itself waits for its row, before it becomes a transaction that can be listed and cancelled.
const BRIEF_WAIT: Duration = Duration::from_millis(100);
/// Expressions that take longer over each row move to a thread of their own, where they get the second limit in all.
const QUICK: Duration = Duration::from_millis(1);
const SLOW_MAX: Duration = Duration::from_secs(30);

/// Whose edits they are.
#[derive(Clone, Copy)]
pub enum Editor<'a> {
    /// The transaction's caller, which locks the rows as it goes.
    Caller(&'a Transaction),
    /// A lane, for which the caller has locked them.
    Lane(TransactionId),
}

/// None if the row is held by another writer.
type Applied = Option<(Option<Ticket>, Edited)>;

/// One edit of one partition.
#[derive(Clone, Copy)]
struct Errand<'a> {
    engine: &'a Engine,
    at: PartitionId,
    edit: &'a Edit,
    rows: &'a Batch,
}

/// Stages an edit of any rows in a transaction.
pub async fn stage(engine: &Engine, cache: &CacheDef, edit: &Edit, rows: &Batch, by: Editor<'_>) -> Result<Edited> {
    let group = engine.cluster.map().group(cache.group)?.clone();
    let affinities = &rows.columns[edit.place_of(cache.schema.affinity)];
    if rows.len() == 1 {
        return Errand { engine, at: group.locate(affinities.get(0)), edit, rows }.stage(by).await;
    }
    let mut placed = BTreeMap::<PartitionId, Vec<u32>>::new();
    (0..rows.len()).for_each(|row| placed.entry(group.locate(affinities.get(row))).or_default().push(row as u32));
    let stage = |(at, places): (PartitionId, Vec<u32>)| async move {
        let mut edited = Edited::default();
        for places in pieces(rows, &places) {
            edited.add(Errand { engine, at, edit, rows: &gather(rows, places) }.stage(by).await?, places);
        }
        Ok::<_, Error>(edited)
    };
    let edits: Vec<_> = placed.into_iter().map(stage).collect();
    // All are awaited, since a step that is given up may take its locks after the transaction has freed the others.
    let parts: Vec<_> = stream::iter(edits).buffer_unordered(EDITS_AT_ONCE).collect().await;
    parts.into_iter().try_fold(Edited::default(), |mut all, part| {
        let Edited { count, returned, .. } = part?;
        all.count += count;
        all.returned.extend(returned);
        Ok(all)
    })
}

/// Commits an edit of one row, under a client's id for the write or else the node's own. None if the row is held.
pub async fn commit(
    engine: &Engine,
    cache: &CacheDef,
    edit: &Edit,
    row: &Batch,
    client: Option<&WriteId>,
) -> Result<Option<Edited>> {
    let at = engine.cluster.map().group(cache.group)?.locate(row.columns[edit.place_of(cache.schema.affinity)].get(0));
    let (errand, mut is_repeat) = (Errand { engine, at, edit, rows: row }, false);
    let send = |attempt: Attempt| {
        let is_first = !std::mem::replace(&mut is_repeat, true);
        // An earlier attempt may be what holds the row, so a repeat must not go on in another way.
        let waits = !is_first || client.is_some();
        let write = client.cloned().unwrap_or_else(|| attempt.write_id());
        async move {
            match errand.deliver(attempt, PartOf::Nothing { write, waits }).await {
                // Only the client can give its write another id.
                Err(error) if client.is_some() && is_first && matches!(error.retry(), Retry::Restamp(_)) => {
                    Ok(Err(error))
                }
                outcome => outcome.map(Ok),
            }
        }
    };
    Ok(engine.grid.router().retry(Route::Primary(at), Policy::WRITE, send).await??.map(|(_, edited)| edited))
}

/// Answers [`SqlRequest::Edit`].
pub async fn serve(engine: &Engine, SqlEdit { at, edit, rows, part_of }: SqlEdit) -> Result<Response> {
    let edit: Edit = postcard::from_bytes(&edit).map_err(fault)?;
    engine.cluster.map().cache(edit.cache)?.schema.check_batch(&edit.columns, &rows)?;
    Ok(match (Errand { engine, at, edit: &edit, rows: &rows }).apply(part_of).await? {
        Some((ticket, edited)) => SqlResponse::Edited { ticket, answer: encode(&edited)? }.into(),
        None => SqlResponse::Held.into(),
    })
}

impl Errand<'_> {
    async fn stage(self, by: Editor<'_>) -> Result<Edited> {
        let send = |part_of: PartOf| async move {
            let (router, policy) = (self.engine.grid.router(), Policy::READ.running(LOCK_WAIT_MAX + SLOW_MAX));
            let send = |attempt| self.deliver(attempt, part_of.clone());
            match router.retry_unsent(Route::Primary(self.at), policy, send).await? {
                Some((Some(ticket), edited)) => {
                    Ok((Stepped { ticket, wrote: edited.count > 0, waited: edited.waited }, edited))
                }
                _ => Err(unexpected()),
            }
        };
        match by {
            Editor::Caller(it) => it.step_by(self.at, |ticket| send(PartOf::Step(it.attempt(), ticket))).await,
            Editor::Lane(id) => send(PartOf::Locked(id)).await.map(|(_, edited)| edited),
        }
    }

    async fn deliver(self, attempt: Attempt, part_of: PartOf) -> Result<Applied> {
        if attempt.member().id == self.engine.cluster.id() {
            return self.apply(part_of).await;
        }
        let edit = postcard::to_stdvec(self.edit).map_err(fault)?;
        let request = SqlRequest::Edit(SqlEdit { at: self.at, edit, rows: self.rows.clone(), part_of });
        match attempt.call(request).await?.into_sql()? {
            SqlResponse::Edited { ticket, answer } => Ok(Some((ticket, decode(&answer)?))),
            SqlResponse::Held => Ok(None),
            _ => Err(unexpected()),
        }
    }

    /// On the partition's primary.
    async fn apply(self, part_of: PartOf) -> Result<Applied> {
        let cluster = &self.engine.cluster;
        let cache = cluster.map().cache(self.edit.cache)?.clone();
        let affinities = &self.rows.columns[self.edit.place_of(cache.schema.affinity)];
        let editing = match part_of {
            PartOf::Nothing { write, waits } => return self.apply_alone(&cache, write, waits).await,
            PartOf::Step(id, ticket) => cluster.transactions().edit((id, self.at), ticket, affinities).await?,
            PartOf::Locked(id) => cluster.transactions().edit_locked((id, self.at)).await?,
        };
        let (ticket, waited) = (editing.ticket(), editing.has_waited());
        let (changes, edited) = self.work_out(&cache, self.view(&cache, &editing)?).await?;
        editing.stage(changes).map(|()| Some((Some(ticket), Edited { waited, ..edited })))
    }

    async fn apply_alone(self, cache: &Arc<CacheDef>, write: WriteId, waits: bool) -> Result<Applied> {
        let affinity = self.rows.columns[self.edit.place_of(cache.schema.affinity)].get(0);
        let begin = self.engine.cluster.begin(self.at, Some(affinity), write, "a statement");
        let begun = if waits { Ok(begin.await) } else { timeout(BRIEF_WAIT, begin).await };
        let turn = match begun.ok().transpose()? {
            None => return Ok(None),
            Some(Begun::Done(answer)) => return Ok(Some((None, decode(&answer)?))),
            Some(Begun::Turn(turn)) => turn,
        };
        let (changes, edited) = self.work_out(cache, turn.snapshot()).await?;
        // An earlier attempt may yet arrive, and must find this one's answer.
        if waits || !changes.is_empty() {
            turn.commit(changes, encode(&edited)?).await?;
        }
        Ok(Some((None, edited)))
    }

    /// The partition, with as much of the transaction's changes as the edit looks at.
    fn view(self, cache: &CacheDef, editing: &Editing<'_>) -> Result<Snapshot> {
        let Edit { action, is_checked, .. } = self.edit;
        let looks_up = matches!(action, Action::Revise(_) | Action::Insert { conflict: Some(_), .. });
        let committed = editing.committed();
        let needs_parent = |child: &CacheDef| child.parent.filter(|_| !child.allow_orphans);
        let mut related: Vec<CacheId> = Vec::new();
        match action {
            Action::Put => return Ok(committed.clone()),
            _ if !is_checked && !looks_up => return Ok(committed.clone()),
            Action::Insert { .. } => related.extend(needs_parent(cache)),
            Action::Revise(revision) if revision.kind.adds() => {}
            Action::Delete | Action::Revise(_) => {
                related
                    .extend(committed.caches().iter().filter(|it| needs_parent(it) == Some(cache.id)).map(|it| it.id));
                related.extend((!related.is_empty()).then_some(cache.id));
            }
        }
        editing.view(cache.id, &self.edit.keys(cache, self.rows), &related)
    }

    async fn work_out(self, cache: &Arc<CacheDef>, view: Snapshot) -> Result<(Vec<Change>, Edited)> {
        let limit = if self.rows.len() > FEW_ROWS { 20 * QUICK } else { QUICK };
        if let Some(outcome) = within(limit, |check| self.edit.apply(cache, &view, self.rows, check)) {
            return outcome;
        }
        let (edit, cache, rows) = (self.edit.clone(), cache.clone(), self.rows.clone());
        let slow = THREADS.spawn_blocking(move || within(SLOW_MAX, |check| edit.apply(&cache, &view, &rows, check)));
        slow.await.map_err(fault)?.unwrap_or_else(|| {
            Err(Error::job_failed(format!(
                "the statement's expressions took over {SLOW_MAX:?} on one partition's rows"
            )))
        })
    }
}

/// Runs expressions, unless they take longer than this. A panic in them is their error.
pub fn within<T>(limit: Duration, work: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<T>) -> Option<Result<T>> {
    let (started, overran) = (Instant::now(), Cell::new(false));
    let check = || {
        overran.set(started.elapsed() >= limit);
        if overran.get() { Err(crate::exec::too_slow()) } else { Ok(()) }
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| work(&check))).unwrap_or_else(|payload| Err(panicked(payload)));
    (!overran.get()).then_some(outcome)
}

/// These rows, in runs that each fit one edit.
fn pieces<'a>(rows: &'a Batch, mut places: &'a [u32]) -> impl Iterator<Item = &'a [u32]> {
    const CELL_BYTES: usize = 16;
    let is_small = rows.bytes() <= EDIT_BYTES_MAX;
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let overflows = |&row: &u32| {
            let row = row as usize;
            bytes += rows.columns.iter().map(|cells| CELL_BYTES + cells.data_bytes(row..row + 1)).sum::<usize>();
            bytes > EDIT_BYTES_MAX
        };
        let end = if is_small { None } else { places.iter().position(overflows) };
        places.split_off(..end.map_or(places.len(), |end| end.max(1))).filter(|piece| !piece.is_empty())
    })
}

fn encode(edited: &Edited) -> Result<Vec<u8>> {
    postcard::to_stdvec(edited).map_err(fault)
}

fn decode(answer: &[u8]) -> Result<Edited> {
    postcard::from_bytes(answer).map_err(fault)
}
