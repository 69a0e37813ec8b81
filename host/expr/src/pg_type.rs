//! PostgreSQL's types, as its clients know them. Several share one [`SqlType`], in which their values are held.

use std::fmt;

use serde::{Deserialize, Serialize};
use wasmgrid_model::{ColumnDef, Declared, Error, SqlState};
use wasmgrid_record::Type;

use crate::numeric::DIGITS_MAX;
use crate::{Element, Numeric, Places, SqlType};

/// What PostgreSQL adds to a length or a precision in a type's modifier.
const MODIFIER_BASE: i32 = 4;
const NUMERIC: SqlType = SqlType::Numeric(Numeric::new(DIGITS_MAX, 0, Places::Fixed));
const INTS: SqlType = SqlType::Array(Element::Int);

/// A type as PostgreSQL describes it to a client. It displays as `format_type` writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PgType {
    /// The type, or that of the elements.
    pub kind: PgKind,
    /// Whether it is an array of that.
    pub is_array: bool,
    /// PostgreSQL's `typmod`: a length, or a precision and scale. It is -1 if there is none.
    pub modifier: i32,
}

/// A column of a result, as a client of the PostgreSQL port is told of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResultColumn {
    /// Other columns may have the same.
    pub name: String,
    /// An int may be outside its range, and must then not be sent.
    pub ty: PgType,
    /// The OID of the table whose column it is, or 0.
    pub table: u32,
    /// Its number there, from 1, or 0.
    pub column: i16,
    /// Whether it is a decimal whose trailing zeros are only padding.
    pub is_loose: bool,
}

struct Facts {
    oid: u32,
    array_oid: u32,
    name: &'static str,
    shown: &'static str,
    size: i16,
    category: &'static str,
    held: SqlType,
}

macro_rules! kinds {
    ($($kind:ident: $oid:literal $array_oid:literal $name:literal $shown:literal $size:literal $category:literal $held:expr;)+) => {
        /// A type that is no array. Where two meet, as in a `CASE`, the later one is their common type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum PgKind {
            $(#[doc = concat!("`", $shown, "`")] $kind,)+
        }

        impl PgKind {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$kind),+];
        }

        static FACTS: &[Facts] = &[$(Facts {
            oid: $oid, array_oid: $array_oid, name: $name, shown: $shown, size: $size, category: $category, held: $held
        }),+];
    };
}

kinds! {
    Unknown:      705  0    "unknown"      "unknown"                     -2 "X" SqlType::Unknown;
    Bool:         16   1000 "bool"         "boolean"                     1  "B" SqlType::Bool;
    Int2:         21   1005 "int2"         "smallint"                    2  "N" SqlType::Int;
    Int4:         23   1007 "int4"         "integer"                     4  "N" SqlType::Int;
    Int8:         20   1016 "int8"         "bigint"                      8  "N" SqlType::Int;
    RegClass:     2205 2210 "regclass"     "regclass"                    4  "N" SqlType::Int;
    RegType:      2206 2211 "regtype"      "regtype"                     4  "N" SqlType::Int;
    RegNamespace: 4089 4090 "regnamespace" "regnamespace"                4  "N" SqlType::Int;
    RegRole:      4096 4097 "regrole"      "regrole"                     4  "N" SqlType::Int;
    Oid:          26   1028 "oid"          "oid"                         4  "N" SqlType::Int;
    Numeric:      1700 1231 "numeric"      "numeric"                     -1 "N" NUMERIC;
    Float4:       700  1021 "float4"       "real"                        4  "N" SqlType::Float;
    Float8:       701  1022 "float8"       "double precision"            8  "N" SqlType::Float;
    Json:         114  199  "json"         "json"                        -1 "U" SqlType::Text;
    RegProc:      24   1008 "regproc"      "regproc"                     4  "N" SqlType::Text;
    Char:         18   1002 "char"         "\"char\""                    1  "Z" SqlType::Text;
    Bpchar:       1042 1014 "bpchar"       "character"                   -1 "S" SqlType::Text;
    Varchar:      1043 1015 "varchar"      "character varying"           -1 "S" SqlType::Text;
    Name:         19   1003 "name"         "name"                        64 "S" SqlType::Text;
    Text:         25   1009 "text"         "text"                        -1 "S" SqlType::Text;
    Bytea:        17   1001 "bytea"        "bytea"                       -1 "U" SqlType::Bytes;
    Uuid:         2950 2951 "uuid"         "uuid"                        16 "U" SqlType::Uuid;
    Date:         1082 1182 "date"         "date"                        4  "D" SqlType::Date;
    Time:         1083 1183 "time"         "time without time zone"      8  "D" SqlType::Time;
    Timestamp:    1114 1115 "timestamp"    "timestamp without time zone" 8  "D" SqlType::Timestamp;
    TimestampTz:  1184 1185 "timestamptz"  "timestamp with time zone"    8  "D" SqlType::TimestampTz;
    Interval:     1186 1187 "interval"     "interval"                    16 "T" SqlType::Interval;
    Int2Vector:   22   0    "int2vector"   "int2vector"                  -1 "A" INTS;
    OidVector:    30   0    "oidvector"    "oidvector"                   -1 "A" INTS;
    Record:       2249 0    "record"       "record"                      -1 "P" INTS;
}

