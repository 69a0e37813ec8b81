//! Writes of one row.

use wasmgrid_model::{PackedRow, Result, WriteId};
use wasmgrid_net::Reply;
use wasmgrid_net::message::DataResponse;

use super::Replication;

impl Replication {
    /// See [`Cluster::serve_write`](crate::Cluster::serve_write).
    pub fn serve_write(&self, id: WriteId, row: PackedRow, reply: Reply) {
        let replication = self.clone();
        tokio::spawn(async move { reply.finish(replication.write_row(id, row).await.map(DataResponse::WroteOne)) });
    }

    async fn write_row(&self, id: WriteId, row: PackedRow) -> Result<u64> {
        let change = row.to_change()?;
        let number = {
            let map = self.map();
            let cache = map.cache(change.cache)?;
            change.check(cache)?;
            let key = change.column(cache.schema.affinity).expect("a checked change has its key").get(0);
            map.group(cache.group)?.locate(key).number
        };
        self.write(number, id, change).await
    }
}
