//! `cache list` and `cache describe`.

use std::collections::BTreeMap;

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};
use wasmgrid_client::{CopyReport, Grid};
use wasmgrid_model::{CacheDef, ClusterMap, NodeId, list_numbers};

use crate::output::{Format, note};
use crate::session::Session;

/// A partition with this many times the mean is worth a remark, if it is not small.
const SKEW_REMARKED: f64 = 2.0;
const SKEW_ROWS_MIN: u64 = 1000;

const SETTINGS: [&str; 11] = [
    "name",
    "mode",
    "group",
    "key",
    "affinity",
    "colocated_with",
    "allow_orphans",
    "partitions",
    "backups",
    "memory_only",
    "on_nodes",
];

/// What one node holds of a cache.
#[derive(Default, serde::Serialize)]
struct Share {
    node: String,
    primary_partitions: u64,
    backup_partitions: u64,
    primary_rows: u64,
    backup_rows: u64,
    /// For all the caches of the group.
    group_bytes: u64,
}

pub async fn list(grid: &Grid, session: &Session) -> Result<()> {
    let map = grid.refresh().await?;
    let mut output = session.output(SETTINGS);
    for cache in map.groups.keys().flat_map(|&group| map.caches_of(group)) {
        match map.check_whole(cache) {
            Ok(()) => output.row(&settings(cache, &map, session.format)?)?,
            Err(unfinished) => note(format_args!("Not listed: {unfinished}.")),
        }
    }
    Ok(output.finish()?)
}

pub async fn describe(grid: &Grid, name: &str, session: &Session) -> Result<()> {
    let cache = grid.untyped(name).await?;
    let (def, partitions) = (cache.definition(), cache.partition_count());
    let copies = grid.copies(Some(def.group)).await?;
    let map = grid.map();
    let (shares, rows) = spread(def, &map, copies)?;

    let total: u64 = rows.values().sum();
    let (fullest, most) = rows.iter().max_by_key(|(_, rows)| **rows).map_or((0, 0), |(&at, &rows)| (at, rows));
    let skew = (most as f64 * f64::from(partitions) / total.max(1) as f64 * 100.0).round() / 100.0;
    let unavailable: Vec<u32> = (0..partitions).filter(|at| !rows.contains_key(at)).collect();
    // A count that lacks some partitions would be a wrong answer.
    let if_whole = |figure: Value| if unavailable.is_empty() { figure } else { Value::Null };

    let mut fields: Vec<(&str, Value)> = SETTINGS.into_iter().zip(settings(def, &map, session.format)?).collect();
    let spec = def.spec(&map)?;
    fields.extend(spec.lifetimes().map(|(name, value)| (name, json!(value))));
    fields.extend([
        ("columns", texts(def.schema.shown().map(|(_, column)| column.to_string()).collect(), session.format)),
        ("indexes", texts(spec.indexes, session.format)),
        ("index_names", texts(def.indexes().into_iter().map(|index| index.name).collect(), session.format)),
        ("views", texts(map.views_using(&def.name, None).map(|view| view.name.clone()).collect(), session.format)),
        ("rows", if_whole(json!(total))),
        ("partition_rows_min", if_whole(json!(rows.values().min()))),
        ("partition_rows_max", if_whole(json!(most))),
        ("skew", if_whole(json!(skew))),
    ]);
    if session.format == Format::Table {
        print_tables(&fields, &shares, session)?;
    } else {
        fields.extend([("unavailable_partitions", json!(unavailable)), ("nodes", json!(shares))]);
        let (names, values): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
        let mut output = session.output(names);
        output.row(&values)?;
        output.finish()?;
    }
    if !unavailable.is_empty() {
        note(format_args!("Partitions {} are unavailable; see `wasmgrid status`.", list_numbers(unavailable)));
    } else if skew >= SKEW_REMARKED && most >= SKEW_ROWS_MIN {
        note(format_args!(
            "Partition {fullest} has {skew} times the mean: `{}` has few values, or some far more common than others.",
            def.schema.affinity_column().name
        ));
    }
    Ok(())
}

/// A value for each of [`SETTINGS`].
fn settings(cache: &CacheDef, map: &ClusterMap, format: Format) -> Result<[Value; 11]> {
    let (spec, group) = (cache.spec(map)?, map.group(cache.group)?);
    Ok([
        json!(spec.name),
        json!(if group.replicated { "replicated" } else { "partitioned" }),
        json!(group.name),
        texts(spec.key, format),
        json!(spec.affinity),
        json!(spec.colocate_with),
        json!(spec.allow_orphans),
        json!(group.partition_count()),
        json!((!group.replicated).then_some(group.backups)),
        json!(group.memory_only),
        json!(group.label),
    ])
}

fn texts(items: Vec<String>, format: Format) -> Value {
    if format == Format::Json { json!(items) } else { json!(items.join(", ")) }
}

/// Each node's share, and the rows of each partition whose primary answered.
fn spread(
    cache: &CacheDef,
    map: &ClusterMap,
    copies: Vec<(NodeId, Vec<CopyReport>)>,
) -> Result<(Vec<Share>, BTreeMap<u32, u64>)> {
    let (mut shares, mut partition_rows) = (Vec::new(), BTreeMap::new());
    for (node, copies) in copies {
        let mut share = Share { node: map.name_of(node).to_owned(), ..Share::default() };
        for copy in copies {
            let owners = map.assignment(copy.at)?;
            let rows = copy.rows.iter().find(|(id, _)| *id == cache.id).map_or(0, |(_, rows)| *rows);
            share.group_bytes += copy.bytes;
            if owners.primary() == Some(node) {
                share.primary_partitions += 1;
                share.primary_rows += rows;
                partition_rows.insert(copy.at.number, rows);
            } else if owners.backups().contains(&node) {
                share.backup_partitions += 1;
                share.backup_rows += rows;
            }
        }
        shares.push(share);
    }
    shares.sort_by(|a, b| a.node.cmp(&b.node));
    Ok((shares, partition_rows))
}

fn print_tables(fields: &[(&str, Value)], shares: &[Share], session: &Session) -> Result<()> {
    let mut output = session.output(["setting", "value"]);
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_null() && *value != "") {
        output.row(&[json!(name), json!(value.as_str().map_or_else(|| value.to_string(), str::to_owned))])?;
    }
    output.finish()?;
    std::io::Write::write_all(&mut std::io::stdout(), b"\n")?;
    let mut output = session.output([
        "node",
        "primary_partitions",
        "backup_partitions",
        "primary_rows",
        "backup_rows",
        "group_memory",
    ]);
    for share in shares {
        output.row(&[
            json!(share.node),
            json!(share.primary_partitions),
            json!(share.backup_partitions),
            json!(share.primary_rows),
            json!(share.backup_rows),
            json!(ByteSize(share.group_bytes).to_string()),
        ])?;
    }
    Ok(output.finish()?)
}
