//! Rows between nodes, as an Arrow IPC stream cut into messages.

use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_ipc::writer::StreamWriter;
use arrow_schema::{Field, Schema};
use async_trait::async_trait;
use wasmgrid_model::{NodeId, Result};
use wasmgrid_net::message::{Response, SqlRequest, SqlResponse, unexpected};
use wasmgrid_net::{Reply, Responses, StreamChoice};
use wasmgrid_store::BATCH_BYTES;

use super::outlet::Reader;
use super::share::{Share, as_read};
use crate::error::fault;
use crate::exec::{Chunk, Operator, Rows};

/// Small chunks wait for each other up to this size.
const MESSAGE_BYTES: usize = 64 << 10;
/// What one row of a stage may take on its way, leaving room in its message.
const ROW_BYTES_MAX: usize = 48 << 20;

/// Sends rows as fast as the caller takes them, and returns the last message.
pub async fn send(share: &Share, mut rows: Reader, reply: &Reply) -> Result<Response> {
    let message = |bytes: &mut Vec<u8>| {
        share.count_sent(bytes.len());
        Response::from(SqlResponse::Arrow(std::mem::take(bytes)))
    };
    let send_all = async {
        let mut writer = None;
        while let Some(chunk) = rows.next().await? {
            for slice in chunk.slices(BATCH_BYTES) {
                let batch = record_batch(slice)?;
                let writer = match &mut writer {
                    Some(writer) => writer,
                    none => none.insert(StreamWriter::try_new(Vec::new(), &batch.schema()).map_err(fault)?),
                };
                writer.write(&batch).map_err(fault)?;
                if writer.get_ref().len() >= MESSAGE_BYTES {
                    reply.send(message(writer.get_mut())).await?;
                }
            }
        }
        Ok(message(&mut writer.map_or(Ok(Vec::new()), StreamWriter::into_inner).map_err(fault)?))
    };
    tokio::select! {
        biased;
        error = share.end() => Err(error),
        last = send_all => last,
    }
}

/// A few rows as a whole stream, or as no bytes if there are none.
pub fn encode(chunk: Chunk) -> Result<Vec<u8>> {
    if chunk.rows == 0 {
        return Ok(Vec::new());
    }
    let batch = record_batch(chunk)?;
    let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema()).map_err(fault)?;
    writer.write(&batch).and_then(|()| writer.into_inner()).map_err(fault)
}

/// The rows of an answer that [`encode`] made.
pub fn decode(answer: Response) -> Result<Chunk> {
    let SqlResponse::Arrow(bytes) = answer.into_sql()? else { return Err(unexpected()) };
    let batch = StreamDecoder::new().decode(&mut Buffer::from_vec(bytes)).map_err(fault)?;
    Ok(batch.map_or_else(Chunk::default, chunk))
}

fn chunk(batch: RecordBatch) -> Chunk {
    Chunk { rows: batch.num_rows(), columns: batch.into_parts().1 }
}

fn record_batch(chunk: Chunk) -> Result<RecordBatch> {
    if chunk.copied_bytes() > ROW_BYTES_MAX {
        let message =
            format!("a row that goes between nodes takes at most {} MiB; make its values smaller", ROW_BYTES_MAX >> 20);
        return Err(wasmgrid_model::Error::job_failed(message));
    }
    let Chunk { columns, rows } = chunk.compact();
    let schema =
        Schema::new(columns.iter().map(|array| Field::new("", array.data_type().clone(), true)).collect::<Vec<_>>());
    RecordBatch::try_new_with_options(Arc::new(schema), columns, &RecordBatchOptions::new().with_row_count(Some(rows)))
        .map_err(fault)
}

/// One queue of another node's stage. It is asked for when its first rows are wanted.
pub fn receive(share: Arc<Share>, node: NodeId, stage: u32, queue: usize) -> Rows<'static> {
    Box::new(Receiving {
        share,
        node,
        stage,
        queue: queue as u32,
        call: None,
        decoder: StreamDecoder::new(),
        unread: Buffer::default(),
    })
}

struct Receiving {
    share: Arc<Share>,
    node: NodeId,
    stage: u32,
    queue: u32,
    call: Option<Responses>,
    decoder: StreamDecoder,
    unread: Buffer,
}

#[async_trait]
impl Operator for Receiving {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        let call = match &mut self.call {
            Some(call) => call,
            none => {
                let (query, terms) = (self.share.terms.id, self.share.terms_for_read());
                let request = SqlRequest::Read { query, stage: self.stage, queue: self.queue, terms };
                none.insert(self.share.open(self.node, request, StreamChoice::Own).await?)
            }
        };
        loop {
            if let Some(batch) = self.decoder.decode(&mut self.unread).map_err(fault)? {
                return Ok(Some(chunk(batch)));
            }
            let Some(response) = call.next().await.map_err(as_read)? else {
                return self.decoder.finish().map(|()| None).map_err(fault);
            };
            let SqlResponse::Arrow(bytes) = response.into_sql()? else { return Err(unexpected()) };
            self.unread = Buffer::from_vec(bytes);
        }
    }
}
