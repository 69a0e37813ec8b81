//! The SDK's grid in memory, as the host of jobs under pytest.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use wasmgrid_client::{Batch, Column, Error, ErrorKind, Result, Type};
use wasmgrid_model::Emitted;
use wasmgrid_record::FieldDef;
use wasmgrid_sdk::testing::{self, Scope};

use crate::driver::{raise, refuse};
use crate::rows::{Given, Names};
use crate::{admin, values};

#[pyclass(unsendable)]
pub struct TestGrid(testing::Grid);

/// The guest library's `Host`.
#[pyclass(unsendable)]
struct Run(Option<testing::Run>);

type Codes = (u8, u8, u8);
type Page = (Vec<Vec<Py<PyAny>>>, u32);

fn raise_own(error: wasmgrid_sdk::Error) -> PyErr {
    let kind = match error.kind() {
        wasmgrid_sdk::ErrorKind::NotFound => ErrorKind::NotFound,
        wasmgrid_sdk::ErrorKind::AlreadyExists => ErrorKind::AlreadyExists,
        wasmgrid_sdk::ErrorKind::Refused => ErrorKind::Refused,
        _ => ErrorKind::JobFailed,
    };
    raise(Error::new(kind, error.message()))
}

fn type_of(codes: Codes) -> PyResult<Type> {
    Type::from_codes(codes).map_err(|error| raise(error.into()))
}

fn page(py: Python<'_>, (rows, rest): (Batch, u32)) -> PyResult<Page> {
    let list = |column: &Column| (0..column.len()).map(|row| values::to_python(py, column.get(row))).collect();
    Ok((rows.columns.iter().map(list).collect::<PyResult<_>>()?, rest))
}

#[pymethods]
impl TestGrid {
    #[new]
    fn new() -> Self {
        Self(testing::Grid::new())
    }

    #[pyo3(signature = (name, columns, **settings))]
    fn create_cache(&mut self, name: String, columns: &str, settings: Option<Bound<'_, PyDict>>) -> PyResult<()> {
        self.0.create(admin::spec(name, settings.as_ref())?, columns).map_err(raise_own)
    }

    fn load(&mut self, cache: &str, rows: Bound<'_, PyAny>) -> PyResult<()> {
        let cache = self.0.cache(cache).map_err(raise_own)?;
        let Some(Given { columns, rows }) = Given::all(&cache, rows.try_iter()?)? else { return Ok(()) };
        self.0.load_columns(&cache, &columns, &rows).map_err(raise_own)
    }

    fn partition_count(&self, cache: &str) -> PyResult<u32> {
        self.0.partition_count(cache).map_err(raise_own)
    }

    fn begin(
        &self,
        cache: &str,
        keys: Bound<'_, PyAny>,
        partitions: Vec<u32>,
        writes: bool,
        emits: Vec<(String, Codes)>,
    ) -> PyResult<Run> {
        let scope =
            if partitions.is_empty() { Scope::Keys(values::list(&keys)?) } else { Scope::Partitions(partitions) };
        let emits = emits.into_iter().map(|(name, codes)| Ok((name, type_of(codes)?))).collect::<PyResult<_>>()?;
        Ok(Run(Some(self.0.begin(cache, scope, writes, emits).map_err(raise_own)?)))
    }

    fn end<'py>(&self, py: Python<'py>, mut run: PyRefMut<'_, Run>) -> PyResult<Bound<'py, PyList>> {
        let (list, mut batches) = (PyList::empty(py), self.0.end(run.0.take().ok_or_else(ended)?).map_err(raise_own)?);
        let columns = Emitted::columns_of(&batches);
        for batch in &mut batches {
            batch.fit(&columns).map_err(raise)?;
            Names::new(py, batch.names.iter().map(String::as_str)).append(&list, &batch.rows)?;
        }
        Ok(list)
    }
}

fn ended() -> PyErr {
    refuse("the job has ended")
}

impl Run {
    fn call<T>(&mut self, function: impl FnOnce(&mut testing::Run) -> Result<T>) -> PyResult<T> {
        function(self.0.as_mut().ok_or_else(ended)?).map_err(raise)
    }
}

#[pymethods]
impl Run {
    fn open(&mut self, name: &str, columns: Vec<String>) -> PyResult<u32> {
        let fields = columns.iter().map(|name| FieldDef::from_codes(name, (0, 0, 0), 0));
        self.call(|run| run.session.open(name, &fields.collect::<Result<Vec<_>, _>>()?))
    }

    fn describe(&mut self, cache: u32) -> PyResult<Vec<(String, u8, bool)>> {
        let schema = &self.call(|run| run.session.describe(cache).cloned())?.schema;
        Ok(schema
            .shown()
            .map(|(at, column)| (column.name.clone(), column.ty.codes().0, at == schema.affinity))
            .collect())
    }

    fn count(&mut self, cache: u32) -> PyResult<u64> {
        self.call(|run| run.session.count(cache))
    }

    fn get<'py>(&mut self, py: Python<'py>, cache: u32, key: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.call(|run| run.session.get(cache, key))?))
    }

    fn scan(
        &mut self,
        py: Python<'_>,
        cache: u32,
        conditions: Vec<(String, u32, Vec<u8>)>,
        grouped: bool,
    ) -> PyResult<Page> {
        let conditions = conditions.iter().map(|(column, test, values)| (&**column, *test, &**values));
        page(py, self.call(|run| run.session.scan_where(cache, conditions, grouped))?)
    }

    fn sql(&self, _query: &str, _parameters: &[u8]) -> PyResult<()> {
        Err(refuse("the grid in memory has no SQL; test this job on a cluster, such as that of `wasmgrid dev`"))
    }

    fn next(&mut self, py: Python<'_>, cursor: u32) -> PyResult<Page> {
        page(py, self.call(|run| run.session.next(cursor))?)
    }

    fn close(&mut self, cursor: u32) {
        self.0.iter_mut().for_each(|run| run.session.close(cursor));
    }

    fn put(&mut self, cache: u32, row: &[u8]) -> PyResult<()> {
        self.call(|run| run.session.put(cache, &[], row))
    }

    fn insert(&mut self, cache: u32, row: &[u8]) -> PyResult<()> {
        self.call(|run| run.session.insert(cache, &[], row))
    }

    fn delete(&mut self, cache: u32, key: &[u8]) -> PyResult<bool> {
        self.call(|run| run.session.delete(cache, key))
    }

    fn emit(&mut self, names: Vec<String>, types: Vec<Codes>, columns: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        let mut rows = Batch::new(types.into_iter().map(type_of).collect::<PyResult<Vec<_>>>()?);
        for (cells, column) in rows.columns.iter_mut().zip(columns) {
            values::list(&column)?
                .iter()
                .try_for_each(|value| cells.push(value.as_ref()))
                .map_err(|it| raise(it.into()))?;
        }
        self.call(|run| run.session.emit(Emitted { names, rows }))
    }

    fn affinity_keys<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.call(|run| Ok(run.session.affinity_keys()))?))
    }

    fn partitions(&mut self) -> PyResult<Vec<u32>> {
        self.call(|run| Ok(run.session.scope().partitions.iter().map(|(number, _)| *number).collect()))
    }

    fn node(&mut self) -> PyResult<String> {
        Ok(format!("n{}", self.partitions()?[0] % 3 + 1))
    }
}
