//! Serves gets and writes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use futures::future::join_all;
use wasmgrid_cluster::Cluster;
use wasmgrid_model::limits::PARTITIONS_MAX;
use wasmgrid_model::{CacheId, Change, Error, PartitionId, Result, WriteId};
use wasmgrid_net::message::{AsOf, DataRequest, DataResponse};
use wasmgrid_net::{FRAME_BYTES_MAX, Reply};
use wasmgrid_record::{Batch, ValueRef};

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
            let get = Get { cache, columns, keys, as_of };
            match get.at_once(cluster).transpose() {
                Some(outcome) => reply.finish(outcome),
                None => {
                    let cluster = cluster.clone();
                    tokio::spawn(async move { reply.finish(get.in_turns(&cluster).await) });
                }
            }
        }
        DataRequest::WriteOne { id, row } => cluster.serve_write(id, row, reply),
        DataRequest::Write { id, changes } => {
            let cluster = cluster.clone();
            tokio::spawn(async move { reply.finish(write(&cluster, id, changes).await) });
        }
    }
}

impl Get {
    /// Answers a get of one key without a task, unless its partition cannot be read just now.
    fn at_once(&self, cluster: &Cluster) -> Result<Option<DataResponse>> {
        if self.keys.len() != 1 || self.as_of != AsOf::Now {
            return Ok(None);
        }
        let (mut rows, locate) = self.prepare(cluster)?;
        let (at, affinity) = locate(0);
        let Some(snapshot) = cluster.try_pin_key(at, affinity) else { return Ok(None) };
        let found = vec![snapshot.get(self.cache, &self.keys, 0, &self.columns, &mut rows)?];
        Ok(Some(DataResponse::Found { found, rows }))
    }

    async fn in_turns(&self, cluster: &Cluster) -> Result<DataResponse> {
        let (mut rows, locate) = self.prepare(cluster)?;
        let (mut found, mut snapshots) = (Vec::with_capacity(self.keys.len()), BTreeMap::new());
        let mut memory = cluster.memory().reservation();
        for key in 0..self.keys.len() {
            let (at, affinity) = locate(key);
            let snapshot = match snapshots.entry(at) {
                Entry::Occupied(pinned) => pinned.into_mut(),
                Entry::Vacant(slot) => slot.insert(match self.as_of {
                    AsOf::Now => cluster.pin_key(at, (self.keys.len() == 1).then_some(affinity)).await?,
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

async fn write(cluster: &Cluster, id: WriteId, changes: Vec<(u32, Change)>) -> Result<DataResponse> {
    let outcomes = match <[_; 1]>::try_from(changes) {
        Ok([(number, change)]) => vec![cluster.write(number, id, change).await],
        Err(changes) if changes.len() > PARTITIONS_MAX as usize => {
            return Err(Error::refused(format!("a write names more than {PARTITIONS_MAX} partitions")));
        }
        Err(changes) => {
            join_all(changes.into_iter().map(|(number, change)| cluster.write(number, id.clone(), change))).await
        }
    };
    Ok(DataResponse::Written(outcomes))
}
