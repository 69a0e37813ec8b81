//! The client against stand-ins for nodes, whose every answer the test chooses.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use wasmgrid_model::*;
use wasmgrid_net::message::{AdminRequest, AdminResponse, DataRequest, DataResponse, Request};
use wasmgrid_net::{Credentials, Endpoint, Handler, Reply, Role, Server, issue_certificates};
use wasmgrid_record::{Batch, Type, Value, ValueRef};
use wasmgrid_routing::{Attempt, Piece, Policy};

use crate::{Grid, UntypedCache};

const GROUP: GroupId = GroupId(1);
const PARTITIONS: u32 = 6;
const CLUSTER_TIME: u64 = 7_000_000_000;

/// Answers requests for the map, and hands the others to the test.
struct StandIn {
    node: NodeId,
    maps: watch::Receiver<Arc<ClusterMap>>,
    asked: Arc<AtomicUsize>,
    requests: mpsc::UnboundedSender<(NodeId, Request, Reply)>,
}

impl Handler for StandIn {
    fn handle(&self, request: Request, reply: Reply) {
        match request {
            Request::Admin(admin) if let AdminRequest::Map { known } = *admin => {
                self.asked.fetch_add(1, Relaxed);
                let map = ClusterMap::clone(&self.maps.borrow());
                let (cluster, map) =
                    (map.cluster, (map.index > known).then(|| wasmgrid_model::MapUpdate::Whole(Box::new(map))));
                reply.finish(Ok(AdminResponse::Map { cluster, map, leased: true, time: CLUSTER_TIME }));
            }
            request => drop(self.requests.send((self.node, request, reply))),
        }
    }
}

/// Nodes 1 to 3, and one cache whose partition `n` is led by node `n % 3 + 1`.
struct Stage {
    grid: Grid,
    cache: UntypedCache,
    maps: watch::Sender<Arc<ClusterMap>>,
    asked: Arc<AtomicUsize>,
    requests: mpsc::UnboundedReceiver<(NodeId, Request, Reply)>,
}

struct Write {
    node: NodeId,
    id: WriteId,
    reply: Reply,
}

impl Stage {
    async fn start() -> Self {
        let certs = tempfile::tempdir().unwrap();
        issue_certificates(certs.path()).unwrap();
        let credentials = |role: Role| Credentials::from_file(certs.path().join(format!("{role}.pem"))).unwrap();
        let (maps, asked) = (watch::Sender::default(), Arc::<AtomicUsize>::default());
        let (sender, requests) = mpsc::unbounded_channel();
        let mut map = ClusterMap { cluster: 1, index: 1, ..ClusterMap::default() };
        for node in (1..=3).map(NodeId) {
            let endpoint = Endpoint::bind("127.0.0.1:0", &credentials(Role::Node)).unwrap();
            let (name, address) = (format!("n{node}"), endpoint.local_address().to_string());
            map.members.insert(node, Member { id: node, name, address, incarnation: 1, up: true, ..Member::default() });
            let handler = StandIn { node, maps: maps.subscribe(), asked: asked.clone(), requests: sender.clone() };
            let server =
                Server { node, maps: maps.subscribe(), memory: Memory::unlimited(), handler: Arc::new(handler) };
            tokio::spawn(server.run(endpoint));
        }
        add_cache(&mut map);
        let seeds: Vec<String> = map.members.values().map(|member| member.address.clone()).collect();
        maps.send_replace(Arc::new(map));
        let grid = Grid::connect(seeds, credentials(Role::Admin)).await.unwrap().with_timeout(Duration::from_secs(60));
        Self { cache: grid.untyped("ids").await.unwrap(), grid, maps, asked, requests }
    }

    fn change(&self, change: impl FnOnce(&mut ClusterMap)) {
        self.maps.send_modify(|map| {
            let map = Arc::make_mut(map);
            map.index += 1;
            change(map);
        });
    }