impl PgKind {
    fn facts(self) -> &'static Facts {
        &FACTS[self as usize]
    }

    /// Its name in `pg_type`.
    pub fn name(self) -> &'static str {
        self.facts().name
    }

    /// The kind that has this name in `pg_type`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.name() == name)
    }

    /// Its `typcategory`.
    pub fn category(self) -> &'static str {
        self.facts().category
    }

    /// Whether it is an OID that prints as its object's name.
    pub fn names_object(self) -> bool {
        matches!(self, Self::RegClass | Self::RegType | Self::RegNamespace | Self::RegRole)
    }

    /// Whether it is an array that is numbered from 0, and prints with spaces.
    pub fn is_vector(self) -> bool {
        matches!(self, Self::Int2Vector | Self::OidVector)
    }

    /// Whether only queries of the catalogs use it. A client gets its values as text.
    pub fn is_internal(self) -> bool {
        self.names_object() || self.is_vector() || matches!(self, Self::RegProc | Self::Record | Self::Unknown)
    }

    /// Whether an int is within its range.
    pub fn holds(self, int: i64) -> bool {
        match self {
            Self::Int2 => i16::try_from(int).is_ok(),
            Self::Int4 => i32::try_from(int).is_ok(),
            Self::Oid => u32::try_from(int).is_ok(),
            _ => true,
        }
    }
}

impl From<PgKind> for PgType {
    fn from(kind: PgKind) -> Self {
        Self { kind, is_array: false, modifier: -1 }
    }
}

impl PgType {
    /// The error for a result that a client was told has this type, and that does not fit it.
    #[cold]
    pub fn result_out_of_range(self) -> Error {
        Error::refused(format!("a result is out of range for {self}; cast it to a wider type"))
            .with_state(SqlState::NUMERIC_VALUE_OUT_OF_RANGE)
    }

    /// Every type that is in `pg_type`.
    pub fn all() -> impl Iterator<Item = Self> {
        PgKind::ALL.iter().flat_map(|kind| [Self::from(*kind), Self::from(*kind).array()]).filter(|ty| ty.oid() != 0)
    }

    /// The type with an OID, if a client can send its values.
    pub fn from_oid(oid: u32) -> Option<Self> {
        Self::all().find(|ty| ty.oid() == oid && !ty.kind.is_internal())
    }

    /// The widest type that is held as this one.
    pub fn of(ty: SqlType) -> Self {
        Self::from(match ty {
            SqlType::Unknown => PgKind::Unknown,
            SqlType::Bool => PgKind::Bool,
            SqlType::Int => PgKind::Int8,
            SqlType::Numeric(_) => PgKind::Numeric,
            SqlType::Float => PgKind::Float8,
            SqlType::Text => PgKind::Text,
            SqlType::Bytes => PgKind::Bytea,
            SqlType::Uuid => PgKind::Uuid,
            SqlType::Date => PgKind::Date,
            SqlType::Time => PgKind::Time,
            SqlType::Timestamp => PgKind::Timestamp,
            SqlType::TimestampTz => PgKind::TimestampTz,
            SqlType::Interval => PgKind::Interval,
            SqlType::Array(element) => return Self::of(element.ty()).array(),
        })
    }

    /// The type that a cache's column was declared with.
    pub fn of_column(column: &ColumnDef) -> Self {
        match (column.declared, column.ty) {
            (Some(Declared::Smallint), _) => PgKind::Int2.into(),
            (Some(Declared::Integer), _) => PgKind::Int4.into(),
            (Some(Declared::Real), _) => PgKind::Float4.into(),
            (Some(Declared::Varchar(length)), _) => {
                length.map_or(PgKind::Varchar.into(), |it| Self::varchar(it.into()))
            }
            (None, Type::Decimal { precision, scale }) => Self::numeric(precision, scale),
            _ => Self::of(SqlType::of(column)),
        }
    }

