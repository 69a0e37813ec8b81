//! A cache, and a local copy of one.

use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde_json::json;
use wasmgrid_client::{
    self as client, Batch, ChangeKind, ChangedRows, ColumnDef, Condition, Error, Position, Result, UntypedCache,
    UntypedEvent, Value, Verdict,
};

use crate::driver::{Answer, Held, Later, Mode, raise, refuse, seconds};
use crate::rows::{Given, Names, in_column};
use crate::table::Table;
use crate::{frames, source, values};

#[pyclass(frozen, module = "wasmgrid")]
pub struct Cache {
    cache: Held<Arc<UntypedCache>>,
    columns: Arc<[u16]>,
    names: Names,
}

#[pyclass(frozen, module = "wasmgrid")]
pub struct NearCache {
    copy: Held<client::NearCache<Vec<Value>>>,
    names: Names,
}

impl Cache {
    pub fn later(mode: Mode, cache: UntypedCache) -> Later {
        let cache = mode.hold(Arc::new(cache));
        Later::new(move |py| {
            let names = Names::new(py, cache.schema().shown().map(|(_, column)| &*column.name));
            Self { columns: cache.schema().all().into(), names, cache }.into_py_any(py)
        })
    }

    /// The cache, all its columns, and their names.
    pub fn parts(&self) -> (Arc<UntypedCache>, Arc<[u16]>, Names) {
        (Arc::clone(&self.cache), self.columns.clone(), self.names.clone())
    }

    pub fn keys(&self, keys: &Bound<'_, PyAny>) -> PyResult<Batch> {
        if keys.is_instance_of::<pyo3::types::PyString>() {
            return Err(refuse("give a list of keys, not one str"));
        }
        let keys = keys.try_iter()?.map(|key| values::key(&key?)).collect::<PyResult<Vec<_>>>()?;
        self.cache.keys(keys).map_err(raise)
    }

    pub fn scanned(
        &self,
        py: Python<'_>,
        mode: Mode,
        names: Option<Vec<String>>,
        scan: impl FnOnce(&UntypedCache, &[u16]) -> BoxStream<'static, Result<Batch>>,
    ) -> Answer {
        let (_entered, cache) = (mode.enter()?, self.cache.definition());
        let positions = match names {
            Some(names) => Given::empty(cache, names.iter().map(String::as_str)).map_err(raise)?.columns,
            None => self.columns.to_vec(),
        };
        let columns: Arc<[ColumnDef]> = positions.iter().map(|&at| cache.schema.column(at).clone()).collect();
        // A cache with no rows still has its columns.
        let first = stream::iter([Ok(Table::new(columns.clone(), Vec::new()))]);
        let rest = scan(&self.cache, &positions).map_ok(move |rows| Table::new(columns.clone(), vec![rows]));
        source::rows(mode, first.chain(rest)).make(py)
    }

    fn write(&self, py: Python<'_>, kind: ChangeKind, given: Option<Given>) -> Answer {
        self.cache.run(py, |cache| async move {
            let Some(Given { columns, rows }) = given else { return Ok(Later::none(())) };
            cache.write(kind, &columns, rows).await.map(Later::none)
        })
    }

    /// `None` is that there is no row, and an empty mapping that there is one.
    fn condition(&self, expected: &Bound<'_, PyAny>) -> PyResult<Condition> {
        if expected.is_none() {
            return Ok(Condition::absent());
        }
        if expected.len()? == 0 {
            return Ok(Condition::present());
        }
        let Given { columns, rows } = Given::one(self.cache.definition(), expected)?;
        let and = |all: Condition, (&at, value)| all.and(&self.cache.schema().column(at).name, value);
        Ok(columns.iter().zip(rows.row(0)).fold(Condition::present(), and))
    }
}

#[pymethods]
impl Cache {
    #[getter]
    fn name(&self) -> &str {
        &self.cache.definition().name
    }

