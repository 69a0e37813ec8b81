//! A session's settings. One either takes effect, makes no difference to any answer, or is refused.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use wasmgrid_expr::{Session, Zone};
use wasmgrid_model::{Error, Result, SqlState};
use wasmgrid_net::Role;

use self::Kind::{Any, Fixed, Float, Isolation, OneOf, Only, Path, Size, Switch, Time};
use crate::command::ISOLATION_LEVELS;
use crate::limits::SETTINGS_BYTES_MAX;
use crate::{DATABASE, brief, is_utf8, refused, unsupported};

/// What values a setting takes.
#[derive(Clone, Copy)]
enum Kind {
    /// None.
    Fixed,
    /// Its default, or one of these that mean the same.
    Only(&'static [&'static str]),
    OneOf(&'static [&'static str]),
    Any,
    Switch,
    Time,
    Size,
    Float,
    Isolation,
    Path,
    Encoding,
    Zone,
    /// The user's own name.
    User,
}

const ON: Kind = Only(&["true", "yes", "1"]);
const OFF: Kind = Only(&["false", "no", "0"]);
const MESSAGE_LEVELS: [&str; 9] =
    ["debug5", "debug4", "debug3", "debug2", "debug1", "log", "notice", "warning", "error"];

/// The settings of which a client is told at first, and then whenever they change.
const REPORTED: [(&str, &str, Kind); 13] = [
    ("application_name", "", Any),
    ("client_encoding", "UTF8", Kind::Encoding),
    ("DateStyle", "ISO, MDY", Only(&["iso", "iso,mdy", "mdy"])),
    ("default_transaction_read_only", "off", Switch),
    ("in_hot_standby", "off", Fixed),
    ("integer_datetimes", "on", Fixed),
    ("IntervalStyle", "postgres", Only(&[])),
    ("is_superuser", "off", Fixed),
    ("server_encoding", "UTF8", Fixed),
    ("server_version", concat!("15.0 (wasmgrid ", env!("CARGO_PKG_VERSION"), ")"), Fixed),
    ("session_authorization", "", Kind::User),
    ("standard_conforming_strings", "on", ON),
    ("TimeZone", "UTC", Kind::Zone),
];

const OTHERS: [(&str, &str, Kind); 30] = [
    ("bytea_output", "hex", Only(&[])),
    ("check_function_bodies", "on", Switch),
    ("client_min_messages", "notice", OneOf(&MESSAGE_LEVELS)),
    ("default_table_access_method", "heap", Only(&[])),
    ("default_tablespace", "", Only(&[])),
    ("default_transaction_deferrable", "off", Switch),
    ("default_transaction_isolation", "serializable", Isolation),
    ("default_with_oids", "off", OFF),
    ("enable_seqscan", "on", Switch),
    ("escape_string_warning", "on", Switch),
    ("extra_float_digits", "1", Float),
    ("idle_in_transaction_session_timeout", "0", Time),
    ("idle_session_timeout", "0", Time),
    ("jit", "off", Switch),
    ("lc_collate", "C", Fixed),
    ("lc_ctype", "C.UTF-8", Fixed),
    ("lock_timeout", "0", Only(&[])),
    ("max_identifier_length", "128", Fixed),
    ("max_index_keys", "16", Fixed),
    ("role", "none", Only(&[])),
    ("row_security", "on", Switch),
    ("search_path", "\"$user\", public", Path),
    ("server_version_num", "150000", Fixed),
    ("ssl", "on", Fixed),
    ("statement_timeout", "0", Time),
    ("synchronous_commit", "on", Any),
    ("transaction_isolation", "serializable", Isolation),
    ("transaction_read_only", "off", Switch),
    ("work_mem", "1GB", Size),
    ("xmloption", "content", Any),
];

