//! Rows as dicts.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyMapping, PyString};
use wasmgrid_client::{Batch, CacheDef, Error, Result, ValueRef};

use crate::driver::{Answer, Later, raise, refuse};
use crate::values::{from_python, to_python};

/// The keys of a row's dict.
#[derive(Clone)]
pub struct Names(Arc<[Py<PyString>]>);

/// Rows for a cache, and the position there of each of their columns.
pub struct Given {
    pub columns: Vec<u16>,
    pub rows: Batch,
}

impl Names {
    pub fn new<'a>(py: Python<'_>, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().map(|name| PyString::new(py, name).unbind()).collect())
    }

    pub fn dict<'a>(&self, py: Python<'_>, values: impl IntoIterator<Item = ValueRef<'a>>) -> Answer {
        let dict = PyDict::new(py);
        self.0.iter().zip(values).try_for_each(|(name, value)| dict.set_item(name, to_python(py, value)?))?;
        dict.into_py_any(py)
    }

    pub fn row(&self, py: Python<'_>, rows: &Batch, row: usize) -> Answer {
        self.dict(py, rows.columns.iter().map(|column| column.get(row)))
    }

    pub fn append(&self, list: &Bound<'_, PyList>, rows: &Batch) -> PyResult<()> {
        (0..rows.len()).try_for_each(|row| list.append(self.row(list.py(), rows, row)?))
    }

    /// The first row, or `None`.
    pub fn first(self, rows: Option<Batch>) -> Later {
        Later::new(move |py| rows.map_or_else(|| Ok(py.None()), |rows| self.row(py, &rows, 0)))
    }

    /// A row or `None` for each key.
    pub fn found(self, found: wasmgrid_client::Found) -> Later {
        Later::new(move |py| {
            let mut rows = (0..found.rows.len()).map(|row| self.row(py, &found.rows, row));
            let all = found.found.iter().map(|&is_found| if is_found { rows.next().transpose() } else { Ok(None) });
            all.collect::<PyResult<Vec<_>>>()?.into_py_any(py)
        })
    }
}

impl Given {
    pub fn one(cache: &CacheDef, row: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self::all(cache, [Ok(row.clone())])?.expect("there is a row"))
    }

    /// Mappings that all have the same keys. None if there are no rows.
    pub fn all<'py>(
        cache: &CacheDef,
        rows: impl IntoIterator<Item = PyResult<Bound<'py, PyAny>>>,
    ) -> PyResult<Option<Self>> {
        let (mut given, mut names) = (None, Vec::new());
        for (number, row) in rows.into_iter().enumerate() {
            let row =
                row?.cast_into::<PyMapping>().map_err(|_| refuse("a row is a dict, by the names of its columns"))?;
            if given.is_none() {
                names = row.keys()?.iter().collect();
                let texts = names.iter().map(|name| name.extract::<String>()).collect::<PyResult<Vec<_>>>()?;
                given = Some(Self::empty(cache, texts.iter().map(String::as_str)).map_err(raise)?);
            }
            let Self { columns, rows } = given.as_mut().expect("it was set above");
            let differs = || refuse(format!("row {number} has other columns than the first; give them all the same"));
            if row.len()? != names.len() {
                return Err(differs());
            }
            for ((name, &at), cells) in names.iter().zip(&*columns).zip(&mut rows.columns) {
                let value = from_python(&row.get_item(name).map_err(|_| differs())?, Some(cells.ty()));
                let pushed = value.and_then(|value| Ok(cells.push(value.as_ref())?));
                pushed.map_err(|error| raise(in_column(error, cache, at)))?;
            }
        }
        Ok(given)
    }

    pub fn empty<'a>(cache: &CacheDef, names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let columns = names.map(|name| cache.schema.position(name)).collect::<Result<Vec<_>>>()?;
        cache.schema.check_positions(&columns)?;
        if columns.is_empty() {
            return Err(Error::refused("a row needs at least one column"));
        }
        Ok(Self { rows: cache.schema.batch(&columns)?, columns })
    }
}

pub fn in_column(error: Error, cache: &CacheDef, at: u16) -> Error {
    error.context(format_args!("column `{}` of `{}`", cache.schema.column(at).name, cache.name))
}
