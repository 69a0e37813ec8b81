//! A multiplexing connection to a Valkey server: requests that are ready together leave in one write.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use redis_protocol::resp2::decode::decode;
use redis_protocol::resp2::encode::encode_borrowed;
use redis_protocol::resp2::types::{BorrowedFrame, OwnedFrame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;

const READ_BYTES: usize = 64 << 10;

/// Shared by all the callers of one thread.
pub struct Connection(Rc<Queues>);

#[derive(Default)]
struct Queues {
    unsent: RefCell<Vec<u8>>,
    has_unsent: Notify,
    /// A server answers in the order of the requests.
    waiting: RefCell<VecDeque<oneshot::Sender<OwnedFrame>>>,
}

impl Connection {
    /// Connects to a port on loopback, on a local runtime.
    pub async fn open(port: u16) -> std::io::Result<Self> {
        let stream = TcpStream::connect(("127.0.0.1", port)).await?;
        stream.set_nodelay(true)?;
        let ((reader, writer), queues) = (stream.into_split(), Rc::<Queues>::default());
        spawn_local(send(queues.clone(), writer));
        spawn_local(receive(queues.clone(), reader));
        Ok(Self(queues))
    }

    /// The answer to a command, which must succeed.
    pub async fn ask(&self, words: &[&str]) -> OwnedFrame {
        let (answer, answered) = oneshot::channel();
        self.0.waiting.borrow_mut().push_back(answer);
        append(&mut self.0.unsent.borrow_mut(), words);
        self.0.has_unsent.notify_one();
        match answered.await.expect("the server answers") {
            OwnedFrame::Error(error) => panic!("{} failed: {error}", words[0]),
            answer => answer,
        }
    }
}

fn append(bytes: &mut Vec<u8>, words: &[&str]) {
    let words: Vec<_> = words.iter().map(|word| BorrowedFrame::BulkString(word.as_bytes())).collect();
    let (command, start) = (BorrowedFrame::Array(&words), bytes.len());
    bytes.resize(start + command.encode_len(false), 0);
    encode_borrowed(&mut bytes[start..], &command, false).expect("the command has room");
}

async fn send(queues: Rc<Queues>, mut writer: OwnedWriteHalf) {
    let mut bytes = Vec::new();
    while writer.write_all(&bytes).await.is_ok() {
        bytes.clear();
        queues.has_unsent.notified().await;
        std::mem::swap(&mut bytes, &mut queues.unsent.borrow_mut());
    }
}

async fn receive(queues: Rc<Queues>, mut reader: OwnedReadHalf) {
    let mut bytes = Vec::with_capacity(READ_BYTES);
    while reader.read_buf(&mut bytes).await.is_ok_and(|read| read > 0) {
        let mut used = 0;
        while let Some((answer, length)) = decode(&bytes[used..]).expect("the server speaks RESP") {
            used += length;
            let _ = queues.waiting.borrow_mut().pop_front().expect("an answer has a request").send(answer);
        }
        bytes.drain(..used);
    }
    queues.waiting.borrow_mut().clear();
}
