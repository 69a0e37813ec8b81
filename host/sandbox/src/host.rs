//! The functions that a guest imports: the WIT's types on one side, a `Session` on the other.

use std::time::SystemTime;

use wasmgrid_model::{ColumnDef, Emitted, Error, ErrorKind, Result, Schema};
use wasmgrid_record::{Batch, Column, FieldDef, Type, Values};
use wasmgrid_scope::Session;

use self::bindings::wasmgrid::job::{context, data, output, types};
use crate::instance::{State, shorten};
use crate::limits::{DECLARED_COLUMNS_MAX, RANDOM_BYTES_MAX};
use crate::wasi;

pub(crate) mod bindings {
    wasmtime::component::bindgen!({ path: "../../wit", world: "module", imports: { default: trappable } });
}

/// The outer error ends the call, and the inner one is the guest's to handle.
type Answer<T> = wasmtime::Result<Result<T, types::Error>>;

impl State {
    #[inline]
    fn answer<T>(&mut self, work: impl FnOnce(&mut Session) -> Result<T>) -> Answer<T> {
        let error = match self.session().and_then(work) {
            Ok(value) => return Ok(Ok(value)),
            Err(error) => error,
        };
        self.check()?;
        let code = match error.kind() {
            ErrorKind::NotFound => 1,
            ErrorKind::AlreadyExists => 2,
            ErrorKind::Refused => 3,
            // The cluster's trouble, not the job's: the caller must see its kind, to try again.
            ErrorKind::Unavailable => return Err(error.into()),
            ErrorKind::OutcomeUnknown => return Err(error.with_kind(ErrorKind::Unavailable).into()),
            _ => 4,
        };
        Ok(Err(types::Error { code, message: error.message().to_owned() }))
    }
}

impl types::Host for State {}

impl data::Host for State {
    fn open(&mut self, name: String, fields: Vec<types::Field>) -> Answer<u32> {
        self.answer(|session| session.open(&name, &field_defs(&fields)?))
    }

    fn describe(&mut self, cache: u32) -> Answer<Vec<types::ColumnInfo>> {
        self.answer(|session| {
            let schema = &session.describe(cache)?.schema;
            Ok(schema.all().into_iter().map(|at| cache_column(schema, at)).collect())
        })
    }

    fn count(&mut self, cache: u32) -> Answer<u64> {
        self.answer(|session| session.count(cache))
    }

    fn get(&mut self, cache: u32, key: Vec<u8>) -> Answer<Vec<u8>> {
        self.answer(|session| session.get(cache, &key))
    }

    fn get_many(&mut self, cache: u32, keys: Vec<u8>, lengths: Vec<u32>) -> Answer<(Vec<bool>, types::Batch)> {
        self.answer(|session| session.get_many(cache, &keys, &lengths).map(|(found, rows)| (found, batch((rows, 0)))))
    }

    fn scan(&mut self, cache: u32) -> Answer<types::Batch> {
        self.answer(|session| session.scan(cache).map(batch))
    }

    fn scan_grouped(&mut self, cache: u32) -> Answer<types::Batch> {
        self.answer(|session| session.scan_grouped(cache).map(batch))
    }

    fn scan_where(&mut self, cache: u32, conditions: Vec<data::Condition>, grouped: bool) -> Answer<types::Batch> {
        let conditions =
            conditions.iter().map(|data::Condition { column, test, values }| (&**column, *test, &**values));
        self.answer(|session| session.scan_where(cache, conditions, grouped).map(batch))
    }

    fn lookup(
        &mut self,
        cache: u32,
        column: String,
        low: Vec<u8>,
        high: Vec<u8>,
        exclusive: u32,
    ) -> Answer<types::Batch> {
        self.answer(|session| session.lookup(cache, &column, &low, &high, exclusive).map(batch))
    }

    fn sql(&mut self, query: String, parameters: Vec<u8>) -> Answer<(Vec<types::ColumnInfo>, types::Batch)> {
        self.answer(|session| {
            let (columns, rows, rest) = session.sql(&query, &parameters)?;
            Ok((columns.iter().map(column_info).collect(), batch((rows, rest))))
        })
    }

    fn next(&mut self, cursor: u32) -> Answer<types::Batch> {
        self.answer(|session| session.next(cursor).map(batch))
    }

    fn close(&mut self, cursor: u32) -> wasmtime::Result<()> {
        if let Some(session) = &mut self.session {
            session.close(cursor);
        }
        Ok(())
    }

    fn put(&mut self, cache: u32, key: Vec<u8>, row: Vec<u8>) -> Answer<()> {
        self.answer(|session| session.put(cache, &key, &row))
    }

    fn insert(&mut self, cache: u32, key: Vec<u8>, row: Vec<u8>) -> Answer<()> {
        self.answer(|session| session.insert(cache, &key, &row))
    }

    fn delete(&mut self, cache: u32, key: Vec<u8>) -> Answer<bool> {
        self.answer(|session| session.delete(cache, &key))
    }
}

