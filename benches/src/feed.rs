//! A bulk load with one watcher, which the feed's benchmark and the race both time.

use std::time::{Duration, Instant};

use futures::{TryStreamExt, try_join};
use wasmgrid_client::{CacheSpec, Event, Grid, Result, UntypedEvent, ValueRef};
use wasmgrid_workload::{self as workload, Customer};

/// The workload's `customers` under another name, keeping its changes.
pub fn watched_spec(name: &str, memory_only: bool) -> CacheSpec {
    let keep_changes = Some(Duration::from_secs(600));
    CacheSpec { name: name.into(), memory_only, keep_changes, ..workload::customers_spec() }
}

/// Makes and loads customers into a new cache. Gives the changes a second, from the start until a watcher has had them
/// all, as structs or else as columns.
pub async fn watched_load(grid: &Grid, customers: i64, as_structs: bool) -> Result<f64> {
    let cache = grid.create_untyped(&watched_spec("watched", true)).await?;
    let (mut structs, mut columns) = (None, None);
    if as_structs {
        structs = Some(grid.cache::<Customer>("watched").await?.watch().start().await?);
    } else {
        columns = Some(cache.watch().start().await?);
    }
    let watch = async {
        let (mut seen, mut id_sum) = (0, 0);
        while seen < customers {
            if let Some(events) = &mut structs
                && let Some(Event::Change(_, row)) = events.try_next().await?
            {
                (seen, id_sum) = (seen + 1, id_sum + row.id);
            }
            if let Some(events) = &mut columns
                && let Some(UntypedEvent::Changes(changed)) = events.try_next().await?
            {
                let ids = (0..changed.rows.len()).map(|row| changed.rows.columns[0].get(row));
                id_sum += ids.map(|id| if let ValueRef::Int(id) = id { id } else { 0 }).sum::<i64>();
                seen += changed.rows.len() as i64;
            }
        }
        assert_eq!((seen, id_sum), (customers, customers * (customers + 1) / 2));
        Ok(())
    };
    let began = Instant::now();
    try_join!(workload::load_batches(&cache, workload::runs(1..=customers).map(workload::customers)), watch)?;
    let rate = customers as f64 / began.elapsed().as_secs_f64();
    grid.drop_cache("watched").await.map(|()| rate)
}