    fn fail_over(&self, from: NodeId) {
        self.change(|map| {
            map.members.get_mut(&from).unwrap().up = false;
            let group = Arc::make_mut(map.groups.get_mut(&GROUP).unwrap());
            group.partitions.iter_mut().for_each(|owners| owners.in_sync.retain(|&node| node != from));
        });
    }

    fn put(&self, ids: impl IntoIterator<Item = i64>) -> tokio::task::JoinHandle<Result<u64>> {
        let (cache, mut rows) = (self.cache.clone(), Batch::new([Type::Int]));
        ids.into_iter().for_each(|id| rows.columns[0].push(ValueRef::Int(id)).unwrap());
        tokio::spawn(async move { cache.write(ChangeKind::Put, &[0], rows).await })
    }

    async fn write(&mut self) -> Write {
        let Some((node, Request::Data(DataRequest::WriteOne { id, .. }), reply)) = self.requests.recv().await else {
            panic!("not a write");
        };
        Write { node, id, reply }
    }
}

impl Write {
    fn answer(self, outcome: Result<u64>) {
        self.reply.finish(outcome.map(DataResponse::Written));
    }

    fn stamp(&self) -> (u64, u64) {
        let WriteId::Auto { caller, stamp } = self.id else { panic!("a chosen id") };
        (caller, stamp)
    }
}

fn add_cache(map: &mut ClusterMap) {
    let owners = |number: u32| {
        let in_sync: Vec<_> = (0..3).map(|step| NodeId(u64::from(number + step) % 3 + 1)).collect();
        Assignment { epoch: 1, wanted: in_sync.clone(), in_sync, emptied: 0 }
    };
    let (name, partitions) = ("ids".to_owned(), (0..PARTITIONS).map(owners).collect());
    let schema = Schema::new(&[ColumnDef::new("id", Type::Int)], &["id".into()], None).unwrap();
    let cache = CacheDef::new(CacheId(1), GROUP, name.clone(), schema);
    let group = Group { id: GROUP, name, replicated: false, backups: 2, memory_only: true, label: None, partitions };
    map.caches.insert(Arc::new(cache));
    map.groups.insert(GROUP, Arc::new(group));
}

#[tokio::test]
async fn a_silent_primary_is_left_once_the_map_says_so_and_the_write_keeps_its_id() {
    let mut stage = Stage::start().await;
    let put = stage.put([47]);
    let first = stage.write().await;
    assert!((CLUSTER_TIME..CLUSTER_TIME + 60_000_000).contains(&first.stamp().1));
    stage.fail_over(first.node);

    let second = stage.write().await;
    assert_eq!((&second.id, second.node == first.node), (&first.id, false));
    second.answer(Ok(1));
    assert_eq!(put.await.unwrap(), Ok(1));

    // The first attempt may still arrive, so its caller is not used again.
    let _put = stage.put([47]);
    assert_ne!(stage.write().await.stamp().0, first.stamp().0);
}

#[tokio::test]
async fn a_refusal_after_a_silence_is_of_unknown_outcome() {
    let mut stage = Stage::start().await;
    let put = stage.put([47]);
    drop(stage.write().await);
    stage.write().await.answer(Err(Error::refused("out of memory")));
    let error = put.await.unwrap().unwrap_err();
    assert_eq!((error.kind(), error.message().contains("out of memory")), (ErrorKind::OutcomeUnknown, true));
}

#[tokio::test]
async fn a_stamp_that_is_refused_is_replaced_and_then_rises() {
    let mut stage = Stage::start().await;
    let (put, later) = (stage.put([47]), 2 * CLUSTER_TIME);
    stage.write().await.answer(Err(Error::unavailable("too old").with_retry(Retry::Restamp(later))));
    let second = stage.write().await;
    let (caller, stamp) = second.stamp();
    second.answer(Ok(1));
    assert_eq!((put.await.unwrap(), stamp), (Ok(1), later));

    let _put = stage.put([47]);
    let next = stage.write().await.stamp();
    assert!(next.0 == caller && next.1 > stamp);
}