    pub(crate) fn varchar(length: u64) -> Self {
        let modifier = i32::try_from(length).unwrap_or(i32::MAX).saturating_add(MODIFIER_BASE);
        Self { modifier, ..PgKind::Varchar.into() }
    }

    pub(crate) fn numeric(precision: u8, scale: u8) -> Self {
        Self { modifier: (i32::from(precision) << 16 | i32::from(scale)) + MODIFIER_BASE, ..PgKind::Numeric.into() }
    }

    /// The `n` of `varchar(n)`.
    pub fn length(self) -> Option<i64> {
        let is_sized = matches!(self.kind, PgKind::Varchar | PgKind::Bpchar) && self.modifier > MODIFIER_BASE;
        is_sized.then(|| (self.modifier - MODIFIER_BASE).into())
    }

    /// The `p` and `s` of `numeric(p,s)`.
    pub fn digits(self) -> Option<(u8, u8)> {
        let packed =
            (self.kind == PgKind::Numeric && self.modifier >= MODIFIER_BASE).then(|| self.modifier - MODIFIER_BASE)?;
        Some(((packed >> 16) as u8, packed as u8))
    }

    /// Its OID.
    pub fn oid(self) -> u32 {
        if self.is_array { self.kind.facts().array_oid } else { self.kind.facts().oid }
    }

    /// Its `typlen`: the bytes of a value, or below zero if that varies.
    pub fn size(self) -> i16 {
        if self.is_array { -1 } else { self.kind.facts().size }
    }

    /// The type that holds its values. A `numeric` with no modifier has no places here, as each value brings its own.
    pub fn sql_type(self) -> SqlType {
        let held = match self.digits() {
            Some((precision, scale)) => SqlType::Numeric(Numeric { precision, scale, places: Places::Fixed }),
            None => self.kind.facts().held,
        };
        if self.is_array { held.array().unwrap_or(held) } else { held }
    }

    /// An array of these.
    pub fn array(self) -> Self {
        Self { is_array: true, ..self }
    }

    /// The type of its elements, if it has any.
    pub fn element(self) -> Option<Self> {
        match self.kind {
            PgKind::Int2Vector => Some(PgKind::Int2.into()),
            PgKind::OidVector => Some(PgKind::Oid.into()),
            _ => self.is_array.then_some(Self { is_array: false, ..self }),
        }
    }

    /// Without its modifier.
    pub fn plain(self) -> Self {
        Self { modifier: -1, ..self }
    }

    /// The type in which values of both meet. Use [`fitted`](Self::fitted) on it, as they may not meet at all.
    pub fn common(self, other: Self) -> Self {
        let is_array = self.is_array || other.is_array;
        if self == other { self } else { Self { is_array, ..self.kind.max(other.kind).into() } }
    }

    /// Itself if it is held as `ty` is, and otherwise the widest type that is.
    pub fn fitted(self, ty: SqlType) -> Self {
        let widest = Self::of(ty);
        if self.kind != PgKind::Unknown && Self::of(self.sql_type()) == widest { self } else { widest }
    }

    /// The type for a parameter that is needed as `ty`, beside values of these types.
    pub fn near(ty: SqlType, others: &[Self]) -> Self {
        let widest = Self::of(ty.element().unwrap_or(ty));
        let alike = others.iter().map(|it| it.element().unwrap_or(*it)).filter(|it| Self::of(it.sql_type()) == widest);
        let kind = match alike.map(|it| it.kind).max() {
            Some(kind) if kind.names_object() => PgKind::Oid,
            Some(kind) if !kind.is_internal() => kind,
            _ => widest.kind,
        };
        Self { is_array: ty.element().is_some(), ..kind.into() }
    }
}

impl fmt::Display for PgType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.kind.facts().shown;
        match (self.length(), self.digits(), shown.split_once(' ')) {
            (Some(length), ..) => write!(f, "{shown}({length})"),
            (_, Some((precision, scale)), _) => write!(f, "{shown}({precision},{scale})"),
            (.., Some((first, rest))) if self.kind.category() == "D" && self.modifier >= 0 => {
                write!(f, "{first}({}) {rest}", self.modifier)
            }
            _ => f.write_str(shown),
        }?;
        f.write_str(if self.is_array { "[]" } else { "" })
    }
}
