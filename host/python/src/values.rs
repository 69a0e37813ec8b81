//! Python's values, to and from the grid's. One that does not fit exactly is refused.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use serde_json::value::RawValue;
use wasmgrid_client::{Date, Decimal, Error, Result, Timestamp, Type, Uuid, Value, ValueRef};

use crate::driver::{Answer, Later, raise, refuse};

/// The ordinal of 1970-01-01.
const EPOCH_DAY: i32 = 719_163;
/// Floats hold every whole number up to this.
pub const FLOAT_WHOLE_MAX: u64 = 1 << 53;

struct Classes {
    decimal: Py<PyAny>,
    date: Py<PyAny>,
    datetime: Py<PyAny>,
    uuid: Py<PyAny>,
    epoch: Py<PyAny>,
    microsecond: Py<PyAny>,
}

fn classes(py: Python<'_>) -> PyResult<&Classes> {
    static CLASSES: PyOnceLock<Classes> = PyOnceLock::new();
    CLASSES.get_or_try_init(py, || {
        let of = |module: &str, name: &str| py.import(module)?.getattr(name).map(Bound::unbind);
        Ok(Classes {
            decimal: of("decimal", "Decimal")?,
            date: of("datetime", "date")?,
            datetime: of("datetime", "datetime")?,
            uuid: of("uuid", "UUID")?,
            epoch: of("wasmgrid.guest._cells", "EPOCH")?,
            microsecond: of("wasmgrid.guest._cells", "MICROSECOND")?,
        })
    })
}

pub fn to_python(py: Python<'_>, value: ValueRef<'_>) -> Answer {
    match value {
        ValueRef::Null => Ok(py.None()),
        ValueRef::Bool(value) => value.into_py_any(py),
        ValueRef::Int(value) => value.into_py_any(py),
        ValueRef::Float(value) => value.into_py_any(py),
        ValueRef::Text(text) => text.into_py_any(py),
        ValueRef::Bytes(bytes) => PyBytes::new(py, bytes).into_py_any(py),
        ValueRef::Decimal(number) => classes(py)?.decimal.call1(py, (number.to_string(),)),
        ValueRef::Date(day) => {
            classes(py)?.date.call_method1(py, intern!(py, "fromordinal"), (day.days() + EPOCH_DAY,))
        }
        ValueRef::Timestamp(time) => {
            let Classes { epoch, microsecond, .. } = classes(py)?;
            Ok(epoch.bind(py).add(microsecond.bind(py).mul(time.micros())?)?.unbind())
        }
        ValueRef::Uuid(id) => classes(py)?.uuid.call1(py, (py.None(), PyBytes::new(py, &id.to_bytes()))),
    }
}

/// `ty` is that of its column, if it has one: an int becomes a float there if that loses nothing.
pub fn from_python(value: &Bound<'_, PyAny>, ty: Option<Type>) -> Result<Value> {
    let read = read(value).map_err(|error| Error::refused(error.value(value.py()).to_string()))?;
    Ok(match read {
        Value::Int(whole) if ty == Some(Type::Float) && whole.unsigned_abs() <= FLOAT_WHOLE_MAX => {
            Value::Float(whole as f64)
        }
        read => read,
    })
}

/// One value, or those of a tuple.
pub fn key(key: &Bound<'_, PyAny>) -> PyResult<Vec<Value>> {
    let parts = match key.cast::<PyTuple>() {
        Ok(parts) => parts.iter().map(|part| from_python(&part, None)).collect(),
        Err(_) => from_python(key, None).map(|part| vec![part]),
    };
    parts.map_err(|error| raise(error.context("the key")))
}

pub fn list(values: &Bound<'_, PyAny>) -> PyResult<Vec<Value>> {
    if values.is_instance_of::<PyString>() {
        return Err(refuse("give a list of values, not one str"));
    }
    values.try_iter()?.map(|value| from_python(&value?, None).map_err(raise)).collect()
}

/// One name, or several.
pub fn names(names: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    match names.extract::<String>() {
        Ok(name) => Ok(vec![name]),
        Err(_) => names.try_iter()?.map(|name| name?.extract()).collect(),
    }
}

