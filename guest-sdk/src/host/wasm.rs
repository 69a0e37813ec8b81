//! The component's imports and exports.

use std::io::Write;
use std::panic::PanicHookInfo;

use wasmgrid_record::{Column, FieldDef, Type, Values};

use self::bindings::exports::wasmgrid::job::jobs;
use self::bindings::wasmgrid::job::{context, data, output, types};
use super::{ColumnInfo, Host, Page};
use crate::job::{Entry, Json, Module};
use crate::{Condition, Context, Error, ErrorKind, Result};

#[allow(missing_docs, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
pub mod bindings {
    wit_bindgen::generate!({
        path: "../wit",
        world: "module",
        ownership: Borrowing { duplicate_if_necessary: false },
        pub_export_macro: true,
        export_macro_name: "export_module",
        default_bindings_module: "wasmgrid_sdk::__private::bindings",
    });
}

pub(crate) struct Imports;

impl Host for Imports {
    fn open(&self, name: &str, fields: &[FieldDef<'_>]) -> Result<u32> {
        data::open(name, &fields.iter().map(field).collect::<Vec<_>>()).map_err(error)
    }

    fn describe(&self, cache: u32) -> Result<Vec<ColumnInfo>> {
        data::describe(cache).map_err(error)?.into_iter().map(column_info).collect()
    }

    fn count(&self, cache: u32) -> Result<u64> {
        data::count(cache).map_err(error)
    }

    #[inline]
    fn get(&self, cache: u32, key: &[u8]) -> Result<Vec<u8>> {
        data::get(cache, key).map_err(error)
    }

    fn get_many(&self, cache: u32, keys: &[u8], lengths: &[u32]) -> Result<(Vec<bool>, Page)> {
        let (found, rows) = data::get_many(cache, keys, lengths).map_err(error)?;
        Ok((found, page(rows)?))
    }

    fn scan(&self, cache: u32) -> Result<Page> {
        page(data::scan(cache).map_err(error)?)
    }

    fn scan_grouped(&self, cache: u32) -> Result<Page> {
        page(data::scan_grouped(cache).map_err(error)?)
    }

    fn scan_where(&self, cache: u32, conditions: &[Condition], grouped: bool) -> Result<Page> {
        let conditions =
            conditions.iter().map(|Condition { column, test, values }| data::Condition { column, test: *test, values });
        page(data::scan_where(cache, &conditions.collect::<Vec<_>>(), grouped).map_err(error)?)
    }

    fn lookup(&self, cache: u32, column: &str, low: &[u8], high: &[u8], exclusive: u32) -> Result<Page> {
        page(data::lookup(cache, column, low, high, exclusive).map_err(error)?)
    }

    fn sql(&self, query: &str, parameters: &[u8]) -> Result<(Vec<ColumnInfo>, Page)> {
        let (columns, first) = data::sql(query, parameters).map_err(error)?;
        Ok((columns.into_iter().map(column_info).collect::<Result<_>>()?, page(first)?))
    }

    fn next(&self, cursor: u32) -> Result<Page> {
        page(data::next(cursor).map_err(error)?)
    }

    fn close(&self, cursor: u32) {
        data::close(cursor);
    }

    fn put(&self, cache: u32, key: &[u8], row: &[u8]) -> Result<()> {
        data::put(cache, key, row).map_err(error)
    }

    fn insert(&self, cache: u32, key: &[u8], row: &[u8]) -> Result<()> {
        data::insert(cache, key, row).map_err(error)
    }

    fn delete(&self, cache: u32, key: &[u8]) -> Result<bool> {
        data::delete(cache, key).map_err(error)
    }

    fn emit(&self, names: Vec<String>, columns: Vec<Column>) {
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let columns: Vec<_> = columns.into_iter().map(emitted).collect();
        output::emit(&names, &columns.iter().collect::<Vec<_>>());
    }

    fn affinity_keys(&self) -> Vec<u8> {
        context::affinity_keys()
    }

    fn partitions(&self) -> Vec<u32> {
        context::partitions()
    }

    fn node(&self) -> String {
        context::node()
    }

    fn now(&self) -> i64 {
        context::now()
    }

    fn random(&self, count: u32) -> Vec<u8> {
        context::random(count)
    }

    fn log(&self, line: &str) {
        context::log(line);
    }

    fn abort(&self, message: &str) -> ! {
        context::abort(message, "", 0);
        std::process::abort()
    }
}

#[cold]
fn error(error: types::Error) -> Error {
    let kind = match error.code {
        1 => ErrorKind::NotFound,
        2 => ErrorKind::AlreadyExists,
        3 => ErrorKind::Refused,
        _ => ErrorKind::Failed,
    };
    Error::new(kind, error.message)
}

fn field<'a>(field: &FieldDef<'a>) -> types::Field<'a> {
    let ((code, precision, scale), marks) = field.codes();
    types::Field { name: field.name, ty: types::ColumnType { code, precision, scale }, marks }
}