    #[getter(columns)]
    fn types<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let types = PyDict::new(py);
        self.cache.schema().shown().try_for_each(|(_, column)| types.set_item(&column.name, column.ty.to_string()))?;
        Ok(types)
    }

    fn __repr__(&self) -> String {
        format!("<wasmgrid.Cache {}>", self.name())
    }

    fn get(&self, py: Python<'_>, key: Bound<'_, PyAny>) -> Answer {
        let ((cache, columns, names), key) = (self.parts(), values::key(&key)?);
        self.cache.mode.run(py, async move { Ok(names.first(cache.get(&key, &columns).await?)) })
    }

    fn get_all(&self, py: Python<'_>, keys: Bound<'_, PyAny>) -> Answer {
        let ((cache, columns, names), keys) = (self.parts(), self.keys(&keys)?);
        self.cache.mode.run(py, async move { Ok(names.found(cache.get_all(keys, &columns).await?)) })
    }

    fn put(&self, row: Bound<'_, PyAny>) -> Answer {
        self.write(row.py(), ChangeKind::Put, Some(Given::one(self.cache.definition(), &row)?))
    }

    fn insert(&self, row: Bound<'_, PyAny>) -> Answer {
        self.write(row.py(), ChangeKind::Insert, Some(Given::one(self.cache.definition(), &row)?))
    }

    fn put_all(&self, rows: Bound<'_, PyAny>) -> Answer {
        self.write(rows.py(), ChangeKind::Put, Given::all(self.cache.definition(), rows.try_iter()?)?)
    }

    fn delete(&self, py: Python<'_>, key: Bound<'_, PyAny>) -> Answer {
        let key = values::key(&key)?;
        self.cache.run(py, |cache| async move { cache.delete(&key).await.map(Later::of) })
    }

    fn delete_all(&self, py: Python<'_>, keys: Bound<'_, PyAny>) -> Answer {
        let keys = self.keys(&keys)?;
        self.cache
            .run(py, |it| async move { it.write(ChangeKind::Delete, &it.schema().key, keys).await.map(Later::of) })
    }

    fn put_if(&self, py: Python<'_>, row: Bound<'_, PyAny>, expected: Bound<'_, PyAny>) -> Answer {
        let (Given { columns, rows }, names) = (Given::one(self.cache.definition(), &row)?, self.names.clone());
        let condition = self.condition(&expected)?;
        self.cache.run(py, |cache| async move { Ok(verdict(names, cache.put_if(&columns, &rows, &condition).await?)) })
    }

    fn delete_if(&self, py: Python<'_>, key: Bound<'_, PyAny>, expected: Bound<'_, PyAny>) -> Answer {
        let (key, condition, names) = (values::key(&key)?, self.condition(&expected)?, self.names.clone());
        self.cache.run(py, |cache| async move { Ok(verdict(names, cache.delete_if(&key, &condition).await?)) })
    }

    fn add(&self, py: Python<'_>, key: Bound<'_, PyAny>, column: String, amount: Bound<'_, PyAny>) -> Answer {
        let (key, schema) = (values::key(&key)?, self.cache.schema());
        let amount =
            values::from_python(&amount, schema.find(&column).map(|at| schema.column(at).ty)).map_err(raise)?;
        self.cache.run(py, |cache| async move {
            let sum = cache.add(&key, &column, &amount).await?;
            Ok(Later::new(move |py| values::to_python(py, sum.as_ref())))
        })
    }

    fn count(&self, py: Python<'_>) -> Answer {
        self.cache.run(py, |cache| async move { cache.len().await.map(Later::of) })
    }

    fn truncate(&self, py: Python<'_>) -> Answer {
        self.cache.run(py, |cache| async move { cache.truncate().await.map(Later::none) })
    }

    fn locate(&self, key: Bound<'_, PyAny>) -> Answer {
        let _entered = self.cache.mode.enter()?;
        let it = self.cache.locate(&values::key(&key)?).map_err(raise)?;
        values::from_json(json!({ "partition": it.partition(), "primary": it.primary(), "backups": it.backups() }))
            .make(key.py())
    }

    fn load(&self, py: Python<'_>, rows: Bound<'_, PyAny>) -> Answer {
        let frame = frames::open(&rows)?;
        let given = if frame.is_none() { Given::all(self.cache.definition(), rows.try_iter()?)? } else { None };
        self.cache.run(py, |cache| async move {
            let definition = cache.definition().clone();
            let (columns, slices) = match (frame, given) {
                (Some(frame), _) => tokio::task::spawn_blocking(move || frames::read(frame, &definition))
                    .await
                    .map_err(|error| Error::refused(format!("the frame cannot be read: {error}")))??,
                (None, Some(Given { columns, rows })) => (columns, vec![rows]),
                (None, None) => return Ok(Later::of(0)),
            };
            load(&cache, &columns, slices).await.map(Later::of)
        })
    }

    #[pyo3(signature = (columns = None, *, partition = None))]
    fn scan(&self, py: Python<'_>, columns: Option<Vec<String>>, partition: Option<u32>) -> Answer {
        self.scanned(py, self.cache.mode, columns, |cache, columns| match partition {
            Some(number) => cache.scan_partitions(columns, [number]),
            None => cache.scan(columns),
        })
    }

    #[pyo3(signature = (*, initial = false, after = None, r#where = None))]
    fn watch(&self, py: Python<'_>, initial: bool, after: Option<&str>, r#where: Option<String>) -> Answer {
        let (mode, names, watch) = (self.cache.mode, self.names.clone(), self.cache.watch().columns(&self.columns));
        let watch = match (initial, after) {
            (true, Some(_)) => {
                return Err(refuse("a watch starts with the initial rows or after a position, not both"));
            }
            (true, None) => watch.initial(),
            (false, Some(position)) => watch.from(position.parse::<Position>().map_err(raise)?),
            (false, None) => watch,
        };
        let watch = r#where.into_iter().fold(watch, |watch, condition| watch.filter(condition));
        mode.run(py, async move {
            Ok(source::items(mode, watch.start().await?.map_ok(move |event| events(names.clone(), event))))
        })
    }

    #[pyo3(signature = (max_age, *, r#where = None))]
    fn near(&self, py: Python<'_>, max_age: f64, r#where: Option<String>) -> Answer {
        let (mode, names, near) =
            (self.cache.mode, self.names.clone(), self.cache.near(&self.columns, seconds(max_age)?));
        let near = r#where.into_iter().fold(near, |near, condition| near.filter(condition));
        mode.run(py, async move { Ok(Later::of(NearCache { copy: mode.hold(near.open().await?), names })) })
    }
}

