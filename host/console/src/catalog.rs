//! The caches, and where their partitions are.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use serde::Deserialize;
use serde_json::json;
use tokio::time::timeout;
use wasmgrid_client::{CacheDef, ClusterMap, CopyReport, Error, Grid, Result};
use wasmgrid_files::parse_value;
use wasmgrid_model::{GroupId, NodeId};

use crate::{Answer, State};

/// A node that has just died must not hold back the map that shows its partitions moving.
const FIGURES_TIME_MAX: Duration = Duration::from_millis(700);

#[derive(Deserialize)]
pub struct Named {
    cache: String,
}

#[derive(Deserialize)]
pub struct Located {
    cache: String,
    key: Vec<String>,
}

pub async fn caches(shared: State) -> Answer {
    let map = shared.watched.refresh().await?;
    let parent = |cache: &CacheDef| Some(map.cache(cache.parent?).ok()?.name.clone());
    Ok(Json(map.whole_caches().map(|cache| json!({ "name": cache.name, "parent": parent(cache) })).collect()))
}

pub async fn cache(shared: State, Json(Named { cache }): Json<Named>) -> Answer {
    let map = shared.watched.refresh().await?;
    let cache = map.cache_named(&cache)?;
    let (schema, group, copies) =
        (&cache.schema, map.group(cache.group)?, primaries(&shared.watched, cache.group).await);
    let columns = schema.shown().map(|(at, column)| {
        let marks = [
            (schema.key.contains(&at), "key"),
            (schema.affinity == at && !group.replicated, "affinity"),
            (schema.indexes.contains(&at), "index"),
            (cache.expire_column == Some(at), "expiry"),
            (!column.nullable && !schema.key.contains(&at), "not null"),
        ];
        let marks = Vec::from_iter(marks.into_iter().filter_map(|(has, mark)| has.then_some(mark)));
        json!({ "name": column.name, "type": column.ty.to_string(), "marks": marks })
    });
    // A sum that lacks some partitions would be a wrong answer.
    let sum = |figure: &dyn Fn(&CopyReport) -> u64| {
        (copies.len() == group.partitions.len()).then(|| copies.values().map(figure).sum::<u64>())
    };
    let lifetimes = cache.spec(&map)?.lifetimes().into_iter().filter_map(|(name, value)| Some((name, value?)));
    Ok(Json(json!({
        "columns": Vec::from_iter(columns),
        "group": group.name,
        "partitions": group.partition_count(),
        "backups": (!group.replicated).then_some(group.backups),
        "memoryOnly": group.memory_only,
        "lifetimes": Vec::from_iter(lifetimes),
        "rows": sum(&|copy| copy.rows.iter().filter(|(id, _)| *id == cache.id).map(|(_, rows)| rows).sum()),
        "groupBytes": sum(&|copy| copy.bytes),
    })))
}

pub async fn placement(shared: State, Json(Named { cache }): Json<Named>) -> Answer {
    let map = shared.watched.refresh().await?;
    let cache = map.cache_named(&cache)?;
    let (group, copies) = (map.group(cache.group)?, primaries(&shared.watched, cache.group).await);
    let partitions = (0..).zip(&group.partitions).map(|(number, owners)| {
        let copy = copies.get(&number);
        json!({
            "inSync": names(&map, &owners.in_sync),
            "wanted": names(&map, &owners.wanted),
            "rows": copy.map(|copy| copy.rows.iter().map(|(_, rows)| rows).sum::<u64>()),
            "uses": copy.map(|copy| copy.reads + copy.writes),
        })
    });
    let nodes = map.members.values().map(|node| json!({ "name": node.name, "zone": node.zone, "state": node.state() }));
    let key = cache.schema.key.iter().map(|&at| cache.schema.column(at)).filter(|column| column.is_shown());
    Ok(Json(json!({
        "group": group.name,
        "key": Vec::from_iter(key.map(|column| &column.name)),
        "nodes": Vec::from_iter(nodes),
        "partitions": Vec::from_iter(partitions),
    })))
}

pub async fn locate(shared: State, Json(Located { cache, key }): Json<Located>) -> Answer {
    let cache = shared.watched.untyped(&cache).await?;
    let columns = cache.schema().key.iter().map(|&at| cache.schema().column(at));
    if key.len() != columns.len() {
        return Err(Error::refused(format!("the key has {} columns; give a value for each", columns.len())).into());
    }
    let key =
        columns.zip(&key).map(|(column, text)| parse_value(column.ty, text).map_err(|it| it.context(&column.name)));
    let owners = cache.locate(&key.collect::<Result<Vec<_>>>()?)?;
    Ok(Json(json!({ "partition": owners.partition() })))
}

fn names<'a>(map: &'a ClusterMap, nodes: &[NodeId]) -> Vec<&'a str> {
    nodes.iter().map(|&node| map.name_of(node)).collect()
}

/// What the primaries say of their copies, by partition, if they all answer soon.
async fn primaries(grid: &Grid, group: GroupId) -> BTreeMap<u32, CopyReport> {
    let (nodes, map) = (timeout(FIGURES_TIME_MAX, grid.copies(Some(group))).await, grid.map());
    let copies =
        nodes.into_iter().flatten().flatten().flat_map(|(node, all)| all.into_iter().map(move |it| (node, it)));
    let leads = |(node, copy): &(NodeId, CopyReport)| map.primary(copy.at).is_ok_and(|primary| primary.id == *node);
    copies.filter(leads).map(|(_, copy)| (copy.at.number, copy)).collect()
}
