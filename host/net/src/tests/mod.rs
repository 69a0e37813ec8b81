//! Real connections over loopback, to a stand-in for a node.

mod offers;

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::sync::{mpsc, watch};
use wasmgrid_model::{
    CacheId, ClusterMap, Error, ErrorKind, GroupId, LogicalClock, Memory, NodeId, PartitionId, Stamp,
};
use wasmgrid_record::{Batch, Type, ValueRef, cells};

use crate::frame::{Context, FrameReader, Header, Kind, decode, encode};
use crate::message::{AdminRequest, AsOf, DataRequest, DataResponse, OneGet, Request, Response};
use crate::port::Aim;
use crate::*;

/// Echoes a get's keys, and hands every other reply to the test.
struct Echo(mpsc::UnboundedSender<Reply>);

impl Handler for Echo {
    fn handle(&self, request: Request, reply: Reply) {
        match request {
            Request::Data(DataRequest::Get { keys, .. }) => {
                reply.finish(Ok(DataResponse::Found { found: vec![], rows: keys }))
            }
            Request::Admin(request) if matches!(*request, AdminRequest::Init) => panic!("on purpose"),
            _ => drop(self.0.send(reply)),
        }
    }

    /// Answers with the key, or for an empty one with its thread's name. Partition 1 cannot be read at once.
    fn get_at_once(&self, _: Role, get: OneGet<'_>, row: &mut Vec<u8>) -> bool {
        let thread = std::thread::current();
        row.extend_from_slice(if get.key.is_empty() { thread.name().unwrap().as_bytes() } else { get.key });
        assert_ne!(get.at.number, 2, "on purpose");
        get.at.number == 0
    }
}

struct Fixture {
    certs: TempDir,
    address: String,
    replies: mpsc::UnboundedReceiver<Reply>,
    maps: watch::Sender<Arc<ClusterMap>>,
    clock: LogicalClock,
}

impl Fixture {
    fn start() -> Self {
        Self::with_threads(1)
    }

    fn with_threads(threads: usize) -> Self {
        let certs = certificates();
        let endpoint = Endpoint::bind_with_threads("127.0.0.1:0", &credentials(&certs, Role::Node), threads).unwrap();
        let (sender, replies) = mpsc::unbounded_channel();
        let maps = watch::Sender::default();
        let address = endpoint.local_address().to_string();
        let (handler, clock) = (Arc::new(Echo(sender)), endpoint.logical_clock().clone());
        tokio::spawn(
            Server { node: NodeId(7), maps: maps.subscribe(), memory: Memory::new(8 << 20), handler }.run(endpoint),
        );
        Self { certs, address, replies, maps, clock }
    }

    fn endpoint(&self, role: Role) -> Endpoint {
        Endpoint::client(&credentials(&self.certs, role)).unwrap()
    }

    fn pool(&self) -> Pool {
        Pool::new(&self.endpoint(Role::Reader))
    }

    fn target(&self) -> Target<'_> {
        Target::seed(&self.address)
    }
}

fn certificates() -> TempDir {
    let folder = TempDir::new().unwrap();
    assert!(!issue_certificates(folder.path()).unwrap().renewed);
    folder
}

fn credentials(folder: &TempDir, role: Role) -> Credentials {
    Credentials::from_file(folder.path().join(format!("{role}.pem"))).unwrap()
}

fn text_batch(bytes: usize) -> Batch {
    let mut batch = Batch::new([Type::Text]);
    batch.columns[0].push(ValueRef::Text(&"x".repeat(bytes))).unwrap();
    batch
}

fn get(bytes: usize) -> Request {
    DataRequest::Get { cache: CacheId(1), columns: vec![0], keys: text_batch(bytes), as_of: AsOf::Now }.into()
}

fn get_one(partition: u32, key: Option<ValueRef<'_>>) -> Request {
    OneGet::pack(PartitionId::new(GroupId(1), partition), CacheId(1), &[0], key.into_iter())
}

async fn row(pool: &Pool, target: Target<'_>, key: Option<ValueRef<'_>>) -> Vec<u8> {
    match pool.call(target, get_one(0, key)).await.unwrap() {
        Response::Data(DataResponse::Row(row)) => row,
        other => panic!("{other:?}"),
    }
}

async fn serving_thread(pool: &Pool, fixture: &Fixture) -> String {
    String::from_utf8(row(pool, Target { node: NodeId(7), ..fixture.target() }, None).await).unwrap()
}