const TIME_UNITS: [(&str, u64); 5] = [("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000), ("ms", 1)];
const SIZE_UNITS: [(&str, u64); 4] = [("TB", 1 << 30), ("GB", 1 << 20), ("MB", 1 << 10), ("kB", 1)];

/// The settings at one moment. Clones are cheap.
#[derive(Clone)]
pub struct Settings(Arc<Values>);

#[derive(Clone)]
pub struct Values {
    /// What the engine sees, which has every setting as text.
    pub session: Session,
    pub is_read_only: bool,
    is_read_only_by_default: bool,
    pub statement_timeout: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub idle_in_transaction_timeout: Option<Duration>,
    pub work_bytes: u64,
}

impl std::ops::Deref for Settings {
    type Target = Values;

    fn deref(&self) -> &Values {
        &self.0
    }
}

impl Settings {
    pub fn new(user: String, role: Role, pid: i32) -> Self {
        let mut all: BTreeMap<_, _> =
            known().map(|(name, value, _)| (name.to_ascii_lowercase(), value.into())).collect();
        all.insert("session_authorization".into(), user.clone());
        all.insert("is_superuser".into(), if role == Role::Admin { "on" } else { "off" }.into());
        Self(Arc::new(Values {
            session: Session { user, database: DATABASE.into(), pid, zone: Zone::UTC, settings: Arc::new(all) },
            is_read_only: false,
            is_read_only_by_default: false,
            statement_timeout: None,
            idle_timeout: None,
            idle_in_transaction_timeout: None,
            work_bytes: 0,
        }))
    }

    /// Whether neither has changed since one was cloned from the other.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn get(&self, name: &str) -> Result<&str> {
        self.session.settings.get(&name.to_ascii_lowercase()).map(String::as_str).ok_or_else(|| unknown(name))
    }

    /// The settings that a client is told of, under the names that it knows them by.
    pub fn reported(&self) -> impl Iterator<Item = (&'static str, &str)> {
        REPORTED.iter().map(|(name, ..)| (*name, self.get(name).unwrap_or_default()))
    }

    pub fn bytes(&self) -> usize {
        const ENTRY_BYTES: usize = 64;
        self.session.settings.iter().map(|(name, value)| ENTRY_BYTES + name.len() + value.len()).sum()
    }

    /// Whether the client wants messages of this level.
    pub fn shows(&self, level: &str) -> bool {
        let rank = |level: &str| MESSAGE_LEVELS.iter().position(|it| it.eq_ignore_ascii_case(level));
        rank(level) >= self.get("client_min_messages").ok().and_then(rank)
    }

    /// A name with a dot in it is the application's own.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        if self.bytes() + name.len() + value.len() > SETTINGS_BYTES_MAX {
            let message = format!("a connection's settings take at most {} KiB", SETTINGS_BYTES_MAX >> 10);
            return Err(refused(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let name = name.to_ascii_lowercase();
        let value = match known().find(|(known, ..)| known.eq_ignore_ascii_case(&name)) {
            Some(setting) => self.check(setting, value)?,
            None if name.contains('.') => value.into(),
            None => return Err(unknown(&name)),
        };
        let values = Arc::make_mut(&mut self.0);
        let time = || amount(&value, &TIME_UNITS).filter(|millis| *millis > 0).map(Duration::from_millis);
        match &*name {
            "default_transaction_read_only" => values.is_read_only_by_default = value == "on",
            "idle_in_transaction_session_timeout" => values.idle_in_transaction_timeout = time(),
            "idle_session_timeout" => values.idle_timeout = time(),
            "statement_timeout" => values.statement_timeout = time(),
            "timezone" => values.session.zone = zone(&value)?,
            "transaction_read_only" => values.is_read_only = value == "on",
            "work_mem" => values.work_bytes = amount(&value, &SIZE_UNITS).unwrap_or(0) << 10,
            _ => {}
        }
        let value = if name == "timezone" { values.session.zone.to_string() } else { value };
        Arc::make_mut(&mut values.session.settings).insert(name, value);
        Ok(())
    }

    pub fn set_read_only(&mut self, is_read_only: bool) {
        if is_read_only != self.is_read_only {
            let values = Arc::make_mut(&mut self.0);
            values.is_read_only = is_read_only;
            let value = if is_read_only { "on" } else { "off" };
            Arc::make_mut(&mut values.session.settings).insert("transaction_read_only".into(), value.into());
        }
    }

    /// Puts back what holds for one transaction only.
    pub fn between_transactions(&mut self) {
        self.set_read_only(self.is_read_only_by_default);
    }

    /// The value, as `SHOW` will give it.
    fn check(&self, (name, default, kind): (&str, &str, Kind), value: &str) -> Result<String> {
        let among = |values: &[&str]| values.iter().any(|it| it.eq_ignore_ascii_case(value));
        let only = |what: &str| unsupported(&format!("{name} = '{}'", brief(value)), &format!("it can only be {what}"));
        let shown = match kind {
            Fixed => return Err(refused(SqlState::CANT_CHANGE_RUNTIME_PARAM, format!("{name} cannot be changed"))),
            Only(others) if among(others) || among(&[default]) => Some(default.into()),
            Only(_) => return Err(only(&format!("'{default}'"))),
            OneOf(values) => among(values).then(|| value.to_ascii_lowercase()),
            Any | Kind::Zone => Some(value.into()),
            Switch if among(&["on", "true", "yes", "1"]) => Some("on".into()),
            Switch => among(&["off", "false", "no", "0"]).then(|| "off".into()),
            Time => amount(value, &TIME_UNITS).map(|amount| show(amount, &TIME_UNITS)),
            Size => amount(value, &SIZE_UNITS).map(|amount| show(amount, &SIZE_UNITS)),
            Float if among(&["1", "2", "3"]) => Some(value.into()),
            Float => return Err(only("1 to 3, which give a float's exact digits")),
            Isolation => among(&ISOLATION_LEVELS).then(|| default.into()),
            Path if finds_the_same(value) => Some(value.into()),
            Path => return Err(only("a path with `public`, the one schema")),
            Kind::Encoding if is_utf8(value) => Some(default.into()),
            Kind::Encoding => return Err(only("'UTF8'")),
            Kind::User if value == self.session.user => Some(value.into()),
            Kind::User => return Err(only("the user who logged in")),
        };
        shown.ok_or_else(|| {
            refused(SqlState::INVALID_PARAMETER_VALUE, format!("'{}' is not a value of {name}", brief(value)))
        })
    }
}

/// A setting's name as PostgreSQL spells it.
pub fn spelt(name: &str) -> &str {
    known().map(|(known, ..)| known).find(|known| known.eq_ignore_ascii_case(name)).unwrap_or(name)
}

fn known<'a>() -> impl Iterator<Item = (&'a str, &'a str, Kind)> {
    REPORTED.into_iter().chain(OTHERS)
}

fn unknown(name: &str) -> Error {
    refused(SqlState::UNDEFINED_OBJECT, format!("there is no setting `{}`; SHOW ALL lists them", brief(name)))
}

fn zone(name: &str) -> Result<Zone> {
    Zone::of_setting(name).map_err(|error| error.with_state(SqlState::INVALID_PARAMETER_VALUE))
}

/// Whether each name that a search path finds is found without it. A dump has an empty one, and names its schemas.
fn finds_the_same(path: &str) -> bool {
    let has = |schema: &str| path.split(',').any(|it| it.trim().trim_matches('"').eq_ignore_ascii_case(schema));
    path.is_empty() || has("public") && !has("sys") && !has("information_schema")
}

/// A number with one of these units, or else the last, counted in the last.
fn amount(text: &str, units: &[(&str, u64)]) -> Option<u64> {
    let number = text.trim().trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let unit = &text.trim()[number.len()..];
    let size = if unit.is_empty() { 1 } else { units.iter().find(|(name, _)| *name == unit)?.1 };
    let amount = (number.trim().parse::<f64>().ok()? * size as f64).round();
    (0.0..=f64::from(i32::MAX)).contains(&amount).then_some(amount as u64)
}

fn show(amount: u64, units: &[(&str, u64)]) -> String {
    let unit = units.iter().find(|(_, size)| amount > 0 && amount.is_multiple_of(*size));
    unit.map_or_else(|| amount.to_string(), |(name, size)| format!("{}{name}", amount / size))
}