#[pymethods]
impl NearCache {
    fn get(&self, py: Python<'_>, key: Bound<'_, PyAny>) -> Answer {
        let _entered = self.copy.mode.enter()?;
        let row = self.copy.get(values::key(&key)?).map_err(raise)?;
        row.map_or_else(|| Ok(py.None()), |row| self.names.dict(py, row.iter().map(Value::as_ref)))
    }

    fn count(&self) -> PyResult<u64> {
        self.copy.mode.enter().and_then(|_entered| self.copy.len().map_err(raise))
    }

    #[getter]
    fn age(&self) -> PyResult<f64> {
        self.copy.mode.enter().map(|_entered| self.copy.age().as_secs_f64())
    }

    fn sync(&self, py: Python<'_>) -> Answer {
        self.copy.run(py, |copy| async move { copy.sync().await.map(Later::none) })
    }
}

async fn load(cache: &UntypedCache, columns: &[u16], slices: Vec<Batch>) -> Result<u64> {
    for (field, &at) in columns.iter().enumerate() {
        if !cache.schema().column(at).nullable && slices.iter().any(|rows| rows.columns[field].has_nulls()) {
            return Err(in_column(Error::refused("it cannot be null, and some rows are"), cache.definition(), at));
        }
    }
    let mut loader = cache.loader(ChangeKind::Put, columns);
    for rows in slices {
        loader.send(rows).await?;
    }
    loader.finish().await
}

fn verdict(names: Names, verdict: Verdict<Batch>) -> Later {
    let applied = verdict.is_applied();
    let row = names.first(if let Verdict::Unmet(row) = verdict { row } else { None });
    Later::new(move |py| {
        Ok(py.import("wasmgrid._streams")?.call_method1("Verdict", (applied, row.make(py)?))?.unbind())
    })
}

fn events(names: Names, event: UntypedEvent) -> Later {
    let ChangedRows { effects, rows, .. } = match event {
        UntypedEvent::Position(position) => return values::from_json(json!([{ "position": position.to_string() }])),
        UntypedEvent::Changes(changed) => changed,
    };
    Later::new(move |py| {
        let list = PyList::empty(py);
        for (row, effect) in effects.into_iter().enumerate() {
            let event = PyDict::new(py);
            event.set_item(pyo3::intern!(py, "change"), effect.name())?;
            event.set_item(pyo3::intern!(py, "row"), names.row(py, &rows, row)?)?;
            list.append(event)?;
        }
        list.into_py_any(py)
    })
}
