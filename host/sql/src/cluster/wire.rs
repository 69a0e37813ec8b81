//! Rows between nodes, as an Arrow IPC stream cut into messages.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::execution::SendableRecordBatchStream;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use wasmgrid_model::{NodeId, Result};
use wasmgrid_net::message::{Response, SqlRequest, SqlResponse, unexpected};
use wasmgrid_net::{Call, Lane, Reply};

use super::share::{Share, as_read};
use crate::error::{Fused, wrap};
use crate::output::slices;

/// Small batches wait for each other up to this size.
const MESSAGE_BYTES: usize = 64 << 10;

/// Batches on their way to a plan.
pub type Batches = BoxStream<'static, Fused<RecordBatch>>;

/// Sends rows as fast as the caller takes them, and returns the last message.
pub async fn send(share: &Share, mut rows: SendableRecordBatchStream, reply: &Reply) -> Result<Response> {
    let message = |bytes: &mut Vec<u8>| {
        share.count_sent(bytes.len());
        Response::from(SqlResponse::Arrow(std::mem::take(bytes)))
    };
    let send_all = async {
        let mut writer = StreamWriter::try_new(Vec::new(), &rows.schema())?;
        while let Some(batch) = rows.try_next().await? {
            for slice in slices(batch) {
                writer.write(&slice)?;
                if writer.get_ref().len() >= MESSAGE_BYTES {
                    reply.send(message(writer.get_mut())).await.map_err(wrap)?;
                }
            }
        }
        Ok(message(&mut writer.into_inner()?))
    };
    tokio::select! {
        biased;
        error = share.end() => Err(error),
        last = send_all => last.map_err(|error| share.budget.explain(error)),
    }
}

/// The rows that a node answers a request with. It is sent when the first of them is wanted.
pub fn receive(share: Arc<Share>, node: NodeId, request: SqlRequest) -> Batches {
    let open = async move {
        let call = share.open(node, request, Lane::Own).await.map_err(wrap)?;
        Fused::Ok(stream::try_unfold(
            Receiving { call, decoder: StreamDecoder::new(), unread: Buffer::default() },
            Receiving::next,
        ))
    };
    stream::once(open).try_flatten().boxed()
}

struct Receiving {
    call: Call,
    decoder: StreamDecoder,
    unread: Buffer,
}

impl Receiving {
    async fn next(mut self) -> Fused<Option<(RecordBatch, Self)>> {
        loop {
            if let Some(batch) = self.decoder.decode(&mut self.unread)? {
                return Ok(Some((batch, self)));
            }
            self.unread = match self.call.next().await.map_err(as_read).map_err(wrap)? {
                None => return Ok(self.decoder.finish().map(|()| None)?),
                Some(response) => {
                    let SqlResponse::Arrow(bytes) = response.into_sql().map_err(wrap)? else {
                        return Err(wrap(unexpected()));
                    };
                    Buffer::from_vec(bytes)
                }
            };
        }
    }
}
