//! Checks, where the rows are, that each has a parent row and is placed with it.

use wasmgrid_client::Grid;
use wasmgrid_cluster::{Wanted, background};
use wasmgrid_model::{CacheId, Error, Result};
use wasmgrid_net::Reply;
use wasmgrid_net::message::{AsOf, ScanResponse};
use wasmgrid_record::{Batch, Column};
use wasmgrid_store::{Cursor, Rows, Snapshot};

use super::{pin, send};
use crate::Services;

/// One batch of child rows.
struct Children {
    /// The key's columns, and then the one that names the parent.
    rows: Batch,
    /// The rows without a parent, if the parent rows are on this node.
    lacking: Option<Vec<u32>>,
}

/// Sends the faults in these partitions of the child, and returns the last answer.
pub(super) async fn verify(
    services: &Services,
    as_of: AsOf,
    (child, column, parent): (CacheId, u16, CacheId),
    partitions: &[u32],
    reply: &Reply,
) -> Result<ScanResponse> {
    let map = services.cluster.map();
    let (child, parent) = (map.cache(child)?, map.cache(parent)?);
    let (own_group, parent_group) = (map.group(child.group)?, map.group(parent.group)?);
    if child.schema.batch(&[column])?.columns[0].ty() != parent.schema.affinity_column().ty {
        return Err(Error::refused(format!("that column's type is not the one that `{}` is placed by", parent.name)));
    }
    let colocated = child.group == parent.group && child.schema.affinity == column;
    // A replicated cache is beside every row.
    let placed_well = colocated || own_group.replicated || parent_group.replicated;
    let snapshots = pin(services, as_of, child.id, partitions).await?;
    let replicated = parent_group.replicated.then_some(parent.group);
    let wanted = Wanted { replicated: replicated.as_slice(), ..Wanted::default() };
    let replica = services.cluster.pin_as_of(as_of, wanted).await?.pop().map(|pinned| pinned.rows);
    let grid = Grid::from_router(services.grid.router().reading(as_of));

    let columns = [&child.schema.key[..], &[column]].concat();
    let (mut rows, mut nulls) = (0, 0);
    for (&partition, snapshot) in partitions.iter().zip(snapshots) {
        let mut cursor = Some(snapshot.scan(child.id, &columns, Rows::All)?);
        let local = if colocated { Some(snapshot) } else { replica.clone() };
        while let Some(rest) = cursor {
            let (local, id) = (local.clone(), parent.id);
            let children;
            (children, cursor) = background(move || read(rest, local.as_ref(), id)).await?;
            let Children { rows: mut keys, lacking } = children;
            let values = keys.columns.pop().expect("the scan has the column");
            rows += values.len() as u64;
            nulls += values.nulls().iter().map(|bits| u64::from(bits.count_ones())).sum::<u64>();
            let lacking = match lacking {
                Some(lacking) => lacking,
                None => grid.lacking(parent, &values).await?,
            };
            let faulty = if placed_well { lacking.clone() } else { not_null(&values).collect() };
            if !faulty.is_empty() {
                let parent_of = |row: &u32| {
                    (parent_group.locate(values.get(*row as usize)).number, lacking.binary_search(row).is_err())
                };
                let mut listed = keys.empty_like();
                listed.gather_from(&keys, &faulty);
                let (parents, bytes) = (faulty.iter().map(parent_of).collect(), listed.bytes());
                send(services, reply, ScanResponse::Faults { partition, keys: listed, parents }, bytes).await?;
            }
        }
    }
    Ok(ScanResponse::Verified { rows, nulls })
}

/// For each partition, the positions of the affinity keys that have no row there.
pub(super) async fn lacking(
    services: &Services,
    as_of: AsOf,
    cache: CacheId,
    values: Vec<(u32, Column)>,
) -> Result<ScanResponse> {
    let (partitions, values): (Vec<u32>, Vec<Column>) = values.into_iter().unzip();
    let snapshots = pin(services, as_of, cache, &partitions).await?;
    let look = move |(snapshot, values): (Snapshot, Column)| {
        values.check()?;
        snapshot.lacking(cache, &values)
    };
    let lacking = background(move || snapshots.into_iter().zip(values).map(look).collect::<Result<_>>());
    lacking.await.map(ScanResponse::Lacking)
}

/// The next batch, and the cursor if there may be more.
fn read(mut cursor: Cursor, local: Option<&Snapshot>, parent: CacheId) -> Result<(Children, Option<Cursor>)> {
    let mut rows = cursor.batch();
    let more = cursor.fill(&mut rows, usize::MAX);
    let values = rows.columns.last().expect("the scan has the column");
    let lacking = local.map(|snapshot| snapshot.lacking(parent, values)).transpose()?;
    Ok((Children { rows, lacking }, more.then_some(cursor)))
}

fn not_null(values: &Column) -> impl Iterator<Item = u32> {
    (0..values.len() as u32).filter(|&row| !values.is_null(row as usize))
}
