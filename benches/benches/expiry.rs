//! Conditional writes, expiry and eviction, each beside its target, from a client on one thread to three nodes.
//!
//! It prints its figures, in under a minute. Name `conditions`, `expiry`, `hits` or `gets` to run only those parts.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant, SystemTime};

use futures::{StreamExt, stream};
use tokio::time::sleep;
use wasmgrid_benches::binary;
use wasmgrid_client::{Cache, CacheConfig, Condition, Grid, Record, Result, Timestamp};
use wasmgrid_local::LocalCluster;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CALLERS: [usize; 2] = [1, 64];
const ROWS: i64 = 100_000;
/// Requests that are compared take turns, so that all meet the same noise.
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(100);
const BODY_BYTES: usize = 80;
/// As eviction counts it: an int, a timestamp, an int, and text with its length.
const ROW_BYTES: u64 = 3 * 8 + 4 + BODY_BYTES as u64;

#[derive(Record)]
struct Row {
    #[key]
    id: i64,
    version: i64,
    ends: Timestamp,
    body: String,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let named: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let wanted = |part: &str| named.is_empty() || named.iter().any(|name| name == part);
    let cluster = LocalCluster::start(binary(), 3).await?;
    let grid = cluster.grid();
    if wanted("expiry") {
        mass_expiry(grid).await?;
    }
    if wanted("conditions") {
        conditions(grid).await?;
    }
    if wanted("hits") {
        hit_rate(grid).await?;
    }
    if wanted("gets") {
        gets(grid).await?;
    }
    Ok(())
}

fn row(id: i64, ends: Timestamp) -> Row {
    Row { id, version: 0, ends, body: format!("{:0BODY_BYTES$x}", fastrand::u128(..)) }
}

fn after(time: Duration) -> Timestamp {
    let micros = (SystemTime::UNIX_EPOCH.elapsed().expect("it is after 1970") + time).as_micros();
    Timestamp::from_micros(micros as i64).expect("it is before 9999")
}

fn tomorrow() -> Timestamp {
    after(Duration::from_secs(86_400))
}

async fn load(cache: &Cache<Row>, rows: impl Iterator<Item = Row>) -> Result<()> {
    let mut loader = cache.loader();
    for row in rows {
        loader.put(&row).await?;
    }
    loader.finish().await.map(drop)
}

async fn filled(grid: &Grid, config: CacheConfig) -> Result<Cache<Row>> {
    let (cache, ends) = (grid.create(config.memory_only().backups(1)).await?, tomorrow());
    load(&cache, (0..ROWS).map(|id| row(id, ends))).await?;
    Ok(cache)
}

/// The median rate of each of `N` kinds of request, which `request` is given with a key.
async fn rates<const N: usize>(callers: usize, request: impl AsyncFn(usize, i64)) -> [f64; N] {
    let mut rounds = [[0.0; ROUNDS]; N];
    for round in 0..ROUNDS {
        for (kind, rates) in rounds.iter_mut().enumerate() {
            let start = Instant::now();
            let keys = std::iter::from_fn(|| (start.elapsed() < ROUND_TIME).then(|| fastrand::i64(0..ROWS)));
            let count = stream::iter(keys).map(|id| request(kind, id)).buffer_unordered(callers).count().await;
            rates[round] = count as f64 / start.elapsed().as_secs_f64();
        }
    }
    rounds.map(|mut rates| *rates.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1)
}

async fn conditions(grid: &Grid) -> Result<()> {
    let (cache, ends) = (filled(grid, CacheConfig::new("docs")).await?, tomorrow());
    let (holds, fails) = (Condition::equals("ends", ends), Condition::absent());
    load(&cache, (0..ROWS).map(|id| row(id, ends))).await?;
    sleep(Duration::from_millis(500)).await;
    for callers in CALLERS {
        let write = async |kind, id| match kind {
            0 => cache.put(&row(id, ends)).await.unwrap(),
            1 => assert!(cache.put_if(&row(id, ends), &holds).await.unwrap().is_applied()),
            2 => assert!(!cache.put_if(&row(id, ends), &fails).await.unwrap().is_applied()),
            _ => assert!(cache.add(id, "version", 1i64).await.unwrap() > 0),
        };
        let [put, held, failed, add] = rates(callers, write).await;
        let [held, failed, add] = [held, failed, add].map(|rate| put / rate);
        println!(
            "{callers} at once: {put:.0} puts a second; a condition that holds costs {held:.2} puts, one that fails \
             {failed:.2}, and an add {add:.2} (target: about 1)"
        );
    }
    grid.drop_cache("docs").await
}