#[tokio::test]
async fn slow_callers_share_their_polls_and_an_idle_client_makes_none() {
    let mut stage = Stage::start().await;
    let (start, puts) = (tokio::time::Instant::now(), (0..200).map(|id| stage.put([id])).collect::<Vec<_>>());
    let mut writes = Vec::new();
    while writes.len() < puts.len() {
        writes.push(stage.write().await);
    }
    let before = stage.asked.load(Relaxed);
    while stage.asked.load(Relaxed) < before + 6 {
        sleep(Duration::from_millis(20)).await;
    }
    writes.into_iter().for_each(|write| write.answer(Ok(1)));
    futures::future::try_join_all(puts).await.unwrap();
    sleep(Duration::from_millis(300)).await;

    let asked = stage.asked.load(Relaxed);
    assert!(asked - before <= 3 * (start.elapsed().as_millis() as usize / 100), "{} polls", asked - before);
    sleep(Duration::from_millis(400)).await;
    assert_eq!(stage.asked.load(Relaxed), asked);
}

#[tokio::test]
async fn a_request_gives_up_with_its_partition_and_the_node() {
    let stage = Stage::start().await;
    let (cache, key) = (stage.cache.with_timeout(Duration::from_millis(300)), [Value::Int(47)]);
    let (owners, error) = (cache.locate(&key).unwrap(), cache.get(&key, &[0]).await.unwrap_err());
    let cause = format!("partition {} of `ids`: node {} at ", owners.partition(), owners.primary().unwrap());
    assert!(error.kind() == ErrorKind::Unavailable && error.message().contains(&cause), "{error:?}");
    assert_eq!(cache.delete(&key).await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[tokio::test]
async fn another_cluster_at_the_same_addresses_is_an_error() {
    let mut stage = Stage::start().await;
    stage.change(|map| map.cluster = 2);
    assert!(stage.grid.refresh().await.unwrap_err().message().contains("another cluster"));
    let put = stage.put([47]);
    stage.write().await.answer(Err(Error::transient("another node listens here")));
    assert_eq!(put.await.unwrap().unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(stage.grid.map().cluster, 1);
}

#[tokio::test]
async fn a_fan_out_covers_each_partition_once_whatever_its_legs_do() {
    let stage = Stage::start().await;
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..20 {
        let mut random = random.fork();
        let leg = move |_: Attempt, partitions: Vec<u32>| {
            let piece = |number| match random.u8(..8) {
                0 => Some(Ok(Piece::Failed(vec![number], Error::transient("moved")))),
                1 => Some(Err(Error::unanswered("lost"))),
                2 => None,
                _ => Some(Ok(Piece::Whole(vec![number], number))),
            };
            stream::iter(partitions.into_iter().filter_map(piece).collect::<Vec<_>>())
        };
        let mut covered: Vec<u32> =
            stage.grid.router.fan_out(GROUP, 0..PARTITIONS, Policy::READ, leg).try_collect().await.unwrap();
        covered.sort_unstable();
        assert_eq!(covered, [0, 1, 2, 3, 4, 5]);
    }
}

#[tokio::test]
async fn a_fan_out_neither_repeats_a_begun_partition_nor_takes_one_twice() {
    let stage = Stage::start().await;
    let run = |pieces: fn() -> Vec<Result<Piece<()>>>| {
        stage.grid.router.fan_out(GROUP, [0, 3], Policy::READ, move |_, _| stream::iter(pieces())).collect::<Vec<_>>()
    };
    let cut = run(|| vec![Ok(Piece::Whole(vec![0], ())), Ok(Piece::Part(3, ())), Err(Error::unanswered("lost"))]).await;
    assert!(
        matches!(&cut[..], [Ok(()), Ok(()), Err(error)] if error.message().contains("partition 3 of `ids`")),
        "{cut:?}"
    );
    let twice = run(|| vec![Ok(Piece::Whole(vec![0], ())), Ok(Piece::Whole(vec![0, 3], ()))]).await;
    assert!(matches!(&twice[..], [Ok(()), Err(_)]), "{twice:?}");
}
