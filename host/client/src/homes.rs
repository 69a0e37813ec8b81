//! Which node to send a query to, as learnt from the answers to the same text.

use std::collections::HashMap;

use parking_lot::RwLock;
use wasmgrid_model::{ClusterMap, NodeId};
use wasmgrid_net::message::{SqlHome, SqlQuery};
use wasmgrid_record::cells;

const TEXTS_MAX: usize = 1024;

/// It only saves a hop: any node gives the right answer to any query.
#[derive(Default)]
pub(crate) struct Homes(RwLock<HashMap<String, SqlHome>>);

impl Homes {
    /// The node that is likely to hold all that the query reads.
    pub(crate) fn node(&self, query: &SqlQuery, map: &ClusterMap) -> Option<NodeId> {
        let SqlHome { mut partition, parameter } = *self.0.read().get(&query.text)?;
        if let Some(number) = parameter {
            let key = cells::Reader::new(&query.parameters).nth(number as usize)?.ok()?;
            partition = map.group(partition.group).ok()?.locate(key);
        }
        Some(map.primary(partition).ok()?.id)
    }

    pub(crate) fn learn(&self, text: &str, home: SqlHome) {
        if self.0.read().get(text) == Some(&home) {
            return;
        }
        let mut homes = self.0.write();
        if homes.len() >= TEXTS_MAX {
            homes.clear();
        }
        homes.insert(text.to_owned(), home);
    }

    pub(crate) fn forget(&self, text: &str) {
        self.0.write().remove(text);
    }
}