/// Of one caller who gets rows that do not expire, one after another.
async fn p99_of_gets(cache: &Cache<Row>, mut goes_on: impl AsyncFnMut() -> bool) -> Result<Duration> {
    const GETS_PER_LOOK: usize = 2000;
    let mut times = Vec::new();
    while goes_on().await {
        for _ in 0..GETS_PER_LOOK {
            let start = Instant::now();
            assert!(cache.get(fastrand::i64(0..ROWS)).await?.is_some());
            times.push(start.elapsed());
        }
    }
    times.sort_unstable();
    println!(
        "  {} gets: median {:.1?}, 99.9th percentile {:.1?}",
        times.len(),
        times[times.len() / 2],
        times[times.len() * 999 / 1000]
    );
    Ok(times[times.len() * 99 / 100])
}

async fn mass_expiry(grid: &Grid) -> Result<()> {
    const EXPIRING: i64 = 1_000_000;
    const CALM: Duration = Duration::from_millis(1500);
    let memory = async || {
        let nodes = grid.status().await.expect("the nodes answer");
        nodes.iter().filter_map(|node| Some(node.report.as_ref()?.memory_bytes)).sum::<u64>()
    };
    let cache = filled(grid, CacheConfig::new("sessions").expire_column("ends")).await?;
    let (empty, lead) = (memory().await, Duration::from_secs(6));
    let (ends, due) = (after(lead), Instant::now() + lead);
    load(&cache, (ROWS..ROWS + EXPIRING).map(|id| row(id, ends))).await?;
    sleep((due - CALM).checked_duration_since(Instant::now()).expect("the rows load in time")).await;
    let full = memory().await;
    let calm = p99_of_gets(&cache, async || Instant::now() + CALM / 10 < due).await?;
    sleep(due.saturating_duration_since(Instant::now())).await;
    let is_held = async || memory().await > empty + (full - empty) / 20 && due.elapsed() < 3 * lead;
    let (busy, time) = (p99_of_gets(&cache, is_held).await?, due.elapsed());
    assert_eq!(cache.len().await?, ROWS as u64);
    let times = busy.div_duration_f64(calm);
    println!(
        "{EXPIRING} rows expire: the p99 of gets goes from {calm:.1?} to {busy:.1?}, {times:.2} times (target: 3)"
    );
    println!("95% of their {} MB are free after {time:.1?} (target: 10 s)", (full - empty) / 1_000_000);
    grid.drop_cache("sessions").await
}

async fn hit_rate(grid: &Grid) -> Result<()> {
    const KEYS: usize = 500_000;
    const ROOM: usize = 20_000;
    const READS: usize = 400_000;
    let config = CacheConfig::new("pages").memory_only().backups(1).evict_above(ROOM as u64 * ROW_BYTES);
    let (cache, ends) = (grid.create::<Row>(config).await?, tomorrow());
    let mut bounds = vec![0.0];
    (1..=KEYS).for_each(|rank| bounds.push(bounds[rank - 1] + (rank as f64).powf(-0.99)));
    let draw = |_| {
        let point = fastrand::f64() * bounds[KEYS];
        bounds.partition_point(|&bound| bound <= point) as i64
    };
    let keys: Vec<i64> = (0..READS).map(draw).collect();
    let read = async |&id: &i64| {
        let hit = cache.get(id).await.unwrap().is_some();
        if !hit {
            cache.put(&row(id, ends)).await.unwrap();
        }
        hit
    };
    let hits: Vec<bool> = stream::iter(&keys).map(read).buffered(32).collect().await;
    let (mut by_age, mut ages) = (BTreeMap::new(), HashMap::new());
    let exact = keys.iter().enumerate().map(|(now, &id)| {
        let hit = ages.insert(id, now).and_then(|age| by_age.remove(&age)).is_some();
        by_age.insert(now, id);
        if by_age.len() > ROOM {
            ages.remove(&by_age.pop_first().expect("it is full").1);
        }
        hit
    });
    // The first half fills the cache.
    let percent = |hits: Vec<bool>| hits[READS / 2..].iter().filter(|&&hit| hit).count() as f64 * 200.0 / READS as f64;
    let (ours, exact, kept) = (percent(hits), percent(exact.collect()), cache.len().await?);
    println!(
        "Zipf 0.99, {kept} rows kept of room for {ROOM}: {ours:.1}% hit, and {exact:.1}% by exact LRU (target: within 3)"
    );
    grid.drop_cache("pages").await
}

async fn gets(grid: &Grid) -> Result<()> {
    let caches = [
        filled(grid, CacheConfig::new("plain")).await?,
        filled(grid, CacheConfig::new("evicting").evict_above(2 * ROWS as u64 * ROW_BYTES)).await?,
        filled(grid, CacheConfig::new("expiring").expire_column("ends")).await?,
    ];
    sleep(Duration::from_secs(1)).await;
    for callers in CALLERS {
        let get = async |kind: usize, id| assert!(caches[kind].get(id).await.unwrap().is_some());
        let [plain, evicting, expiring] = rates(callers, get).await;
        let [evicting, expiring] = [evicting, expiring].map(|rate| 100.0 * rate / plain);
        println!(
            "{callers} at once: {plain:.0} gets a second; {evicting:.0}% of that with eviction (target: 90%), and \
             {expiring:.0}% with expiry"
        );
    }
    Ok(())
}
