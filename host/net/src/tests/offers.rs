//! Two nodes that call each other, and come to share a connection.

use super::*;

/// One of the two.
struct Side {
    id: NodeId,
    address: String,
    endpoint: Endpoint,
    pool: Pool,
    replies: mpsc::UnboundedReceiver<Reply>,
    _maps: watch::Sender<Arc<ClusterMap>>,
}

impl Side {
    /// The first has the lower id.
    fn pair(threads: usize) -> [Self; 2] {
        let node = credentials(&certificates(), Role::Node);
        [NodeId(7), NodeId(8)].map(|id| {
            let endpoint = Endpoint::bind_with_threads("127.0.0.1:0", &node, threads).unwrap();
            let ((sender, replies), maps) = (mpsc::unbounded_channel(), watch::Sender::default());
            let server = Server {
                node: id,
                maps: maps.subscribe(),
                memory: Memory::unlimited(),
                handler: Arc::new(Echo(sender)),
            };
            tokio::spawn(server.run(endpoint.clone()));
            let pool = Pool::for_each_thread(&endpoint).pop().unwrap();
            Self { id, address: endpoint.local_address().to_string(), endpoint, pool, replies, _maps: maps }
        })
    }

    fn target(&self) -> Target<'_> {
        Target { node: self.id, ..Target::seed(&self.address) }
    }

    async fn call(&self, other: &Self, bytes: usize) {
        let answer = self.pool.call(other.target(), get(bytes)).await.unwrap();
        assert!(matches!(answer, Response::Data(DataResponse::Found { rows, .. }) if rows == text_batch(bytes)));
    }

    /// A call that stays under way until the other side finishes it.
    async fn begin(&self, other: &mut Self) -> (Responses, Reply) {
        let call = self.pool.open(other.target(), AdminRequest::Report, StreamChoice::Shared).await.unwrap();
        (call, other.replies.recv().await.unwrap())
    }

    fn connections(&self) -> usize {
        self.endpoint.stations.iter().map(|station| station.quic.open_connections()).sum()
    }
}

/// Repeats `step` until each side has this many connections.
async fn settle(sides: &[Side; 2], connections: usize, step: impl AsyncFn()) {
    for _ in 0..2000 {
        step().await;
        if sides.iter().all(|side| side.connections() == connections) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("they have {:?} connections, not {connections}", sides.each_ref().map(Side::connections));
}

async fn share(sides @ [low, high]: &[Side; 2]) {
    settle(sides, 1, async || _ = tokio::join!(low.call(high, 10), high.call(low, 20))).await;
}

async fn finish((mut call, reply): (Responses, Reply)) {
    assert_eq!(reply.role(), Role::Node);
    reply.finish(Ok(Response::Done));
    assert!(matches!(call.next().await, Ok(Some(Response::Done))));
}

#[tokio::test]
async fn calls_of_every_size_go_both_ways_over_one_connection() {
    for threads in [1, 3] {
        let sides @ [low, high] = &Side::pair(threads);
        share(sides).await;
        for bytes in [0, 40_000, 3 << 20] {
            tokio::join!(low.call(high, bytes), high.call(low, bytes));
        }
        assert_eq!([low.connections(), high.connections()], [1, 1]);
    }
}

#[tokio::test]
async fn an_offer_waits_for_the_calls_under_way_and_for_a_sign_of_life() {
    let mut sides = Side::pair(1);
    let [low, high] = &mut sides;
    let held = high.begin(low).await;
    for _ in 0..20 {
        low.call(high, 1).await;
        high.call(low, 1).await;
    }
    let (offers, from) = (&high.endpoint.stations[0].offers, low.endpoint.local_address());
    offers.doubt(from);
    assert!(offers.take(from).is_none());
    low.call(high, 1).await;
    assert!(offers.take(from).is_some());
    finish(held).await;
}

#[tokio::test]
async fn either_side_gives_up_a_shared_connection_without_failing_the_other() {
    for leaver in 0..2 {
        let mut sides = Side::pair(1);
        share(&sides).await;
        let [leaving, staying] = sides.get_disjoint_mut([leaver, 1 - leaver]).unwrap();
        let held = staying.begin(leaving).await;
        leaving.pool.reset(&staying.address);
        staying.call(leaving, 1).await;
        finish(held).await;

        staying.pool.reset(&leaving.address);
        settle(&sides, 0, async || ()).await;
        share(&sides).await;
    }
}
