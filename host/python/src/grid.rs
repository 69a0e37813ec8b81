//! The connection, and its snapshots.

use std::path::PathBuf;

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use wasmgrid_client::{self as client, Credentials, Query};

use crate::admin::Admin;
use crate::cache::Cache;
use crate::compute::{Compute, Terms};
use crate::driver::{Answer, Held, Later, Mode, raise, refuse, seconds};
use crate::table::Table;
use crate::transaction::Attempts;
use crate::{source, values};

#[pyclass(frozen, module = "wasmgrid")]
pub struct Grid(Held<client::Grid>, Credentials);

#[pyclass(frozen, module = "wasmgrid")]
pub struct Snapshot(Held<client::Snapshot>);

#[pyfunction]
pub fn open(
    py: Python<'_>,
    addresses: Option<Bound<'_, PyAny>>,
    credentials: Option<PathBuf>,
    timeout: Option<f64>,
    is_async: bool,
) -> Answer {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let lists = addresses.as_ref().map(values::names).transpose()?.or(variable("WASMGRID_ADDRESS").map(|it| vec![it]));
    let credentials = credentials.or(variable("WASMGRID_CREDENTIALS").map(PathBuf::from));
    let (addresses, file) = match lists {
        Some(lists) => {
            let missing =
                || refuse("pass a credentials file, or set WASMGRID_CREDENTIALS; `wasmgrid certs` makes them");
            let addresses = lists.iter().flat_map(|list| list.split(',')).filter(|address| !address.trim().is_empty());
            (addresses.map(str::to_owned).collect(), credentials.ok_or_else(missing)?)
        }
        None => {
            let missing = || refuse("pass the nodes' addresses, set WASMGRID_ADDRESS, or start `wasmgrid dev`");
            let (addresses, file) = wasmgrid_local::dev::find().ok_or_else(missing)?;
            (addresses, credentials.unwrap_or(file))
        }
    };
    let (mode, credentials) = (Mode::new(is_async)?, Credentials::from_file(file).map_err(raise)?);
    let timeout = timeout.map_or(Ok(client::Grid::TIMEOUT_DEFAULT), seconds)?;
    mode.run(py, async move {
        let grid = client::Grid::connect(addresses, credentials.clone()).await?;
        Ok(Later::of(Grid(mode.hold(grid.with_timeout(timeout)), credentials)))
    })
}

/// A statement with its values and limits.
pub fn bind(
    query: Query,
    parameters: &Bound<'_, PyTuple>,
    timeout: Option<f64>,
    memory: Option<u64>,
) -> PyResult<Query> {
    let query = values::list(parameters)?.into_iter().fold(query, Query::bind);
    let timeout = timeout.map_or(Ok(Query::TIMEOUT_DEFAULT), seconds)?;
    Ok(query.timeout(timeout).memory(memory.unwrap_or(Query::MEMORY_BYTES_DEFAULT)))
}

#[pymethods]
impl Grid {
    fn cache(&self, py: Python<'_>, name: String) -> Answer {
        let mode = self.0.mode;
        self.0.run(py, |grid| async move { Ok(Cache::later(mode, grid.untyped(&name).await?)) })
    }

    #[pyo3(signature = (text, *parameters, timeout = None, memory = None))]
    fn sql(&self, text: &str, parameters: Bound<'_, PyTuple>, timeout: Option<f64>, memory: Option<u64>) -> Answer {
        self.0.mode.run(parameters.py(), Table::fetch(bind(self.0.sql(text), &parameters, timeout, memory)?))
    }

    #[pyo3(signature = (text, *parameters, timeout = None, memory = None))]
    fn sql_stream(
        &self,
        text: &str,
        parameters: Bound<'_, PyTuple>,
        timeout: Option<f64>,
        memory: Option<u64>,
    ) -> Answer {
        let (query, mode) = (bind(self.0.sql(text), &parameters, timeout, memory)?, self.0.mode);
        mode.run(parameters.py(), query.stream().map_ok(move |rows| source::rows(mode, rows.map_ok(Table::of))))
    }

    #[pyo3(signature = (caches, *, timeout = None, memory = None, request_id = None, on_log = None))]
    fn compute(
        &self,
        caches: Bound<'_, PyAny>,
        timeout: Option<f64>,
        memory: Option<u64>,
        request_id: Option<String>,
        on_log: Option<Py<PyAny>>,
    ) -> PyResult<Compute> {
        Terms { timeout, memory, request_id, on_log }.apply(self.0.mode, self.0.compute(values::names(&caches)?))
    }

    fn transaction(&self, work: Bound<'_, PyAny>) -> Answer {
        let driver = if self.0.mode.is_async { "transact_async" } else { "transact" };
        Ok(work.py().import("wasmgrid._waiting")?.call_method1(driver, (Attempts::new(&self.0), &work))?.unbind())
    }

