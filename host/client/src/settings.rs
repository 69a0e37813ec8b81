//! Comparing the settings that a caller asks for with those of a cache that exists.

use wasmgrid_model::{CacheDef, CacheSpec, ClusterMap, Result};

/// Each setting in which `cache` differs from `wanted`, in words.
///
/// A key, count or setting that `cache alter` can change, if `wanted` leaves it open, matches any, and the cache may have further indexes and
/// columns. Whether the columns agree is for the record type to say.
pub(crate) fn differences(wanted: &CacheSpec, cache: &CacheDef, map: &ClusterMap) -> Result<Vec<String>> {
    let actual = cache.spec(map)?;
    let mut differences = Vec::new();
    let mut compare = |setting: &str, wanted: String, actual: String| {
        if !wanted.eq_ignore_ascii_case(&actual) {
            differences.push(format!("{setting}: asked for {wanted}, but it has {actual}"));
        }
    };
    let name = |name: &Option<String>| name.as_ref().map_or("none".into(), |name| format!("`{name}`"));
    let count = |count: Option<u32>| count.map_or("no count of its own".into(), |count| count.to_string());

    if !wanted.key.is_empty() {
        compare("key", format!("({})", wanted.key.join(", ")), format!("({})", actual.key.join(", ")));
    }
    if wanted.affinity.is_some() {
        compare("affinity", name(&wanted.affinity), name(&actual.affinity));
    }
    compare("colocate_with", name(&wanted.colocate_with), name(&actual.colocate_with));
    compare("allow_orphans", wanted.allow_orphans.to_string(), actual.allow_orphans.to_string());
    compare("replicated", wanted.replicated.to_string(), actual.replicated.to_string());
    compare("partitions", count(wanted.partitions.or(actual.partitions)), count(actual.partitions));
    compare("backups", count(wanted.backups.or(actual.backups)), count(actual.backups));
    compare("memory_only", wanted.memory_only.to_string(), actual.memory_only.to_string());
    compare("on_nodes", name(&wanted.on_nodes), name(&actual.on_nodes));
    for ((setting, wanted), (_, actual)) in wanted.lifetimes().into_iter().zip(actual.lifetimes()) {
        if wanted.is_some() {
            compare(setting, name(&wanted), name(&actual));
        }
    }
    for index in &wanted.indexes {
        if !actual.indexes.iter().any(|other| other.eq_ignore_ascii_case(index)) {
            compare("index", format!("one on `{index}`"), "none there".into());
        }
    }
    Ok(differences)
}
