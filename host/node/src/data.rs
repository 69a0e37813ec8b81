//! Serves gets and writes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use wasmgrid_cluster::Cluster;
use wasmgrid_model::{CacheId, Error, PartitionId, Result};
use wasmgrid_net::message::{AsOf, DataRequest, DataResponse, OneGet, Response};
use wasmgrid_net::{FRAME_BYTES_MAX, Reply};
use wasmgrid_record::{Batch, ValueRef, cells};

const ANSWER_BYTES_MAX: usize = FRAME_BYTES_MAX / 2;
/// A long list of keys lets other requests in this often.
const KEYS_PER_TURN: usize = 1024;

struct Get {
    cache: CacheId,
    columns: Vec<u16>,
    keys: Batch,
    as_of: AsOf,
}

pub(crate) fn serve(cluster: &Cluster, request: DataRequest, reply: Reply) {
    match request {
        DataRequest::Get { cache, columns, keys, as_of } => {
            let (cluster, get) = (cluster.clone(), Get { cache, columns, keys, as_of });
            tokio::spawn(async move { reply.finish(get.in_turns(&cluster).await) });
        }
        DataRequest::GetOne(get) => {
            let cluster = cluster.clone();
            tokio::spawn(async move { reply.finish(get_one(&cluster, &get).await) });
        }
        DataRequest::WriteOne { id, row } => cluster.serve_write(id, row, None, reply),
        DataRequest::WriteIf { id, row, guard } => cluster.serve_write(id, row, Some(guard), reply),
        DataRequest::Load { id, partition, rows } => {
            let cluster = cluster.clone();
            tokio::spawn(async move { reply.finish(cluster.load(partition, id, rows).await.map(|()| Response::Done)) });
        }
        DataRequest::Write { id, partition, change } => {
            let cluster = cluster.clone();
            tokio::spawn(
                async move { reply.finish(cluster.write(partition, id, change).await.map(DataResponse::Written)) },
            );
        }
    }
}

async fn get_one(cluster: &Cluster, packed: &[u8]) -> Result<DataResponse> {
    let (mut columns, mut row) = (Vec::new(), Vec::new());
    let get = OneGet::read(packed, &mut columns)?;
    let in_key = cluster.map().cache(get.cache)?.schema.affinity_in_key();
    let affinity = cells::Reader::new(get.key).nth(in_key).transpose()?;
    cluster.pin_key(get.at, affinity).await?.get_cells(get.cache, get.key, get.columns, &mut row)?;
    Ok(DataResponse::Row(row))
}

impl Get {
    async fn in_turns(&self, cluster: &Cluster) -> Result<DataResponse> {
        let (mut rows, locate) = self.prepare(cluster)?;
        let (mut found, mut snapshots) = (Vec::with_capacity(self.keys.len()), BTreeMap::new());
        let mut memory = cluster.memory().reservation();
        // Pinned for all its keys at once, a partition would wait for any row that has just expired.
        let is_by_key = self.as_of == AsOf::Now && cluster.map().cache(self.cache)?.expire_column.is_some();
        for key in 0..self.keys.len() {
            let (at, affinity) = locate(key);
            if is_by_key {
                snapshots.clear();
            }
            let snapshot = match snapshots.entry(at) {
                Entry::Occupied(pinned) => pinned.into_mut(),
                Entry::Vacant(slot) => slot.insert(match self.as_of {
                    AsOf::Now => cluster.pin_key(at, (is_by_key || self.keys.len() == 1).then_some(affinity)).await?,
                    as_of => cluster.pin_all(as_of, at.group, &[at.number]).await?.remove(0),
                }),
            };
            found.push(snapshot.get(self.cache, &self.keys, key, &self.columns, &mut rows)?);
            if rows.bytes() > ANSWER_BYTES_MAX {
                let limit = ANSWER_BYTES_MAX >> 20;
                return Err(Error::refused(format!(
                    "the rows from one node pass the limit of {limit} MiB; get fewer at a time"
                )));
            }
            if (key + 1) % KEYS_PER_TURN == 0 {
                memory.grow(rows.bytes() as u64 - memory.bytes())?;
                tokio::task::yield_now().await;
            }
        }
        Ok(DataResponse::Found { found, rows })
    }

    /// Checks the request. Returns an empty answer, and what gives each key's partition and affinity key.
    fn prepare<'a>(
        &'a self,
        cluster: &Cluster,
    ) -> Result<(Batch, impl Fn(usize) -> (PartitionId, ValueRef<'a>) + use<'a>)> {
        let map = cluster.map();
        let cache = map.cache(self.cache)?;
        cache.schema.check_batch(&cache.schema.key, &self.keys)?;
        let (group, affinity) = (map.group(cache.group)?.clone(), &self.keys.columns[cache.schema.affinity_in_key()]);
        Ok((cache.schema.batch(&self.columns)?, move |key| (group.locate(affinity.get(key)), affinity.get(key))))
    }
}
