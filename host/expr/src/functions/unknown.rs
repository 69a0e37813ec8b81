//! What to say of a function that does not exist.

use wasmgrid_model::{Error, SqlState};

use super::{BY_NAME, is_operator};
use crate::brief;

/// Names from other dialects, and PostgreSQL's way to say the same.
const REWRITES: &[(&[&str], &str)] = &[
    (&["nvl", "ifnull", "isnull"], "coalesce(a, b)"),
    (&["nvl2"], "case when a is not null then b else c end"),
    (&["if", "iif"], "case when a then b else c end"),
    (&["nanvl"], "coalesce(nullif(x, 'NaN'), y)"),
    (&["isnan"], "x = 'NaN'"),
    (&["iszero"], "x = 0"),
    (&["log2"], "ln(x) / ln(2)"),
    (&["signum"], "sign(x)"),
    (&["rand"], "random()"),
    (&["len"], "length(text)"),
    (&["instr", "locate", "charindex"], "strpos(text, part)"),
    (&["contains"], "strpos(text, part) > 0"),
    (&["ends_with"], "right(text, length(suffix)) = suffix"),
    (&["substr_index", "substring_index"], "split_part(text, delimiter, n)"),
    (&["find_in_set"], "array_position(string_to_array(list, ','), text)"),
    (&["regexp_extract", "regexp_matches"], "substring(text from pattern) or regexp_match(text, pattern)"),
    (&["date_format", "strftime"], "to_char(time, 'YYYY-MM-DD')"),
    (&["datepart", "year", "month", "day", "hour", "minute"], "extract(year from time)"),
    (&["datetrunc"], "date_trunc('day', time)"),
    (&["datediff", "date_diff"], "a - b"),
    (&["dateadd", "date_add", "date_sub"], "time + n * interval '1 day'"),
    (&["today"], "current_date"),
    (&["clock_timestamp", "getdate"], "now()"),
    (&["current_time"], "localtime"),
    (&["to_time"], "cast(x as time)"),
    (&["to_unixtime"], "extract(epoch from time)"),
    (&["from_unixtime", "to_timestamp_seconds"], "to_timestamp(seconds)"),
    (&["to_timestamp_millis"], "to_timestamp(n / 1e3)"),
    (&["to_timestamp_micros"], "to_timestamp(n / 1e6)"),
    (&["to_timestamp_nanos"], "to_timestamp(n / 1e9)"),
    (&["to_local_time"], "time at time zone 'Europe/Oslo'"),
    (&["to_number"], "cast(text as decimal(p,s))"),
    (&["arrow_cast"], "cast(x as type)"),
    (&["arrow_try_cast"], "try_cast(x as type)"),
    (&["make_array"], "array[a, b]"),
    (&["struct", "named_struct", "get_field"], "the values as columns of their own"),
    (&["uuid", "uuid_generate_v4"], "gen_random_uuid()"),
    (
        &["pg_size_pretty", "pg_table_size", "pg_relation_size", "pg_total_relation_size"],
        "a query of sys.partition_states",
    ),
    (&["nextval", "currval", "lastval", "setval"], "INSERT … RETURNING, with an identity column"),
];

/// The error for a function that does not exist. It suggests a scalar function, or one of `others`, if that is close.
pub fn unknown_function(name: &str, others: &[&str]) -> Error {
    let name = brief(name);
    if let Some((_, rewrite)) = REWRITES.iter().find(|(names, _)| names.contains(&name.as_str())) {
        return Error::refused(format!("there is no function `{name}`; write {rewrite}"))
            .with_state(SqlState::UNDEFINED_FUNCTION);
    }
    let known = BY_NAME.keys().chain(others).filter(|known| !is_operator(known) && !known.contains(' '));
    let nearest = known.map(|known| (strsim::osa_distance(&name, known), known)).min();
    Error::refused(match nearest.filter(|(distance, _)| *distance <= (name.len() / 4).min(2)) {
        Some((_, known)) => format!("there is no function `{name}`; did you mean `{known}`?"),
        None => format!("there is no function `{name}`; docs/sql-functions.md lists those that there are"),
    })
    .with_state(SqlState::UNDEFINED_FUNCTION)
}