fn column_type(ty: types::ColumnType) -> Result<Type> {
    Type::from_codes((ty.code, ty.precision, ty.scale)).map_err(Error::refused)
}

fn column_info(info: types::ColumnInfo) -> Result<ColumnInfo> {
    let affinity_part = (info.marks & 2 != 0).then_some(info.key_position as usize);
    Ok(ColumnInfo { name: info.name, ty: column_type(info.ty)?, affinity_part })
}

fn page(batch: types::Batch) -> Result<Page> {
    Ok(Page { columns: batch.columns.into_iter().map(column).collect::<Result<_>>()?, rest: batch.rest })
}

fn column(column: types::Column) -> Result<Column> {
    let wide = |&[low, high]: &[u64; 2]| i128::from(high as i64) << 64 | i128::from(low);
    let values = match column.values {
        types::Values::Bools(cells) => Values::Bool(cells),
        types::Values::Ints32(cells) => Values::I32(cells),
        types::Values::Ints64(cells) => Values::I64(cells),
        types::Values::Ints128(halves) => Values::I128(halves.as_chunks().0.iter().map(wide).collect()),
        types::Values::Floats(cells) => Values::F64(cells),
        types::Values::Text((offsets, data)) => Values::Text { offsets, data },
        types::Values::Bytes((offsets, data)) => Values::Bytes { offsets, data },
    };
    Ok(Column::from_parts(column_type(column.ty)?, values, column.nulls))
}

fn emitted(column: Column) -> types::Column {
    let ((code, precision, scale), (values, nulls)) = (column.ty().codes(), column.into_parts());
    let values = match values {
        Values::Bool(cells) => types::Values::Bools(cells),
        Values::I32(cells) => types::Values::Ints32(cells),
        Values::I64(cells) => types::Values::Ints64(cells),
        Values::I128(cells) => {
            types::Values::Ints128(cells.iter().flat_map(|&x| [x as u64, (x >> 64) as u64]).collect())
        }
        Values::F64(cells) => types::Values::Floats(cells),
        Values::Text { offsets, data } => types::Values::Text((offsets, data)),
        Values::Bytes { offsets, data } => types::Values::Bytes((offsets, data)),
    };
    types::Column { ty: types::ColumnType { code, precision, scale }, nulls, values }
}

impl<M: Module> jobs::Guest for M {
    fn list_jobs() -> Vec<jobs::Job> {
        for (at, job) in (0..).zip(M::JOBS).filter(|(_, job)| !job.emits.is_empty()) {
            output::declare(at, &job.emits.iter().map(field).collect::<Vec<_>>());
        }
        let marks = |job: &Entry| {
            u32::from(job.writes) | u32::from(job.reduce.is_some()) << 1 | u32::from(job.finish.is_some()) << 2
        };
        M::JOBS.iter().map(|job| jobs::Job { name: job.name.into(), marks: marks(job) }).collect()
    }

    fn run(job: u32, args: Vec<u8>) -> Json {
        enter(M::JOBS, job, |job| (job.run)(Context::new(Imports), &args))
    }

    fn reduce(job: u32, args: Vec<u8>, parts: Vec<Vec<u8>>) -> Json {
        enter(M::JOBS, job, |job| job.reduce.ok_or("the job has no reduce")?(&args, parts))
    }

    fn finish(job: u32, args: Vec<u8>, total: Vec<u8>) -> Json {
        enter(M::JOBS, job, |job| job.finish.ok_or("the job has no finish")?(&args, &total))
    }
}

fn enter(jobs: &[Entry], job: u32, call: impl FnOnce(&Entry) -> Json) -> Json {
    std::panic::set_hook(Box::new(report_panic));
    let result = call(jobs.get(job as usize).ok_or("the module has no job at that position")?);
    // No process exits, so nothing else would write the last line of a `print!`.
    std::io::stdout().flush().map_err(|error| error.to_string())?;
    result
}

fn report_panic(panic: &PanicHookInfo<'_>) {
    let (file, line) = panic.location().map_or(("", 0), |place| (place.file(), place.line()));
    context::abort(panic.payload_as_str().unwrap_or("a value that is not text"), file, line);
}
