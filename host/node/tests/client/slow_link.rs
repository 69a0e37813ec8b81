//! A client behind a slow link.

use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};
use tokio::io::ReadBuf;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use wasmgrid_client::{CacheConfig, Grid, Role};
use wasmgrid_net::Endpoint;
use wasmgrid_node::testing::TestCluster;

use crate::Customer;

const BYTES_PER_SECOND: f64 = 1e6;
const TIMEOUT: Duration = Duration::from_secs(3);
/// Packets past this many are dropped, as a router's queue would.
const QUEUED_MAX: usize = 32;

/// A socket on loopback that sends no faster than [`BYTES_PER_SECOND`].
#[derive(Debug)]
struct SlowSocket {
    socket: Arc<UdpSocket>,
    queue: mpsc::Sender<(Instant, SocketAddr, Vec<u8>)>,
}

#[derive(Debug)]
struct AlwaysWritable;

impl SlowSocket {
    async fn bind() -> Arc<Self> {
        let socket = Arc::new(UdpSocket::bind("127.0.0.1:0").await.unwrap());
        let (queue, mut packets) = mpsc::channel(QUEUED_MAX);
        let this = Arc::new(Self { socket: socket.clone(), queue });
        tokio::spawn(async move {
            let mut free = Instant::now();
            while let Some((queued, to, bytes)) = packets.recv().await {
                free = free.max(queued) + Duration::from_secs_f64(bytes.len() as f64 / BYTES_PER_SECOND);
                sleep_until(free).await;
                socket.send_to(&bytes, to).await.unwrap();
            }
        });
        this
    }
}

impl AsyncUdpSocket for SlowSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let _ = self.queue.try_send((Instant::now(), transmit.destination, transmit.contents.to_vec()));
        Ok(())
    }

    fn poll_recv(&self, cx: &mut Context, into: &mut [IoSliceMut], meta: &mut [RecvMeta]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(&mut into[0]);
        let from = ready!(self.socket.poll_recv_from(cx, &mut buffer))?;
        meta[0] = RecvMeta::default();
        (meta[0].addr, meta[0].len, meta[0].stride) = (from, buffer.filled().len(), buffer.filled().len());
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Loads rows of this size, which take longer than the time-out to get through.
async fn load(rows: i64, row_bytes: usize) {
    let cluster = TestCluster::start(1).await;
    let endpoint = Endpoint::with_socket(SlowSocket::bind().await, &cluster.credentials(Role::Admin), false).unwrap();
    let grid = Grid::over(&endpoint, cluster.addresses()).await.unwrap();
    let cache = grid.create::<Customer>(CacheConfig::new("far").partitions(32).memory_only()).await.unwrap();
    let (mut loader, start) = (cache.with_timeout(TIMEOUT).loader(), Instant::now());
    for id in 0..rows {
        loader.put(&Customer { id, name: "x".repeat(row_bytes) }).await.unwrap();
    }
    assert_eq!((loader.finish().await, cache.len().await), (Ok(rows as u64), Ok(rows as u64)));
    assert!(start.elapsed() > TIMEOUT, "the link is not slow");
}

#[tokio::test]
async fn a_loader_slows_down_to_what_gets_through() {
    load(1000, 8000).await;
}

#[tokio::test]
async fn a_row_may_take_longer_than_the_time_out_to_send() {
    load(2, 3_500_000).await;
}
