//! What a new row gets in a column that its writer does not name.

use wasmgrid_record::{Column, Date, Timestamp, Type, Uuid, Value, ValueRef, Values};

use crate::limits::DEFAULT_BYTES_MAX;
use crate::{ColumnDef, Declared, Error, Result, SqlState, timestamp_at};

const MICROS_PER_DAY: i64 = 86_400_000_000;

/// What a new row gets in a column that its writer does not name.
#[derive(
    Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
pub enum ColumnDefault {
    /// A value, as [`Value::parse`] reads it.
    Constant(String),
    /// The time of the write.
    Now,
    /// The day of the write, in UTC.
    Today,
    /// A uuid of version 4.
    RandomUuid,
    /// A number that no other row of the cache has been given.
    Identity {
        /// Whether SQL refuses a value of the writer's own.
        always: bool,
        /// Whether it was written as `serial`.
        serial: bool,
        /// The first.
        start: i64,
    },
}

impl ColumnDef {
    /// Whether its default is an identity.
    pub fn is_identity(&self) -> bool {
        matches!(self.default, Some(ColumnDefault::Identity { .. }))
    }

    /// Whether its default is another for each row.
    pub fn is_unique_by_default(&self) -> bool {
        matches!(self.default, Some(ColumnDefault::Identity { .. } | ColumnDefault::RandomUuid))
    }

    /// Its default for `count` rows, or nulls if it has none. An identity counts up from `first`.
    pub fn default_cells(&self, count: usize, now: Timestamp, first: i64) -> Result<Column> {
        let mut cells = Column::with_capacity(self.ty, count);
        let mut repeat = |value: ValueRef<'_>| (0..count).try_for_each(|_| cells.push(value));
        let days = now.micros().div_euclid(MICROS_PER_DAY);
        match (&self.default, self.ty) {
            (None, _) => repeat(ValueRef::Null)?,
            (Some(ColumnDefault::Constant(text)), ty) => repeat(Value::parse(ty, text)?.as_ref())?,
            (Some(ColumnDefault::Now), Type::Timestamp) => repeat(ValueRef::Timestamp(now))?,
            (Some(ColumnDefault::Today), Type::Timestamp) => {
                repeat(Timestamp::from_micros(days * MICROS_PER_DAY).map_or(ValueRef::Null, ValueRef::Timestamp))?;
            }
            (Some(ColumnDefault::Now | ColumnDefault::Today), _) => {
                repeat(Date::from_days(days as i32).map_or(ValueRef::Null, ValueRef::Date))?;
            }
            (Some(ColumnDefault::RandomUuid), _) => return random_uuids(count, self.ty),
            (Some(ColumnDefault::Identity { .. }), ty) => {
                let numbers = (0..count as i64).map(|row| first + row).collect();
                return Ok(Column::from_parts(ty, Values::I64(numbers), Vec::new()));
            }
        }
        Ok(cells)
    }

    /// Its default as PostgreSQL writes it, unless it has none or is an identity.
    pub fn sql_default(&self) -> Option<String> {
        let text = match self.default.as_ref()? {
            ColumnDefault::Constant(text) => text,
            ColumnDefault::Now => return Some("now()".into()),
            ColumnDefault::Today => return Some("CURRENT_DATE".into()),
            ColumnDefault::RandomUuid => return Some("gen_random_uuid()".into()),
            ColumnDefault::Identity { .. } => return None,
        };
        let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        let text = match self.ty {
            Type::Bool => return Some(text.clone()),
            Type::Int | Type::Float | Type::Decimal { .. } if is_plain => return Some(text.clone()),
            Type::Bytes => text.replacen('0', "\\", 1),
            Type::Timestamp if self.declared == Some(Declared::Timestamp) => text.replace('T', " ").replace('Z', ""),
            Type::Timestamp => text.replace('T', " ").replace('Z', "+00"),
            _ => text.replace('\'', "''"),
        };
        let ty = self.sql_type();
        Some(format!("'{text}'::{}", ty.split_once('(').map_or(&*ty, |(name, _)| name)))
    }

    pub(super) fn check_default(&self) -> Result<()> {
        let mismatch = |what: &str, types: &str| {
            Err(Error::refused(format!("{what} needs a column of {types}, not {}", self.sql_type()))
                .with_state(SqlState::DATATYPE_MISMATCH))
        };
        match (&self.default, self.ty) {
            (Some(ColumnDefault::Constant(text)), _) if text.len() > DEFAULT_BYTES_MAX => {
                Err(Error::refused(format!("a default has at most {DEFAULT_BYTES_MAX} bytes")))
            }
            (Some(ColumnDefault::Constant(text)), ty) => {
                let mut cell = Column::new(ty);
                cell.push(Value::parse(ty, text)?.as_ref())?;
                self.check_cells(&cell)
            }
            (None, _)
            | (Some(ColumnDefault::Now | ColumnDefault::Today), Type::Date | Type::Timestamp)
            | (Some(ColumnDefault::RandomUuid), Type::Uuid | Type::Text) => {
                self.check_cells(&self.default_cells(1, timestamp_at(0), 0)?)
            }
            (Some(ColumnDefault::Identity { start, .. }), Type::Int) => self.check_value(ValueRef::Int(*start)),
            (Some(ColumnDefault::Now | ColumnDefault::Today), _) => mismatch("the time or date", "timestamp or date"),
            (Some(ColumnDefault::RandomUuid), _) => mismatch("a random uuid", "uuid or text"),
            (Some(ColumnDefault::Identity { .. }), _) => mismatch("an identity", "smallint, integer or bigint"),
        }
    }
}

fn random_uuids(count: usize, ty: Type) -> Result<Column> {
    let (mut random, mut cells) = (vec![[0; 16]; count], Column::with_capacity(ty, count));
    getrandom::fill(random.as_flattened_mut())
        .map_err(|error| Error::unavailable(format!("the system gives no random bytes: {error}")))?;
    for id in random.into_iter().map(Uuid::v4) {
        match ty {
            Type::Text => cells.push(ValueRef::Text(&id.to_string()))?,
            _ => cells.push(ValueRef::Uuid(id))?,
        }
    }
    Ok(cells)
}
