//! The types of generated expressions, and the values that fill tables and literals.

use fastrand::Rng;
use wasmgrid_client::{Type, Value};

use crate::tree::{ATOM, Kind, Node, SIGN};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ty {
    Bool,
    Int,
    Decimal,
    Float,
    Text,
    Bytes,
    Date,
    /// A `timestamptz`, as in a cache.
    Instant,
    Timestamp,
    Time,
    /// Never a column of a subquery: a month equals 30 days, so either could stand for their group.
    Interval,
    /// An interval between two instants. Equal ones are written alike.
    Span,
    Ints,
    Texts,
    /// A number whose last digits may differ, so that nothing is computed from it.
    Approximate,
}

impl Ty {
    pub fn of(ty: Type) -> Self {
        match ty {
            Type::Bool => Self::Bool,
            Type::Int => Self::Int,
            Type::Decimal { .. } => Self::Decimal,
            Type::Float => Self::Float,
            Type::Text => Self::Text,
            Type::Bytes | Type::Uuid => Self::Bytes,
            Type::Date => Self::Date,
            Type::Timestamp => Self::Instant,
        }
    }

    /// A name that means the same to both engines.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "boolean",
            Self::Int => "bigint",
            Self::Decimal => "decimal(20,4)",
            Self::Float | Self::Approximate => "double precision",
            Self::Text => "text",
            Self::Bytes => "bytea",
            Self::Date => "date",
            Self::Instant => "timestamptz",
            Self::Timestamp => "timestamp",
            Self::Time => "time",
            Self::Interval | Self::Span => "interval",
            Self::Ints => "bigint[]",
            Self::Texts => "text[]",
        }
    }

    /// Everyday values, the most frequent first, and extreme ones.
    fn pools(self) -> [&'static str; 2] {
        match self {
            Self::Bool => ["true;false"; 2],
            Self::Int => [
                "1;2;3;0;1;2;4;-1;5;10;-3;7;12;100",
                "9223372036854775807;-9223372036854775808;2147483647;2147483648;-2147483649;9007199254740993",
            ],
            Self::Decimal => [
                "1.0;1.5;2.00;0.0;2.5;-2.5;0.1;3.0;1.25;1.2399;1.24;9.99;-0.5;100.05",
                "9223372036854775807.5;0.0000000001;99999999999999999999;-0.99995;1234567.891",
            ],
            Self::Float | Self::Approximate => [
                "1e0;0e0;-0e0;2e0;5e-1;15e-1;25e-1;-25e-1;1e-1;3e0;1e-20;123456e-3;1e10",
                "NaN;Infinity;-Infinity;NaN;1e308;-1e308;5e-324;9007199254740992e0;1e30;9223372036854775808e0",
            ],
            Self::Text => [
                "a;b;ab;;A;abc;1;a b; a ;12;a,b,c;a%;a_c;é;a long text, the first;a long text, the other;it's;Ab-cD",
                "Straße;a\\b;two\nlines;日本語;🙂;İı;NULL;{a};\"a\";-1.50;ǆ",
            ],
            Self::Bytes => ["\\x61;\\x;\\x6162;\\x00;\\xff00", "\\x000102030405060708090a0b0c0d0e;\\x5c27"],
            Self::Date => [
                "2024-02-29;2024-03-01;2024-01-31;2023-12-31;2024-03-10;2021-01-03;1970-01-01;1969-12-31;2000-01-01",
                "9999-12-31;0001-01-01;2262-04-12;1677-09-20;1582-10-10;1900-02-28",
            ],
            Self::Instant | Self::Timestamp => [
                "2024-02-29 00:00:00;2024-03-01 09:30:00;2024-01-31 23:59:59.999999;2024-03-10 02:30:00;\
                 2024-03-10 07:00:00;2023-11-05 01:30:00;2021-01-03 12:00:00.5;1969-12-31 23:59:59.25",
                "9999-12-31 23:59:59.999999;0001-01-01 00:00:00;2262-04-12 00:00:00;1677-09-20 12:00:00",
            ],
            Self::Time => ["09:30:00;00:00:00;12:00:00.5;23:59:59.999999", "24:00:00"],
            Self::Interval => [
                "1 day;1 month;36 hours;30 days;1 minute;-1 day;1 year 2 months;24 hours;1.5 seconds;2 weeks;0 seconds",
                "1 month -1 day 01:02:03;1.5 months;1000 years;1 microsecond;P1Y2M3DT4H;2 days ago;3000000 hours",
            ],
            Self::Span => ["1 day;00:00:00;09:30:00;-1 days -02:00:00", "400 days 00:00:00.000001"],
            Self::Ints => ["{1,2};{1};{3,1,NULL};{0,2,2,4};{}", "{9223372036854775807,-1};{NULL}"],
            Self::Texts => ["{a,b};{ab};{a,NULL,\"\"};{}", "{\"a b\",\"NULL\",\"a,b\"}"],
        }
    }

    /// The text of a value. One in `extreme` of them is extreme, or none if that is 0.
    pub fn draw(self, rng: &mut Rng, extreme: u32) -> &'static str {
        let pool = self.pools()[usize::from(extreme > 0 && rng.u32(..extreme) == 0)];
        let count = pool.split(';').count();
        pool.split(';').nth(rng.usize(..count).min(rng.usize(..count + count / 2))).unwrap()
    }

    pub fn simplest(self) -> Node {
        self.literal(self.pools()[0].split(';').next().unwrap())
    }

    /// The value that a cache or a parameter would hold, if it can be one.
    pub fn value(self, text: &str) -> Option<Value> {
        let (ty, text) = match self {
            Self::Bool => (Type::Bool, text.into()),
            Self::Int => (Type::Int, text.into()),
            Self::Decimal => (Type::Decimal { precision: 38, scale: 10 }, text.into()),
            Self::Float => (Type::Float, text.into()),
            Self::Text => (Type::Text, text.into()),
            Self::Bytes => (Type::Bytes, text.replacen('\\', "0", 1)),
            Self::Date => (Type::Date, text.into()),
            Self::Instant => (Type::Timestamp, text.replace(' ', "T") + "Z"),
            _ => return None,
        };
        Some(Value::parse(ty, &text).unwrap())
    }

    /// PostgreSQL is told that a whole number has 64 bits, and that one with an exponent is a float.
    pub fn literal(self, text: &str) -> Node {
        let (quoted, name) = (quote(text), self.name());
        let cast = format!("cast({quoted} as {name})");
        let (ours, theirs) = match self {
            Self::Bool | Self::Decimal => (text.into(), text.into()),
            Self::Float | Self::Approximate if !text.contains('e') => (cast.clone(), cast),
            Self::Int | Self::Float | Self::Approximate => (text.into(), cast),
            Self::Text => (quoted.clone(), quoted),
            Self::Bytes | Self::Ints | Self::Texts => (cast.clone(), cast),
            _ => (format!("{name} {quoted}"), cast),
        };
        let binds = if ours.starts_with('-') { SIGN } else { ATOM };
        Node::new(Kind::Literal(self, self.value(text)), ours, []).or_for_postgres(theirs).binding(binds)
    }

    pub fn null(self) -> Node {
        Node::new(Kind::Literal(self, None), format!("cast(null as {})", self.name()), [])
    }
}

pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
