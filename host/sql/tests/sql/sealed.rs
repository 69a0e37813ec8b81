//! Queries over sealed rows, whose codes and order the operators use, against one process.

use std::collections::BTreeMap;

use fastrand::Rng;
use wasmgrid_client::{CacheSpec, ChangeKind, Grid, Value};
use wasmgrid_node::testing::TestCluster;

use crate::oracle::Oracle;
use crate::{answer, batch, colocated, eventually, fill, replicated, spec};

const OWNERS: i64 = 3000;
const QUERIES: [&str; 16] = [
    "select a.name, b.name, count(*), sum(price) from items join owners on owner = id
     join kinds a on a.code = region join kinds b on b.code = kind group by 1, 2",
    "select region, kind, count(note), max(kind), count(distinct note) from items join owners on owner = id group by 1, 2",
    "select region, kind, count(*) from owners left join items on owner = id and price > 40 group by 1, 2",
    "select region, note, count(*) from (select * from owners where id % 7 = 0) o full join items on owner = id group by 1, 2",
    "select name, count(*) from items left join kinds on code = kind and name > note group by 1",
    "select kind, count(*) from items where kind not in (select code from kinds where name < 'name 3') group by 1",
    "select kind, count(*) from items join kinds on code is not distinct from kind group by 1",
    "select region, count(*) from owners where not exists (select 1 from items where owner = id and kind = 'k1') group by 1",
    "select a.kind, b.kind, count(*) from items a join items b on a.owner = b.owner and a.item < b.item group by 1, 2",
    "select lines, count(*), sum(total) from (select count(*) as lines, sum(price) as total from items group by owner) t group by 1",
    "select upper(kind), owner % 3, count(*) from items where kind || 'x' <> 'k2x' group by 1, 2",
    "select * from items where price between 10 and 11.5 and kind <> 'k0' and note like 'w%' and owner >= 1500",
    "select count(*), min(note) from items where kind in ('k1', 'k4', 'none') and note like '%dw%' and price is not null",
    "select note, count(*) from items where kind is null and note like '%d' and price not in (1.25, 2.25) group by 1",
    "select count(*) from items where price > 1000",
    "select owner, item, kind, region from items join owners on owner = id order by price, 1, 2 limit 30",
];

#[tokio::test]
async fn answers_are_the_same_in_every_state_of_the_store() {
    let (cluster, oracle, mut random) = (TestCluster::start(3).await, Oracle::new(), Rng::with_seed(1));
    let grid = cluster.grid();
    let owners = CacheSpec { partitions: Some(3), ..spec("owners", "id int, region text", "id") };
    let items = spec("items", "owner int, item int, kind text, note text, price decimal(9,2)", "owner,item");
    let (items, kinds) = (colocated(items, "owners"), replicated(spec("kinds", "code text, name text", "code")));
    let ids: Vec<i64> = (0..OWNERS).filter(|_| random.u8(..9) > 0).collect();
    for (spec, lines) in [
        (&owners, ids.iter().map(|id| format!("{id},{}", code(&mut random))).collect::<Vec<_>>()),
        (&kinds, (0..5).map(|at| format!("k{at},name {at} of a kind")).collect()),
    ] {
        oracle.put(spec, [batch(spec, &lines)]);
        fill(&grid, spec, lines).await;
    }
    let (cache, mut rows) = (grid.create_untyped(&items).await.unwrap(), BTreeMap::new());
    // The last writes are too few to be sealed, and leave dead rows among the sealed ones.
    for (count, settles) in [(9000, true), (60, false)] {
        let written: BTreeMap<_, _> = (0..count).map(|_| item(&mut random)).collect();
        cache.write(ChangeKind::Put, &cache.schema().all(), batch(&items, written.values())).await.unwrap();
        rows.extend(written);
        let ((owner, item), _) = rows.pop_first().unwrap();
        assert!(cache.delete(&[Value::Int(owner), Value::Int(item)]).await.unwrap());
        oracle.put(&items, [batch(&items, rows.values())]);
        if settles {
            eventually("sealed rows are skipped", async || rows_read(&grid, "price > 1000").await == 0).await;
        }
        for (text, large) in QUERIES.iter().flat_map(|text| [(text, false), (text, true)]) {
            let rows = grid.sql(*text).assume_large(large).fetch().await.unwrap();
            oracle.check(text, &rows).await.unwrap_or_else(|fault| panic!("{fault}\nlarge {large}: {text}"));
        }
    }
    assert!(answer(grid.sql(format!("explain {}", QUERIES[0]))).await.concat().contains("For each partition"));
}

async fn rows_read(grid: &Grid, filter: &str) -> u64 {
    let lines = answer(grid.sql(format!("explain analyze select item from items where {filter}"))).await;
    lines.iter().find_map(|line| line.strip_prefix("Rows read: ")?.parse().ok()).unwrap()
}

/// A code that `kinds` may lack, or null.
fn code(random: &mut Rng) -> String {
    if random.u8(..8) == 0 { String::new() } else { format!("k{}", random.u8(..7)) }
}

/// Only a few owners have notes that are too long to stay coded.
fn item(random: &mut Rng) -> ((i64, i64), String) {
    let (owner, item) = (random.i64(0..OWNERS), random.i64(0..6));
    let note = "word".repeat(if owner == 7 { 30 } else { random.usize(..6) });
    let price = if random.u8(..9) == 0 { String::new() } else { format!("{}.25", random.u8(..80)) };
    ((owner, item), format!("{owner},{item},{},{note},{price}", code(random)))
}
