//! Every kind of request under every role.

use wasmgrid_client::{Batch, CacheSpec, Column, Role, Type};
use wasmgrid_model::{
    CacheId, Change, ChangeKind, GroupId, NodeId, PackedRow, PartitionId, Stamp, TransactionId, Trigger, WriteId,
};
use wasmgrid_net::message::*;
use wasmgrid_net::{StreamChoice, Target};

use super::*;

/// Each request with the least role that may send it. They name nothing that exists, so those allowed do no harm.
fn requests() -> Vec<(Role, Request)> {
    let (cache, group, node, id) = (CacheId(999), GroupId(999), NodeId(999), CallId(999));
    let (at, write) = (PartitionId::new(group, 0), || WriteId::Auto { caller: 1, stamp: 1 });
    let (joining, room) = (|| Joining { at, epoch: 1, node }, Room { memory_bytes: 0, disk_bytes: 0, delete_bytes: 0 });
    let (module, none, as_of) = (ModuleHash([9; 32]), String::new, AsOf::Now);
    let call = || JobCall {
        id,
        module,
        origin: Origin::Caller,
        job: none(),
        group,
        args: Vec::new(),
        timeout_micros: 1000,
        memory_bytes: 1 << 20,
        as_of,
        rows: wasmgrid_net::message::RowsTo::Nobody,
    };
    let jobs = |write: &dyn Fn() -> Option<WriteId>| {
        [
            JobRequest::Run { call: call(), partition: 0, key: None, write: write(), finish: false },
            JobRequest::Cover { call: call(), partitions: vec![0], each: true, write: write(), reduce: false },
            JobRequest::Coordinate { call: call(), each: true, write: write(), list_nodes: false },
        ]
        .map(Request::from)
    };
    let terms = SqlTerms {
        id,
        parameters: Vec::new(),
        memory_bytes: 1 << 20,
        now_micros: 0,
        plan: Vec::new(),
        coordinator: node,
        lanes: 1,
        nodes: Vec::new(),
        replicated: Vec::new(),
        checks_writes: true,
        as_of,
    };
    let query = SqlQuery {
        text: none(),
        parameters: Vec::new(),
        timeout_micros: 1000,
        memory_bytes: 1 << 20,
        assume_large: false,
        within: None,
        write: None,
        as_of,
        wants_one_answer: false,
    };

    let watched = Watched { cache, generation: 0, columns: None, filter: None };

    let reader: [Request; 15] = [
        FeedRequest::Newest { watched, partitions: vec![0] }.into(),
        Hold::FromNow.into(),
        DataRequest::Get { cache, columns: vec![0], keys: Batch::default(), as_of }.into(),
        ScanRequest::Rows { caches: vec![(cache, vec![0])], filter: None, partitions: vec![0], as_of }.into(),
        ScanRequest::Len { cache, partitions: vec![0], as_of }.into(),
        ScanRequest::Verify { child: cache, column: 0, parent: cache, partitions: vec![0], as_of }.into(),
        ScanRequest::Lacking { cache, values: Vec::new(), as_of }.into(),
        OneGet::pack(at, cache, &[0], std::iter::empty()),
        AdminRequest::Map { known: 0 }.into(),
        AdminRequest::Report.into(),
        AdminRequest::Copies(None).into(),
        JobRequest::Describe(module).into(),
        JobRequest::Module(Vec::new()).into(),
        JobRequest::List.into(),
        SqlRequest::Query(query).into(),
    ];
    let change = Change { cache, kind: ChangeKind::Put, columns: Vec::new(), rows: Batch::default() };
    let writer: [Request; 5] = [
        DataRequest::WriteIf { id: write(), row: PackedRow::of(&change), guard: wasmgrid_model::Guard::Absent }.into(),
        AdminRequest::Identities(cache, 0, 1).into(),
        DataRequest::WriteOne { id: write(), row: PackedRow::of(&change) }.into(),
        DataRequest::Write { id: write(), partition: 0, change }.into(),
        JobRequest::Cancel(id).into(),
    ];
    let admin = [
        AdminRequest::Init,
        AdminRequest::CreateCache(CacheSpec::default().into()),
        AdminRequest::DropCache(cache),
        AdminRequest::Define(1, vec![wasmgrid_model::Definition::AlterCache(cache, Alteration::AddIndex(none()))]),
        AdminRequest::Restore(1, wasmgrid_model::RestoreStep::Abandon),
        AdminRequest::Recover(group),
        AdminRequest::RemoveNode(node),
    ];
    let peer: [Request; 14] = [
        SqlRequest::Join(terms.clone()).into(),
        SqlRequest::Read { query: id, stage: 0, queue: 0, terms: Some(terms) }.into(),
        SqlRequest::Work(id).into(),
        PeerRequest::Hello.into(),
        PeerRequest::Found.into(),
        PeerRequest::Raft(none()).into(),
        PeerRequest::Propose { command: none(), forward: false }.into(),
        PeerRequest::Renew(wasmgrid_net::message::Renewal {
            node,
            room,
            clock: ClockReading { own: 0, running: None, floor: 0 },
            is_urgent: true,
            tight_known: (0, 0),
        })
        .into(),
        PeerRequest::Ping.into(),
        PeerRequest::Replicate(Vec::new()).into(),
        PeerRequest::Fetch(vec![joining()]).into(),
        PeerRequest::Follow(vec![(joining(), 0)]).into(),
        PeerRequest::Compare { copies: Vec::new(), spare_bytes: 0 }.into(),
        PeerRequest::CommitPoint(at, Stamp::default(), 0).into(),
    ];
    let trigger = Trigger { id: 0, name: none(), cache, deployment: 999, function: none(), writes: Vec::new() };
    let modules = [
        (Role::Admin, JobRequest::Trial(trigger)),
        (Role::Reader, JobRequest::Source(module)),
        (Role::Admin, JobRequest::Keep(module)),
    ];
    let needing = |role| move |request| (role, request);
    let mut all: Vec<_> = reader.into_iter().chain(jobs(&|| None)).map(needing(Role::Reader)).collect();
    all.extend(writer.into_iter().chain(jobs(&|| Some(write()))).map(needing(Role::Writer)));
    let (ticket, attempt) = (Ticket { epoch: 0, turn: 0 }, TransactionId::new(0, 0));
    let (share, acting) =
        (|| Share { ticket, changes: Vec::new() }, |act| Request::from(TransactionRequest { id: attempt, at, act }));
    let commit = Act::Commit { write: write(), own: share(), others: Vec::new() };
    let acts = [Act::Step(Step::default()), Act::Keep(vec![at]), Act::Release(None), commit];
    let over = JobRequest::RunOver { call: call(), keys: Column::new(Type::Int), write: write(), finish: false };
    all.extend(acts.map(acting).into_iter().chain([over.into()]).map(needing(Role::Writer)));
    all.extend(
        [Act::Prepare { home: at, share: share() }, Act::Finish(None), Act::Ask, Act::Waits, Act::Deadlocked]
            .map(acting)
            .map(needing(Role::Node)),
    );
    all.extend(admin.map(Request::from).map(needing(Role::Admin)));
    all.extend(modules.map(|(role, request)| (role, Request::from(request))));
    all.extend(peer.map(needing(Role::Node)));
    all
}

#[tokio::test]
async fn each_role_may_send_its_requests_and_no_others() {
    let cluster = TestCluster::start(1).await;
    let notes = fill(&cluster.grid(), notes_config()).await;
    for role in [Role::Reader, Role::Writer, Role::Admin, Role::Node] {
        let grid = cluster.connect(role).await;
        let map = grid.map();
        let member = map.member_named("n1").unwrap();
        for (needed, request) in requests() {
            let what = format!("{request:?} as {role}");
            let mut call = grid
                .router()
                .pool()
                .open(Target::member(member, map.index), request, StreamChoice::Shared)
                .await
                .unwrap();
            let answer = tokio::time::timeout(PATIENCE, call.next()).await.expect(&what);
            let refusals = [Role::Writer, Role::Admin, Role::Node].map(|higher| role.require(higher).err());
            let for_its_role = answer.err().filter(|error| refusals.contains(&Some(error.clone())));
            assert_eq!(for_its_role, role.require(needed).err(), "{what}");
        }
    }
    assert_whole(&notes).await;
}