#[tokio::test]
async fn gets_that_packets_cut_anywhere_keep_their_bytes_and_their_context() {
    let (fixture, mut random) = (Fixture::start(), fastrand::Rng::with_seed(1));
    let (pool, mut calls) = (fixture.pool(), tokio::task::JoinSet::new());
    for _ in 0..3000 {
        let (pool, address, node) = (pool.clone(), fixture.address.clone(), NodeId(random.u64(7..=8)));
        let key: Vec<u8> = (0..random.usize(..40)).map(|_| random.u8(..)).collect();
        calls.spawn(async move {
            let (target, key) = (Target { node, ..Target::seed(&address) }, ValueRef::Bytes(&key));
            if node == NodeId(7) {
                assert_eq!(cells::Reader::new(&row(&pool, target, Some(key)).await).collect::<Vec<_>>(), [Ok(key)]);
            } else {
                assert!(pool.call(target, get_one(0, Some(key))).await.unwrap_err().message().contains("another node"));
            }
        });
    }
    calls.join_all().await;
}

#[tokio::test]
async fn only_a_quick_final_success_is_prompt_and_the_rest_stays_to_be_read() {
    let mut fixture = Fixture::start();
    let pool = fixture.pool();
    assert!(pool.try_send(fixture.target(), &get(1)).is_none());
    pool.connect(fixture.target()).await.unwrap();
    assert!(pool.try_send(fixture.target(), &get(40_000)).is_none());
    // A get that cannot be answered at once, or whose answering panics, goes to `handle`.
    for (partition, outcome) in [(1, Ok(())), (2, Err(Error::refused("no")))] {
        let mut call = pool.try_send(fixture.target(), &get_one(partition, None)).unwrap();
        assert!(call.prompt().await.is_none());
        let reply = fixture.replies.recv().await.unwrap();
        reply.send(Response::Done).await.unwrap();
        reply.finish(outcome.clone().map(|()| Response::Done));
        pool.call(fixture.target(), get(1)).await.unwrap();
        assert!(call.prompt().await.is_none() && matches!(call.next().await, Ok(Some(Response::Done))));
        assert_eq!(call.prompt().await.is_some(), outcome.is_ok());
        assert_eq!(call.next().await.map(|answer| assert!(answer.is_none())), outcome);
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn connections_spread_over_the_io_threads_and_raft_keeps_clear_of_them() {
    let fixture = Fixture::with_threads(8);
    let node = credentials(&fixture.certs, Role::Node);
    assert!(Endpoint::bind(&fixture.address, &node).err().unwrap().message().contains("in use"));
    assert!(Endpoint::bind_with_threads(&fixture.address, &node, 8).err().unwrap().message().contains("in use"));

    // The answers must also find their way back, among the sockets of a peer with another number of threads.
    let peer = Endpoint::bind_with_threads("127.0.0.1:0", &node, 11).unwrap();
    for (at, pool) in Pool::for_each_thread(&peer).iter().enumerate() {
        assert_eq!(serving_thread(pool, &fixture).await, format!("io-{}", at % 8));
        pool.call(fixture.target(), get(300_000)).await.unwrap();
    }
    assert_eq!(serving_thread(&Pool::control(&peer), &fixture).await, std::thread::current().name().unwrap());

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(16).enable_all().build().unwrap();
    let (client, mut threads) = (runtime.enter(), BTreeSet::new());
    let pool = fixture.pool();
    drop(client);
    for number in 0..8 {
        wasmgrid_model::number_thread(number);
        threads.insert(serving_thread(&pool, &fixture).await);
    }
    runtime.shutdown_background();
    assert_eq!(threads, (0..8).map(|number| format!("io-{number}")).collect());
}

#[test]
fn a_get_that_is_cut_short_or_names_no_column_is_refused() {
    let Request::Data(DataRequest::GetOne(mut bytes)) = get_one(3, None) else { panic!("not a get") };
    let whole = OneGet { at: PartitionId::new(GroupId(1), 3), cache: CacheId(1), columns: &[0], key: &[] };
    assert_eq!(OneGet::read(&bytes, &mut Vec::new()), Ok(whole));
    assert!((0..bytes.len()).all(|end| OneGet::read(&bytes[..end], &mut Vec::new()).is_err()));
    bytes[12] = 0;
    assert!(OneGet::read(&bytes, &mut Vec::new()).unwrap_err().message().contains("at least one column"));
}

#[tokio::test]
async fn concurrent_calls_of_every_size_get_their_own_answers() {
    let fixture = Fixture::start();
    let pool = fixture.pool();
    let mut calls = tokio::task::JoinSet::new();
    for bytes in (0..200).chain([40_000, 3 << 20]) {
        let (pool, address) = (pool.clone(), fixture.address.clone());
        calls.spawn(async move {
            let answer = pool.call(Target::seed(&address), get(bytes)).await.unwrap();
            assert!(matches!(answer, Response::Data(DataResponse::Found { rows, .. }) if rows == text_batch(bytes)));
        });
    }
    calls.join_all().await;
}

#[tokio::test]
async fn dropping_a_call_cancels_it_on_either_stream() {
    let mut fixture = Fixture::start();
    let pool = fixture.pool();
    for stream in [StreamChoice::Shared, StreamChoice::Own] {
        let mut call = pool.open(fixture.target(), AdminRequest::Report, stream).await.unwrap();
        let reply = fixture.replies.recv().await.unwrap();
        assert_eq!(reply.role(), Role::Reader);
        reply.send(Response::Done).await.unwrap();
        assert!(matches!(call.next().await, Ok(Some(Response::Done))));
        drop(call);
        tokio::time::timeout(Duration::from_secs(20), reply.cancelled()).await.unwrap();
    }
}

#[tokio::test]
async fn a_connection_gets_more_streams_as_it_uses_them() {
    let mut fixture = Fixture::start();
    let (pool, mut open) = (fixture.pool(), Vec::new());
    for _ in 0..300 {
        let call = pool.open(fixture.target(), AdminRequest::Report, StreamChoice::Own);
        let call = tokio::time::timeout(Duration::from_secs(20), call).await.unwrap().unwrap();
        open.push((call, fixture.replies.recv().await.unwrap()));
    }
    for (mut call, reply) in open {
        reply.finish(Ok(Response::Done));
        assert!(matches!(call.next().await, Ok(Some(Response::Done))));
    }
}

#[tokio::test]
async fn an_abandoned_answer_is_an_error_and_not_an_end() {
    let mut fixture = Fixture::start();
    let mut call = fixture.pool().open(fixture.target(), AdminRequest::Report, StreamChoice::Own).await.unwrap();
    drop(fixture.replies.recv().await);
    assert_eq!(call.next().await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn requests_reach_only_their_node_and_only_at_their_map() {
    let fixture = Fixture::start();
    let pool = fixture.pool();
    assert!(pool.call(Target { node: NodeId(8), ..fixture.target() }, get(1)).await.is_err());
    let ahead = Target { node: NodeId(7), map_index: 5, ..fixture.target() };
    assert!(pool.call(ahead, get(1)).await.unwrap_err().message().contains("behind"));
    fixture.maps.send_replace(Arc::new(ClusterMap { index: 6, ..ClusterMap::default() }));
    pool.call(ahead, get(1)).await.unwrap();
    assert_eq!(pool.newest_index(), 6);
}

#[tokio::test]
async fn the_clock_travels_both_ways_with_a_named_node_and_a_client_cannot_run_it_ahead() {
    let (fixture, stamp) = (Fixture::start(), |map_index, counter| Stamp { map_index, counter });
    let (pool, named) = (fixture.pool(), Target { node: NodeId(7), ..fixture.target() });
    fixture.clock.observe(stamp(2, 5));
    pool.call(fixture.target(), get(1)).await.unwrap();
    pool.call(Target { node: NodeId(8), ..named }, get(1)).await.unwrap_err();
    assert_eq!(pool.logical_clock().now(), Stamp::default());
    pool.call(named, get(1)).await.unwrap();
    assert_eq!(pool.logical_clock().now(), stamp(2, 5));

    fixture.maps.send_replace(Arc::new(ClusterMap { index: 3, ..ClusterMap::default() }));
    pool.logical_clock().observe(stamp(3, 9));
    pool.call(named, get(40_000)).await.unwrap();
    for wild in [stamp(3, u64::MAX), stamp(4, 0)] {
        pool.logical_clock().observe(wild);
        assert!(pool.call(named, get(1)).await.unwrap_err().message().contains("behind"));
    }
    assert_eq!(fixture.clock.now(), stamp(3, 9));
}

#[tokio::test]
async fn a_request_that_does_not_fit_in_memory_is_refused_alone() {
    let fixture = Fixture::start();
    let pool = fixture.pool();
    assert!(pool.call(fixture.target(), get(9 << 20)).await.unwrap_err().message().contains("memory"));
    assert!(pool.call(fixture.target(), get(FRAME_BYTES_MAX)).await.unwrap_err().message().contains("64 MiB"));
    pool.call(fixture.target(), get(1)).await.unwrap();
}

#[tokio::test]
async fn bad_frames_are_named_and_the_node_goes_on() {
    let fixture = Fixture::start();
    let endpoint = fixture.endpoint(Role::Reader);
    let connection = endpoint.connect(&endpoint.stations[0], &fixture.address, Aim::Control).await.unwrap();
    let mut junk = Vec::new();
    Header::bare(Kind::Request, 0).write(&[0xff; 64], &mut Context::default(), &mut junk);
    let oversized = [&u32::MAX.to_le_bytes(), &junk[4..]].concat();
    for (bytes, cause) in
        [(&junk[..], "malformed"), (&junk[..60], "truncated"), (&junk[..6], "truncated"), (&oversized, "limit")]
    {
        let (mut sending, receiving) = connection.open_bi().await.unwrap();
        sending.write_all(bytes).await.unwrap();
        sending.finish().unwrap();
        let mut reader = FrameReader::new(receiving);
        assert_eq!(reader.header().await.unwrap().0.kind, Kind::Failed);
        let error = reader.message(decode::<Error>).await.unwrap().unwrap();
        assert!(error.message().contains(cause), "{error}");
    }
    fixture.pool().call(fixture.target(), get(1)).await.unwrap();
}

#[test]
fn mutated_messages_are_refused_or_sound() {
    let mut refused = 0;
    for seed in 0..20_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = rkyv::util::AlignedVec::<16>::new();
        encode(&get(random.usize(..40)), |encoded| bytes.extend_from_slice(encoded)).unwrap();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
        }
        match decode::<Request>(&bytes) {
            Ok(Request::Data(DataRequest::Get { keys, .. })) if keys.check().is_ok() => {
                assert!((0..keys.len()).all(|row| keys.row(row).len() == keys.columns.len()), "seed {seed}");
            }
            _ => refused += 1,
        }
    }
    assert!(refused > 5000);
}

#[tokio::test]
async fn only_certificates_of_one_authority_connect() {
    let fixture = Fixture::start();
    let stranger = Pool::new(&Endpoint::client(&credentials(&certificates(), Role::Admin)).unwrap());
    let error = stranger.call(fixture.target(), get(1)).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.message().contains("another cluster"), "{error}");

    // One that trusts the node, but that the node has no reason to trust.
    let mut uninvited = credentials(&certificates(), Role::Admin);
    uninvited.authority = credentials(&fixture.certs, Role::Admin).authority;
    assert!(Pool::new(&Endpoint::client(&uninvited).unwrap()).call(fixture.target(), get(1)).await.is_err());

    assert!(issue_certificates(fixture.certs.path()).unwrap().renewed);
    fixture.pool().call(fixture.target(), get(1)).await.unwrap();
    for file in std::fs::read_dir(&fixture.certs).unwrap() {
        let file = file.unwrap();
        let has_key = std::fs::read_to_string(file.path()).unwrap().contains("PRIVATE KEY");
        assert_eq!(has_key, file.file_name() != crate::ROOT_FILE);
        assert!(!has_key || file.metadata().unwrap().permissions().mode() & 0o777 == 0o600);
    }
}

#[tokio::test]
async fn bad_addresses_are_named() {
    let fixture = Fixture::start();
    let listen = |role| Endpoint::bind(&fixture.address, &credentials(&fixture.certs, role)).err().unwrap();
    assert!(listen(Role::Node).message().contains("in use"));
    assert!(Endpoint::bind("127.0.0.1:0", &credentials(&fixture.certs, Role::Admin)).is_err());
    assert!(fixture.pool().call(Target::seed("127.0.0.1"), get(1)).await.unwrap_err().message().contains("HOST:PORT"));

    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    assert!(fixture.pool().call(Target::seed(&address), get(1)).await.unwrap_err().message().contains(&address));
    let by_name = fixture.address.replace("127.0.0.1", "localhost");
    fixture.pool().call(Target::seed(&by_name), get(1)).await.unwrap();
}

#[tokio::test]
async fn a_panic_fails_its_own_request_only() {
    let fixture = Fixture::start();
    let pool = fixture.pool();
    let (failed, served) =
        tokio::join!(pool.call(fixture.target(), AdminRequest::Init), pool.call(fixture.target(), get(1)));
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    served.unwrap();
}

#[tokio::test]
async fn a_name_lookup_has_a_time_limit_and_an_error_of_its_own() {
    let fixture = Fixture::start();
    let (endpoint, node) = (fixture.endpoint(Role::Reader), fixture.address.parse().unwrap());
    let taking = async |seconds| {
        tokio::time::pause();
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        tokio::time::resume();
        Ok(std::iter::once(node))
    };
    endpoint.connect_after(&endpoint.stations[0], "grid:7401", Aim::Control, taking(6)).await.unwrap();
    let error = endpoint.connect_after(&endpoint.stations[0], "grid:7401", Aim::Control, taking(60)).await.unwrap_err();
    assert!(error.message().starts_with("cannot resolve grid:7401: no name server answered"), "{error}");
}
