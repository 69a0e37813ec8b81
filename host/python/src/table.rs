//! Rows in memory, as columns.

use std::sync::Arc;

use arrow_array::RecordBatchIterator;
use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_schema::{Field, Schema};
use futures::TryStreamExt;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyIterator, PyList};
use wasmgrid_client::{Batch, ColumnDef, Query, QueryRows, Result, Type};
use wasmgrid_store::arrow;

use crate::driver::{Later, raise};
use crate::frames::CAPSULE;
use crate::rows::Names;

#[pyclass(frozen, module = "wasmgrid")]
#[derive(Default)]
pub struct Table {
    pub columns: Arc<[ColumnDef]>,
    pub batches: Vec<Batch>,
    #[pyo3(get)]
    rows_changed: Option<u64>,
}

impl Table {
    pub fn new(columns: Arc<[ColumnDef]>, batches: Vec<Batch>) -> Self {
        Self { columns, batches, rows_changed: None }
    }

    pub fn of(rows: QueryRows) -> Self {
        Self::new(rows.columns().into(), vec![rows.into_batch()])
    }

    /// A statement's whole result.
    pub async fn fetch(query: Query) -> Result<Later> {
        let rows = query.stream().await?;
        let (columns, rows_changed) = (rows.columns().into(), rows.rows_changed());
        Ok(Later::of(Self { columns, rows_changed, batches: rows.map_ok(QueryRows::into_batch).try_collect().await? }))
    }
}

#[pymethods]
impl Table {
    #[getter(columns)]
    fn names(&self) -> Vec<&str> {
        self.columns.iter().map(|column| &*column.name).collect()
    }

    fn __len__(&self) -> usize {
        self.batches.iter().map(Batch::len).sum()
    }

    fn __repr__(&self) -> String {
        format!("<wasmgrid.Table of {} rows: {}>", self.__len__(), self.names().join(", "))
    }

    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.to_list(py)?.try_iter()
    }

    fn to_list<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let (names, list) = (Names::new(py, self.names()), PyList::empty(py));
        self.batches.iter().try_for_each(|rows| names.append(&list, rows).and_then(|()| py.check_signals()))?;
        Ok(list)
    }

    fn to_arrow<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("pyarrow")?.call_method1("table", (this,))
    }

    /// Its columns stay Arrow's, since NumPy's would turn ints beside a null into floats.
    fn to_pandas<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let options = PyDict::new(this.py());
        options.set_item("types_mapper", this.py().import("pandas")?.getattr("ArrowDtype")?)?;
        Self::to_arrow(this)?.call_method("to_pandas", (), Some(&options))
    }

    fn to_polars<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.py().import("polars")?.call_method1("DataFrame", (this,))
    }

    /// A schema that is asked for may be ignored.
    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        drop(requested_schema);
        let field = |column: &ColumnDef| {
            let mark = (column.ty == Type::Uuid).then(|| ("ARROW:extension:name".to_owned(), "arrow.uuid".to_owned()));
            Field::new(&column.name, arrow::data_type(column.ty), true).with_metadata(mark.into_iter().collect())
        };
        let schema = Arc::new(Schema::new(self.columns.iter().map(field).collect::<Vec<_>>()));
        let convert = |rows: &Batch| arrow::to_record_batch(schema.clone(), rows.clone());
        let batches = py.detach(|| self.batches.iter().map(convert).collect::<Result<Vec<_>>>()).map_err(raise)?;
        let reader = RecordBatchIterator::new(batches.into_iter().map(Ok), schema);
        PyCapsule::new_with_value(py, FFI_ArrowArrayStream::new(Box::new(reader)), CAPSULE)
    }
}
