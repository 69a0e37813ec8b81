//! `TRUNCATE`, which is a write like any other: it is part of its transaction, and can be rolled back.

use std::sync::Arc;

use wasmgrid_client::Transaction;
use wasmgrid_expr::sqlparser::ast::{self, CascadeOption, TruncateIdentityOption};
use wasmgrid_model::{CacheDef, ClusterMap, Error, PartitionId, Result, SqlState};
use wasmgrid_net::message::LockedRead;

use super::Engine;

/// The caches that a statement empties, in the order in which they are locked.
pub fn caches(statement: &ast::Truncate, map: &ClusterMap) -> Result<Vec<Arc<CacheDef>>> {
    let refuse = |message: String| Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED);
    let ast::Truncate { table_names, partitions, table: _, if_exists, identity, cascade, on_cluster } = statement;
    if partitions.is_some() || *if_exists || on_cluster.is_some() {
        return Err(refuse("TRUNCATE takes only the names of tables, and CASCADE".into()));
    }
    let mut caches = Vec::new();
    for target in table_names {
        let parts: Vec<_> = target.name.0.iter().filter_map(|part| Some(&*part.as_ident()?.value)).collect();
        let cache = map.cache_named(&parts.strip_prefix(&["public"]).unwrap_or(&parts).join("."));
        caches.push(cache.map_err(|error| error.with_state(SqlState::UNDEFINED_TABLE))?.clone());
    }
    let is_listed = |caches: &[Arc<CacheDef>], id| caches.iter().any(|cache| Some(cache.id) == id);
    while let Some(child) =
        map.caches.values().find(|it| !it.allow_orphans && is_listed(&caches, it.parent) && !caches.contains(it))
    {
        if *cascade != Some(CascadeOption::Cascade) {
            return Err(refuse(format!(
                "`{}` refers to a table that is truncated; name it too, or add CASCADE",
                child.name
            )));
        }
        caches.push(child.clone());
    }
    let has_identity = |cache: &&Arc<CacheDef>| cache.schema.shown().any(|(_, column)| column.is_identity());
    if let (Some(TruncateIdentityOption::Restart), Some(cache)) = (identity, caches.iter().find(has_identity)) {
        return Err(refuse(format!("RESTART IDENTITY is not supported; drop `{}` and create it again", cache.name)));
    }
    caches.sort_unstable_by_key(|cache| (cache.group, cache.id));
    caches.dedup_by_key(|cache| cache.id);
    Ok(caches)
}

/// Empties them within a transaction.
pub async fn stage(engine: &Engine, caches: &[Arc<CacheDef>], transaction: &Transaction) -> Result<()> {
    for cache in caches {
        // Those that lock all of a group queue at its first partition.
        transaction.lock(PartitionId::new(cache.group, 0), LockedRead::Lock { keys: None, exclusive: true }).await?;
        transaction.truncate(&engine.grid.untyped(&cache.name).await?).await?;
    }
    Ok(())
}
