//! What Python's streams read from. Waiting for a piece and taking it are two steps, so a wait that is cancelled or
//! interrupted loses nothing.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pyo3::prelude::*;
use wasmgrid_client::{Error, Result};

use crate::driver::{Answer, Held, Later, Mode, raise};
use crate::table::Table;

pub enum Piece {
    Rows(Table),
    /// A list.
    Items(Later),
}

#[pyclass(frozen)]
pub struct Source(Held<Arc<Shared>>);

struct Shared {
    pieces: tokio::sync::Mutex<BoxStream<'static, Result<Piece>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ready: Option<Piece>,
    /// Once there is one, it is given again and again: an error must not come to look like the end.
    end: Option<Result<()>>,
    is_read: bool,
}

/// A `wasmgrid.Rows`.
pub fn rows(mode: Mode, tables: impl Stream<Item = Result<Table>> + Send + 'static) -> Later {
    wrap(mode, "Rows", tables.map_ok(Piece::Rows).boxed())
}

/// A `wasmgrid.Stream` of the items in these lists.
pub fn items(mode: Mode, lists: impl Stream<Item = Result<Later>> + Send + 'static) -> Later {
    wrap(mode, "Stream", lists.map_ok(Piece::Items).boxed())
}

fn wrap(mode: Mode, class: &'static str, pieces: BoxStream<'static, Result<Piece>>) -> Later {
    let source = Source(mode.hold(Arc::new(Shared { pieces: pieces.into(), state: Mutex::default() })));
    let class = format!("{}{class}", if mode.is_async { "Async" } else { "" });
    Later::new(move |py| Ok(py.import("wasmgrid._streams")?.getattr(class)?.call1((source,))?.unbind()))
}

impl Shared {
    async fn fill(&self) {
        let mut pieces = self.pieces.lock().await;
        if !matches!(*self.state.lock(), State { ready: None, end: None, .. }) {
            return;
        }
        let (next, mut state) = (pieces.next().await, self.state.lock());
        match next.transpose() {
            Ok(Some(piece)) => state.ready = Some(piece),
            end => {
                state.end = Some(end.map(drop));
                *pieces = futures::stream::empty().boxed();
            }
        }
    }
}

#[pymethods]
impl Source {
    /// Waits until `take` has something to say.
    fn fill(&self, py: Python<'_>) -> Answer {
        self.0.run(py, |shared| async move {
            shared.fill().await;
            Ok(Later::none(()))
        })
    }

    /// A table or a list, which is empty if another reader came first; or `None` at the end.
    fn take(&self, py: Python<'_>) -> Answer {
        let mut state = self.0.state.lock();
        let (ready, end) = (state.ready.take(), state.end.clone());
        state.is_read = true;
        drop(state);
        match (ready, end) {
            (Some(Piece::Rows(table)), _) => Later::of(table),
            (Some(Piece::Items(list)), _) => list,
            (None, Some(end)) => Later::none(end.map_err(raise)?),
            (None, None) => Later::of(Vec::<i64>::new()),
        }
        .make(py)
    }

    /// All the rows, as one table.
    fn gather(&self, py: Python<'_>) -> Answer {
        self.0.run(py, |shared| async move {
            let (mut pieces, mut all) = (shared.pieces.lock().await, Table::default());
            let used = || Error::refused("these rows have been read from already; ask for them again");
            let first = {
                let mut state = shared.state.lock();
                let end = state.end.replace(Err(used()));
                if state.is_read || end.is_some() {
                    state.end = end;
                    return Err(used());
                }
                state.ready.take()
            };
            let rest = std::mem::replace(&mut *pieces, futures::stream::empty().boxed());
            let mut rest = futures::stream::iter(first.map(Ok)).chain(rest);
            while let Some(Piece::Rows(table)) = rest.try_next().await? {
                all.columns = table.columns;
                all.batches.extend(table.batches);
            }
            Ok(Later::of(all))
        })
    }
}
