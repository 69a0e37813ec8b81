//! Transactions. The Rust client's loop makes the attempts, and hands each to Python in turn.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tokio::sync::{Mutex, mpsc, oneshot};
use wasmgrid_client::{self as client, ChangeKind, Error, Result};

use crate::cache::Cache;
use crate::driver::{Answer, Held, Later};
use crate::grid::bind;
use crate::rows::Given;
use crate::table::Table;
use crate::values;

#[pyclass(frozen, module = "wasmgrid")]
pub struct Transaction(Held<client::Transaction>);

#[pyclass(frozen)]
pub struct Attempts(Held<Arc<Mutex<Option<Turns>>>>);

struct Turns {
    all: BoxFuture<'static, Result<()>>,
    begun: mpsc::UnboundedReceiver<(client::Transaction, oneshot::Sender<bool>)>,
    /// Takes whether Python's work on the attempt under way has returned.
    ended: Option<oneshot::Sender<bool>>,
}

/// Stands for the exception that Python's work raised.
fn raised() -> Error {
    Error::job_failed("the transaction's function raised an exception")
}

impl Attempts {
    pub fn new(grid: &Held<client::Grid>) -> Self {
        let ((begin, begun), mode, grid) = (mpsc::unbounded_channel(), grid.mode, client::Grid::clone(grid));
        let work = move |transaction| {
            let (end, ended) = oneshot::channel();
            let _ = begin.send((transaction, end));
            async { if ended.await == Ok(true) { Ok(()) } else { Err(raised()) } }
        };
        let all = async move { grid.transaction(work).await }.boxed();
        Self(mode.hold(Arc::new(Mutex::new(Some(Turns { all, begun, ended: None })))))
    }
}

#[pymethods]
impl Attempts {
    /// Ends the attempt under way, and gives another, or `None` once the outcome of that one stands.
    fn next(&self, py: Python<'_>, returned: bool) -> Answer {
        let mode = self.0.mode;
        self.0.run(py, |shared| async move {
            // It is out of its place meanwhile, so that it is rolled back if this wait is given up.
            let mut turns = shared.lock().await.take().ok_or_else(raised)?;
            let _ = turns.ended.take().map(|ended| ended.send(returned));
            let (transaction, ended) = tokio::select! {
                outcome = &mut turns.all => {
                    return outcome.or_else(|error| if error == raised() { Ok(()) } else { Err(error) }).map(Later::none);
                }
                Some(begun) = turns.begun.recv() => begun,
            };
            *shared.lock().await = Some(Turns { ended: Some(ended), ..turns });
            Ok(Later::of(Transaction(mode.hold(transaction))))
        })
    }

    /// Rolls back an attempt that is still under way.
    fn abandon(&self) {
        if let (Ok(_entered), Ok(mut turns)) = (self.0.mode.enter(), self.0.try_lock()) {
            *turns = None;
        }
    }
}

#[pymethods]
impl Transaction {
    fn get(&self, py: Python<'_>, cache: &Cache, key: Bound<'_, PyAny>) -> Answer {
        let ((cache, columns, names), key) = (cache.parts(), values::key(&key)?);
        self.0.run(py, |tx| async move { Ok(names.first(tx.get_untyped(&cache, &key, &columns).await?)) })
    }

    fn put(&self, py: Python<'_>, cache: &Cache, row: Bound<'_, PyAny>) -> Answer {
        self.put_all(py, cache, PyTuple::new(py, [row])?.into_any())
    }

    fn put_all(&self, py: Python<'_>, cache: &Cache, rows: Bound<'_, PyAny>) -> Answer {
        let (cache, ..) = cache.parts();
        let given = Given::all(cache.definition(), rows.try_iter()?)?;
        self.0.run(py, |tx| async move {
            let Some(Given { columns, rows }) = given else { return Ok(Later::none(())) };
            tx.write(&cache, ChangeKind::Put, &columns, rows).await.map(Later::none)
        })
    }

    fn insert(&self, py: Python<'_>, cache: &Cache, row: Bound<'_, PyAny>) -> Answer {
        let (cache, ..) = cache.parts();
        let Given { columns, rows } = Given::one(cache.definition(), &row)?;
        self.0.run(py, |tx| async move { tx.insert_untyped(&cache, &columns, rows).await.map(Later::none) })
    }

    fn delete(&self, py: Python<'_>, cache: &Cache, key: Bound<'_, PyAny>) -> Answer {
        let ((cache, ..), key) = (cache.parts(), values::key(&key)?);
        self.0.run(py, |tx| async move { tx.delete_untyped(&cache, key).await.map(Later::of) })
    }

    #[pyo3(signature = (text, *parameters, timeout = None, memory = None))]
    fn sql(&self, text: &str, parameters: Bound<'_, PyTuple>, timeout: Option<f64>, memory: Option<u64>) -> Answer {
        self.0.mode.run(parameters.py(), Table::fetch(bind(self.0.sql(text), &parameters, timeout, memory)?))
    }
}
