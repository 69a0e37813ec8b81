//! A query sees all its caches, on all its nodes, at one moment.

use wasmgrid_client::{ChangeKind, Role};

use super::*;

#[tokio::test]
async fn a_query_sees_a_chain_of_puts_without_a_gap_and_a_snapshot_sees_none_of_it() {
    let cluster = TestCluster::start(3).await;
    let (grid, reader) = (cluster.grid(), cluster.connect(Role::Reader).await);
    let specs = [spec("spread", "id int, link int", "id"), replicated(spec("copied", "id int, link int", "id"))];
    let spread = fill(&grid, &specs[0], (0..10).map(|id| format!("{id},0"))).await;
    let copied = fill(&grid, &specs[1], ["0,0"]).await;
    let snapshot = reader.snapshot().await.unwrap();
    // Each link goes to the replicated cache, and then to the ten rows in order.
    let write = async {
        for link in 1.. {
            for (cache, id) in [(&copied, 0)].into_iter().chain((0..10).map(|id| (&spread, id))) {
                cache.write(ChangeKind::Put, &[0, 1], batch(&specs[0], [format!("{id},{link}")])).await.unwrap();
            }
        }
    };
    let all = "select c.link - min(s.link) in (0, 1) and max(s.link) <= c.link from spread s, copied c group by c.link";
    let ordered = "select count(*) = 0 from spread a, spread b where a.id < b.id and a.link < b.link";
    let by_key = "select c.link - s.link in (0, 1) from spread s, copied c where s.id = 9";
    let read = async |text: &str| {
        for _ in 0..60 {
            assert_eq!(answer(reader.sql(text)).await, ["true"], "{text}");
        }
    };
    tokio::select! {
        () = write => {}
        _ = futures::future::join_all([all, ordered, by_key].map(read)) => {}
    }
    let links = "select sum(s.link + c.link) > 0 from spread s, copied c";
    for text in [links, &format!("{links} where s.id = 0")] {
        assert_eq!([answer(reader.sql(text)).await, answer(snapshot.sql(text)).await], [["true"], ["false"]]);
    }
}