impl context::Host for State {
    fn affinity_key(&mut self) -> wasmtime::Result<Vec<u8>> {
        match self.session.as_ref().map_or(0, |session| session.scope().keys.len()) {
            0 | 1 => self.affinity_keys(),
            count => Err(Error::job_failed(format!("it takes one affinity key, but was called with {count}")).into()),
        }
    }

    fn affinity_keys(&mut self) -> wasmtime::Result<Vec<u8>> {
        Ok(self.session.as_ref().map(Session::affinity_keys).unwrap_or_default())
    }

    fn partitions(&mut self) -> wasmtime::Result<Vec<u32>> {
        Ok(self.session.iter().flat_map(|session| &session.scope().partitions).map(|(number, _)| *number).collect())
    }

    fn node(&mut self) -> wasmtime::Result<String> {
        Ok(self.engine.node.clone())
    }

    fn now(&mut self) -> wasmtime::Result<i64> {
        Ok(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64)
    }

    fn random(&mut self, count: u32) -> wasmtime::Result<Vec<u8>> {
        Ok(wasi::random(count.into(), RANDOM_BYTES_MAX)?)
    }

    fn log(&mut self, line: String) -> wasmtime::Result<()> {
        Ok(self.write_log(line)?)
    }

    fn abort(&mut self, message: String, file: String, line: u32) -> wasmtime::Result<()> {
        let place = if file.is_empty() { file } else { format!("it panicked at {}:{line}: ", shorten(&file)) };
        Err(Error::job_failed(place + shorten(&message)).into())
    }
}

impl output::Host for State {
    fn declare(&mut self, job: u32, columns: Vec<types::Field>) -> wasmtime::Result<()> {
        let declared =
            self.declared.as_mut().ok_or_else(|| Error::job_failed("only `list-jobs` can declare columns"))?;
        if declared.values().map(Vec::len).sum::<usize>() + columns.len() > DECLARED_COLUMNS_MAX {
            let message = format!("its jobs declare more than the limit of {DECLARED_COLUMNS_MAX} columns together");
            return Err(Error::refused(message).into());
        }
        if !columns.is_empty() {
            declared.insert(job, Emitted::declared(&field_defs(&columns)?)?);
        }
        Ok(())
    }

    fn emit(&mut self, names: Vec<String>, columns: Vec<types::Column>) -> wasmtime::Result<()> {
        self.check()?;
        let session = self.session.as_mut().ok_or_else(|| Error::job_failed("only the job itself can emit rows"))?;
        let columns = columns.into_iter().map(emitted).collect::<Result<_>>()?;
        Ok(session.emit(Emitted { names, rows: Batch { columns } })?)
    }
}

#[inline]
fn field_defs(fields: &[types::Field]) -> Result<Vec<FieldDef<'_>>> {
    let defs = fields
        .iter()
        .map(|types::Field { name, ty, marks }| FieldDef::from_codes(name, (ty.code, ty.precision, ty.scale), *marks));
    Ok(defs.collect::<Result<_, _>>()?)
}

/// A column from the guest, which is yet to be checked.
fn emitted(column: types::Column) -> Result<Column> {
    let types::Column { ty, nulls, values } = column;
    let wide = |&[low, high]: &[u64; 2]| i128::from(high as i64) << 64 | i128::from(low);
    let values = match values {
        types::Values::Bools(cells) => Values::Bool(cells),
        types::Values::Ints32(cells) => Values::I32(cells),
        types::Values::Ints64(cells) => Values::I64(cells),
        types::Values::Ints128(halves) => match halves.as_chunks() {
            (pairs, []) => Values::I128(pairs.iter().map(wide).collect()),
            _ => return Err(Error::job_failed("an emitted column has half of a 128-bit number")),
        },
        types::Values::Floats(cells) => Values::F64(cells),
        types::Values::Text((offsets, data)) => Values::Text { offsets, data },
        types::Values::Bytes((offsets, data)) => Values::Bytes { offsets, data },
    };
    Ok(Column::from_parts(Type::from_codes((ty.code, ty.precision, ty.scale))?, values, nulls))
}

fn batch((rows, rest): (Batch, u32)) -> types::Batch {
    types::Batch { columns: rows.columns.into_iter().map(column).collect(), rest }
}

fn column(column: Column) -> types::Column {
    let ty = column_type(column.ty());
    let (values, nulls) = column.into_parts();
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
    types::Column { ty, nulls, values }
}

fn column_type(ty: Type) -> types::ColumnType {
    let (code, precision, scale) = ty.codes();
    types::ColumnType { code, precision, scale }
}

fn column_info(column: &ColumnDef) -> types::ColumnInfo {
    let marks = u32::from(column.nullable) << 3;
    types::ColumnInfo { name: column.name.clone(), ty: column_type(column.ty), marks, key_position: 0 }
}

fn cache_column(schema: &Schema, at: u16) -> types::ColumnInfo {
    let info = column_info(schema.column(at));
    let in_key = schema.key.iter().position(|&key| key == at);
    let (affinity, indexed) = (schema.affinity == at, schema.indexes.contains(&at));
    let marks = info.marks | u32::from(in_key.is_some()) | u32::from(affinity) << 1 | u32::from(indexed) << 2;
    types::ColumnInfo { marks, key_position: in_key.unwrap_or(0) as u32, ..info }
}