/// Keyword arguments as the text that a cache's settings take.
pub fn settings(settings: Option<&Bound<'_, PyDict>>) -> PyResult<Vec<(String, String)>> {
    let text = |value: &Bound<'_, PyAny>| match value.is_none() {
        true => Ok("off".to_owned()),
        false => names(value).map(|names| names.join(",")).or_else(|_| value.str()?.extract()),
    };
    settings.into_iter().flatten().map(|(name, value)| Ok((name.extract()?, text(&value)?))).collect()
}

pub fn to_json(value: Option<&Bound<'_, PyAny>>) -> PyResult<Box<RawValue>> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(value) = value else { return Ok(RawValue::NULL.to_owned()) };
    let unfit = |cause: String| refuse(format!("the arguments cannot be written as JSON: {cause}"));
    let text = DUMPS.import(value.py(), "wasmgrid.guest._json", "dumps")?.call1((value,));
    let text = text.and_then(|text| text.extract()).map_err(|error| unfit(error.value(value.py()).to_string()))?;
    RawValue::from_string(text).map_err(|error| unfit(error.to_string()))
}

pub fn from_json(json: impl ToString) -> Later {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let text = json.to_string();
    Later::new(move |py| Ok(LOADS.import(py, "json", "loads")?.call1((text,))?.unbind()))
}

fn read(value: &Bound<'_, PyAny>) -> PyResult<Value> {
    let py = value.py();
    if value.is_none() {
        return Ok(Value::Null);
    }
    if let Ok(flag) = value.cast::<PyBool>() {
        return Ok(Value::Bool(flag.is_true()));
    }
    if value.is_instance_of::<PyInt>() {
        return value.extract().map(Value::Int).or_else(|_| decimal(&classes(py)?.decimal.bind(py).call1((value,))?));
    }
    if let Ok(text) = value.cast::<PyString>() {
        return Ok(Value::Text(text.to_str()?.to_owned()));
    }
    if let Ok(number) = value.cast::<PyFloat>() {
        return Ok(Value::Float(number.value()));
    }
    if let Ok(bytes) = value.cast::<PyBytes>() {
        return Ok(Value::Bytes(bytes.as_bytes().to_vec()));
    }
    if let Ok(bytes) = value.cast::<PyByteArray>() {
        return Ok(Value::Bytes(bytes.to_vec()));
    }
    let classes = classes(py)?;
    if value.is_instance(classes.decimal.bind(py))? {
        return decimal(value);
    }
    if value.is_instance(classes.datetime.bind(py))? {
        return timestamp(value);
    }
    if value.is_instance(classes.date.bind(py))? {
        let day = Date::from_days(value.call_method0(intern!(py, "toordinal"))?.extract::<i32>()? - EPOCH_DAY);
        return day.map(Value::Date).ok_or_else(|| refuse("a date is in the years 1 to 9999"));
    }
    if value.is_instance(classes.uuid.bind(py))? {
        return Ok(Value::Uuid(Uuid::from_u128(value.getattr(intern!(py, "int"))?.extract()?)));
    }
    // NumPy's scalars.
    value.extract().map(Value::Bool).or_else(|_| value.extract().map(Value::Int)).or_else(|_| {
        let kinds = "bool, int, float, Decimal, str, bytes, date, datetime or UUID";
        Err(refuse(format!("no column holds a {}; use {kinds}", value.get_type().name()?)))
    })
}

fn decimal(number: &Bound<'_, PyAny>) -> PyResult<Value> {
    let text = number.str()?;
    if let Ok(plain) = text.to_str()?.parse::<Decimal>() {
        return Ok(Value::Decimal(plain));
    }
    // With an exponent, or with more zeros than fit.
    let cells = number.py().import("wasmgrid.guest._cells")?;
    let scale = cells.call_method1("scale_of", (number,))?;
    Ok(Value::Decimal(Decimal::new(cells.call_method1("mantissa", (number, &scale))?.extract()?, scale.extract()?)))
}

fn timestamp(time: &Bound<'_, PyAny>) -> PyResult<Value> {
    static MICROS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = time.py();
    if time.getattr_opt(intern!(py, "nanosecond"))?.map(|nanos| nanos.is_truthy()).transpose()? == Some(true) {
        return Err(refuse(format!("{time} is not a whole number of microseconds; round it")));
    }
    let micros = MICROS.import(py, "wasmgrid.guest._cells", "micros")?.call1((time,))?.extract()?;
    Timestamp::from_micros(micros)
        .map(Value::Timestamp)
        .ok_or_else(|| refuse("a time is in the years 1 to 9999, in UTC"))
}