    fn snapshot(&self, py: Python<'_>) -> Answer {
        let mode = self.0.mode;
        self.0.run(py, |grid| async move { Ok(Later::of(Snapshot(mode.hold(grid.snapshot().await?)))) })
    }

    fn verify(&self, py: Python<'_>, child: String, column: String, parent: String) -> Answer {
        let mode = self.0.mode;
        self.0.run(py, |grid| async move {
            let verification = grid.verify(&child, &column, &parent).await?;
            let faults =
                stream::try_unfold(verification, |mut it| async { Ok(it.next().await?.map(|fault| (fault, it))) });
            Ok(source::items(mode, faults.map_ok(fault).boxed()))
        })
    }

    #[getter]
    fn admin(&self) -> Admin {
        Admin { grid: self.0.mode.hold(client::Grid::clone(&self.0)), credentials: self.1.clone() }
    }

    fn with_timeout(&self, timeout: f64) -> PyResult<Self> {
        Ok(Self(self.0.mode.hold(self.0.with_timeout(seconds(timeout)?)), self.1.clone()))
    }

    fn close(&self, py: Python<'_>) -> Answer {
        self.0.run(py, |grid| async move {
            grid.close().await;
            Ok(Later::none(()))
        })
    }

    fn __enter__(this: Py<Self>) -> PyResult<Py<Self>> {
        if this.get().0.mode.is_async { Err(refuse("use `async with wasmgrid.connect_async(...)`")) } else { Ok(this) }
    }

    /// A forked child that leaves the block leaves the connection to its parent.
    #[pyo3(signature = (*_failure))]
    fn __exit__(&self, py: Python<'_>, _failure: Bound<'_, PyTuple>) -> Answer {
        if self.0.mode.enter().is_ok() { self.close(py) } else { Ok(py.None()) }
    }
}

#[pymethods]
impl Snapshot {
    fn get(&self, cache: &Cache, key: Bound<'_, PyAny>) -> Answer {
        let (untyped, columns, names) = cache.parts();
        let keys = untyped.keys([values::key(&key)?]).map_err(raise)?;
        self.0.run(key.py(), |snapshot| async move {
            let rows = snapshot.get_untyped(&untyped, keys, &columns).await?.rows;
            Ok(names.first(Some(rows).filter(|rows| !rows.is_empty())))
        })
    }

    fn get_all(&self, cache: &Cache, keys: Bound<'_, PyAny>) -> Answer {
        let ((untyped, columns, names), batch) = (cache.parts(), cache.keys(&keys)?);
        self.0.run(keys.py(), |it| async move { Ok(names.found(it.get_untyped(&untyped, batch, &columns).await?)) })
    }

    fn count(&self, py: Python<'_>, cache: &Cache) -> Answer {
        let (untyped, ..) = cache.parts();
        self.0.run(py, |snapshot| async move { snapshot.len_untyped(&untyped).await.map(Later::of) })
    }

    #[pyo3(signature = (cache, columns = None))]
    fn scan(&self, py: Python<'_>, cache: &Cache, columns: Option<Vec<String>>) -> Answer {
        cache.scanned(py, self.0.mode, columns, |cache, columns| self.0.scan_untyped(cache, columns))
    }

    #[pyo3(signature = (text, *parameters, timeout = None, memory = None))]
    fn sql(&self, text: &str, parameters: Bound<'_, PyTuple>, timeout: Option<f64>, memory: Option<u64>) -> Answer {
        self.0.mode.run(parameters.py(), Table::fetch(bind(self.0.sql(text), &parameters, timeout, memory)?))
    }

    #[pyo3(signature = (caches, *, timeout = None, memory = None, on_log = None))]
    fn compute(
        &self,
        caches: Bound<'_, PyAny>,
        timeout: Option<f64>,
        memory: Option<u64>,
        on_log: Option<Py<PyAny>>,
    ) -> PyResult<Compute> {
        Terms { timeout, memory, request_id: None, on_log }.apply(self.0.mode, self.0.compute(values::names(&caches)?))
    }
}

/// A list of one.
fn fault(fault: client::Fault) -> Later {
    let kind = if fault.kind == client::FaultKind::Misplaced { "misplaced" } else { "no_parent" };
    let rest =
        values::from_json(serde_json::json!({ "fault": kind, "node": fault.node, "parent_node": fault.parent_node }));
    Later::new(move |py| {
        let key = fault.key.iter().map(|part| values::to_python(py, part.as_ref())).collect::<PyResult<Vec<_>>>()?;
        let dict = rest.make(py)?;
        dict.bind(py).set_item("key", PyTuple::new(py, key)?)?;
        Ok(PyList::new(py, [dict])?.into_any().unbind())
    })
}
