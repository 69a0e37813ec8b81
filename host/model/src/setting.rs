//! A cache's settings by name and as text, for the CLI's flags and for SQL's `WITH`.

use std::time::Duration;

use bytesize::ByteSize;

use crate::{Alteration, CacheSpec, Error, Result, SqlState, unknown_name};

/// What clears a setting.
const OFF: &str = "off";
const NAMES: [&str; 14] = [
    "key",
    "affinity",
    "index",
    "colocate_with",
    "allow_orphans",
    "replicated",
    "partitions",
    "backups",
    "memory_only",
    "on_nodes",
    "expire_column",
    "expire_after",
    "evict_above",
    "keep_changes",
];

impl CacheSpec {
    /// Takes a flag of `cache create`, named with `_` for `-`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let list = || value.split(',').map(|item| item.trim().to_owned());
        let count = || value.parse().map(Some).map_err(|_| unreadable(name, value, "a whole number"));
        let flag = || match &*value.to_ascii_lowercase() {
            "true" | "on" | "yes" | "1" => Ok(true),
            "false" | OFF | "no" | "0" => Ok(false),
            _ => Err(unreadable(name, value, "true or false")),
        };
        match name {
            "key" => self.key = list().collect(),
            "affinity" => self.affinity = Some(value.into()),
            "index" => self.indexes.extend(list()),
            "colocate_with" => self.colocate_with = Some(value.into()),
            "allow_orphans" => self.allow_orphans = flag()?,
            "replicated" => self.replicated = flag()?,
            "partitions" => self.partitions = count()?,
            "backups" => self.backups = count()?,
            "memory_only" => self.memory_only = flag()?,
            "on_nodes" => self.on_nodes = Some(value.into()),
            "expire_column" => self.expire_column = unless_off(value).map(Into::into),
            "expire_after" => self.expire_after = time(name, value)?,
            "evict_above" => self.evict_above = size(name, value)?,
            "keep_changes" => self.keep_changes = time(name, value)?,
            _ => return Err(unknown_name("setting", name, NAMES).with_state(SqlState::INVALID_PARAMETER_VALUE)),
        }
        Ok(())
    }

    /// Its settings for expiry, eviction and kept changes, each as [`CacheSpec::set`] takes it.
    pub fn lifetimes(&self) -> [(&'static str, Option<String>); 4] {
        let time = |time: Option<Duration>| time.map(|time| humantime::format_duration(time).to_string());
        let size = |bytes: u64| {
            let short = ByteSize(bytes).to_string();
            if short.parse() == Ok(ByteSize(bytes)) { short } else { format!("{bytes} B") }
        };
        [
            ("expire_column", self.expire_column.clone()),
            ("expire_after", time(self.expire_after)),
            ("evict_above", self.evict_above.map(size)),
            ("keep_changes", time(self.keep_changes)),
        ]
    }
}

impl Alteration {
    /// The change of a setting that [`CacheSpec::set`] takes. The value `off` clears it.
    pub fn setting(name: &str, value: &str) -> Result<Self> {
        let mut spec = CacheSpec::default();
        if !NAMES.contains(&name) || spec.lifetimes().iter().any(|(other, _)| *other == name) {
            spec.set(name, value)?;
        }
        Ok(match name {
            "expire_column" => Self::SetExpireColumn(spec.expire_column),
            "expire_after" => Self::SetExpireAfter(spec.expire_after),
            "evict_above" => Self::SetEvictAbove(spec.evict_above),
            "keep_changes" => Self::SetKeepChanges(spec.keep_changes),
            _ => {
                let message = format!("`{name}` is fixed when a cache is created; copy the rows to a new one");
                return Err(Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED));
            }
        })
    }
}

fn unless_off(value: &str) -> Option<&str> {
    Some(value).filter(|value| !value.eq_ignore_ascii_case(OFF))
}

fn time(name: &str, value: &str) -> Result<Option<Duration>> {
    let time = unless_off(value).map(humantime::parse_duration).transpose();
    time.map_err(|_| unreadable(name, value, "a time such as 30m, or off"))
}

fn size(name: &str, value: &str) -> Result<Option<u64>> {
    let size = unless_off(value).map(|value| value.parse().map(|ByteSize(bytes)| bytes)).transpose();
    size.map_err(|_| unreadable(name, value, "a size such as 1GiB, or off"))
}

fn unreadable(name: &str, value: &str, wanted: &str) -> Error {
    Error::refused(format!("`{name}` takes {wanted}, not {value:?}")).with_state(SqlState::INVALID_PARAMETER_VALUE)
}
