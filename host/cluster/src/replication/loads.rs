//! A batch of a load that its client has sealed. The primary checks it once, and every copy keeps it as it is.

use wasmgrid_model::{Change, ChangeKind, EntryKind, Error, PartitionId, Result, SealedRows, WriteId, affinity_hash};
use wasmgrid_store::Segment;

use super::replica::Keys;
use super::{Begun, Replication};

impl Replication {
    /// See [`Cluster::load`](crate::Cluster::load).
    pub async fn load(&self, number: u32, id: WriteId, rows: SealedRows) -> Result<()> {
        let map = self.map();
        let (cache, segment) = (map.cache(rows.cache)?.clone(), Segment::read(&rows.segment)?);
        let (schema, partitions) = (&cache.schema, map.group(cache.group)?.partition_count());
        segment.check(&cache)?;
        if segment.dead() > 0 || segment.columns().any(|(at, _)| at >= rows.columns) {
            return Err(Error::refused("a segment of a load holds more than the rows that it puts"));
        }
        let put = |columns: Vec<u16>| {
            segment.rows(schema, &columns).map(|rows| Change { cache: cache.id, kind: ChangeKind::Put, columns, rows })
        };
        for (at, _) in segment.columns() {
            schema.check_positions(&[at])?;
            if schema.column(at).is_bounded() {
                cache.check_cells(at, &segment.rows(schema, &[at])?.columns[0])?;
            }
        }
        let placed = put(vec![schema.affinity])?;
        placed.check_placed(&cache, number, partitions)?;
        let affinities = &placed.rows.columns[0];
        let keys = Keys::of((0..affinities.len()).map(|row| affinity_hash(affinities.get(row))));
        let at = PartitionId::new(cache.group, number);
        self.await_eviction(cache.id).await;
        let Begun::Turn(mut turn) = self.take_turn(at, keys, id.clone(), "a load".into()).await? else { return Ok(()) };
        let named = cache.expire_column.map(|_| put(schema.key.clone())).transpose()?;
        turn.look_at(named.as_slice()).await?;
        // Rows that have expired are removed first, which takes a plain write.
        let is_clear = named.is_none_or(|named| !turn.meets_expired(&named));
        match turn.store().growth_by(cache.id, rows.columns.into(), &segment, affinities).filter(|_| is_clear) {
            Some(growth_bytes) => {
                drop((segment, placed));
                turn.number_entry(EntryKind::Load { id, rows }, growth_bytes).await
            }
            // As plain rows, they keep the cells of a column that was added meanwhile, or are refused with the cause.
            None => {
                let known = schema.stored().into_iter().filter(|&at| at < rows.columns);
                turn.commit(vec![put(known.collect())?], Vec::new()).await
            }
        }
    }
}
