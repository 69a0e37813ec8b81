//! The two engines' answers in one form, and the verdict on a pair of them.

use std::cmp::Ordering;
use std::fmt;

use wasmgrid_client::{Batch, Type, Value};

/// Rows, or an error's message.
pub type Answer = Result<Vec<Vec<Cell>>, String>;

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    /// With no zeros at the end of its fraction, so that it compares by value.
    Decimal(String),
    Text(String),
    /// Bytes, a date or a timestamp, as a [`Value`] shows it.
    Other(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Right,
    /// Other rows than PostgreSQL's.
    Wrong,
    /// A panic, or an error that blames the engine. It is as bad as a wrong answer.
    Broken,
    /// PostgreSQL answers, and we do not.
    Refused,
    BothFail,
    /// We answer, and PostgreSQL does not. Either may meet an error in a row that the other never computes.
    OnlyWeAnswer,
}

/// How closely rows must agree.
#[derive(Clone, Copy)]
pub struct Strictness {
    pub ordered: bool,
    /// Some column's last digits depend on the order of adding, or on the C library.
    pub approximate: bool,
}

impl Verdict {
    pub fn of(ours: &Answer, theirs: &Answer, strictness: Strictness) -> Self {
        match (ours, theirs) {
            (Err(message), _) if blames_the_engine(message) => Self::Broken,
            (Ok(ours), Ok(theirs)) if agree(ours, theirs, strictness) => Self::Right,
            (Ok(_), Ok(_)) => Self::Wrong,
            (Err(_), Ok(_)) => Self::Refused,
            (Err(_), Err(_)) => Self::BothFail,
            (Ok(_), Err(_)) => Self::OnlyWeAnswer,
        }
    }
}

impl Cell {
    /// Reads PostgreSQL's text for a value of the type with this id.
    pub fn parse(type_id: i32, text: &str) -> Self {
        match type_id {
            16 => Self::Bool(text == "t"),
            17 => Self::Other(text.replacen('\\', "0", 1)),
            20 | 21 | 23 => Self::Int(text.parse().unwrap()),
            700 | 701 => Self::Float(text.parse().unwrap()),
            1082 => Self::Other(text.into()),
            1114 | 1184 => {
                let instant = Value::parse(Type::Timestamp, &(text.trim_end_matches("+00").replace(' ', "T") + "Z"));
                Self::Other(instant.map_or(text.into(), |instant| instant.to_string()))
            }
            1700 => Self::decimal(text),
            _ => Self::Text(text.into()),
        }
    }

    pub fn rows(batch: &Batch) -> impl Iterator<Item = Vec<Self>> {
        let cell = |value| match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(value),
            Value::Int(value) => Self::Int(value),
            Value::Float(value) => Self::Float(value),
            Value::Decimal(value) => Self::decimal(&value.to_string()),
            Value::Text(value) => Self::Text(value),
            other => Self::Other(other.to_string()),
        };
        (0..batch.len()).map(move |row| batch.row(row).into_iter().map(cell).collect())
    }

    fn decimal(text: &str) -> Self {
        Self::Decimal(if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }.into())
    }

    fn number(&self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(*value as f64),
            Self::Float(value) => Some(if value.is_nan() { f64::NAN } else { value + 0.0 }),
            Self::Decimal(text) => text.parse().ok(),
            _ => None,
        }
    }

    /// A whole `sum` may be an int, and a whole `avg` a float, where PostgreSQL has a decimal. Which of 0 and -0
    /// stands for a group is left open.
    fn matches(&self, theirs: &Self, approximate: bool) -> bool {
        let within = |relative: f64, absolute: f64| {
            self.number().zip(theirs.number()).is_some_and(|(ours, theirs)| {
                let close = theirs.is_finite() && (ours - theirs).abs() <= relative * theirs.abs() + absolute;
                close || ours.total_cmp(&theirs).is_eq()
            })
        };
        match (self, theirs) {
            (Self::Float(_), Self::Float(_) | Self::Decimal(_)) | (Self::Decimal(_), Self::Decimal(_))
                if approximate =>
            {
                within(1e-9, 1e-7)
            }
            (Self::Float(_), Self::Float(_)) => within(0.0, 0.0),
            (Self::Float(_), Self::Decimal(_)) => within(1e-15, 1e-16),
            (Self::Int(ours), Self::Decimal(theirs)) => ours.to_string() == *theirs,
            _ => self == theirs,
        }
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:e}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Decimal(text) | Self::Other(text) => f.write_str(text),
        }
    }
}

fn blames_the_engine(message: &str) -> bool {
    let lower = message.to_lowercase();
    ["internal", "panic", "bug"].iter().any(|word| lower.contains(word))
        || message.split(|letter: char| !letter.is_alphabetic()).any(|word| word.ends_with("Exec"))
}

fn agree(ours: &[Vec<Cell>], theirs: &[Vec<Cell>], strictness: Strictness) -> bool {
    let same = |ours: &[Cell], theirs: &[Cell]| {
        ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| a.matches(b, strictness.approximate))
    };
    if ours.len() != theirs.len() {
        return false;
    }
    if strictness.ordered {
        return ours.iter().zip(theirs).all(|(ours, theirs)| same(ours, theirs));
    }
    // Once sorted, a row's partner is the last one left, or close to it if their digits differ.
    let mut unmatched = sorted(theirs);
    sorted(ours).into_iter().rev().all(|row| {
        let partner = unmatched.iter().rposition(|other| same(row, other));
        partner.map(|at| unmatched.remove(at)).is_some()
    })
}

pub fn sorted(rows: &[Vec<Cell>]) -> Vec<&[Cell]> {
    let order = |(a, b): (&Cell, &Cell)| match (a.number(), b.number()) {
        (Some(a), Some(b)) => a.total_cmp(&b),
        (None, None) => a.to_string().cmp(&b.to_string()),
        (a, b) => a.is_some().cmp(&b.is_some()),
    };
    let mut rows: Vec<&[Cell]> = rows.iter().map(Vec::as_slice).collect();
    rows.sort_by(|a, b| a.iter().zip(*b).map(order).find(|order| order.is_ne()).unwrap_or(Ordering::Equal));
    rows
}

#[test]
fn only_what_the_dialect_leaves_open_is_overlooked() {
    let column = |cells: &[Cell]| Ok(cells.iter().map(|cell| vec![cell.clone()]).collect());
    let verdict = |ours: &[Cell], theirs: &[Cell], ordered| {
        Verdict::of(&column(ours), &column(theirs), Strictness { ordered, approximate: false })
    };
    let [one, two] = [1, 2].map(Cell::Int);
    assert_eq!(verdict(&[one.clone(), two.clone()], &[two.clone(), one.clone()], false), Verdict::Right);
    assert_eq!(verdict(&[one.clone(), two.clone()], &[two.clone(), one.clone()], true), Verdict::Wrong);
    assert_eq!(verdict(&[one.clone(), one.clone()], &[one, two], false), Verdict::Wrong);
    assert_eq!(verdict(&[Cell::Int(10)], &[Cell::parse(1700, "10.00")], false), Verdict::Right);
    assert_eq!(verdict(&[Cell::Int(1)], &[Cell::Float(1.0)], false), Verdict::Wrong);
    assert_eq!(verdict(&[Cell::Float(0.1 + 0.2)], &[Cell::Float(0.3)], false), Verdict::Wrong);
    assert_eq!(verdict(&[Cell::Float(f64::MAX)], &[Cell::parse(701, "Infinity")], false), Verdict::Wrong);
    assert_eq!(verdict(&[Cell::Text("null".into())], &[Cell::Null], false), Verdict::Wrong);
}
