//! Calls every function of the host, with every type. A build of it is kept for each release of the WIT.
//!
//! It needs a cache `tour` with `Stop`'s columns, and takes any affinity key.

use wasmgrid_sdk::{
    Context, Date, Decimal, ErrorKind, Record, Result, Row, Text, Timestamp, Transaction, col, export, job,
};

/// More than one batch holds.
const STOPS: i64 = 5000;

#[derive(Debug, Default, PartialEq, Record)]
struct Stop {
    #[key]
    #[affinity]
    trip: i64,
    #[key]
    number: i64,
    flag: Option<bool>,
    ratio: Option<f64>,
    narrow: Option<Decimal>,
    wide: Option<Decimal>,
    name: Option<String>,
    blob: Option<Vec<u8>>,
    day: Option<Date>,
    at: Option<Timestamp>,
}

fn stop(trip: i64, number: i64) -> Stop {
    if number % 3 == 0 {
        return Stop { trip, number, ..Stop::default() };
    }
    Stop {
        trip,
        number,
        flag: Some(number % 2 == 0),
        ratio: Some(number as f64 / 4.0),
        narrow: Some(Decimal::new((-number).into(), 2)),
        wide: Some(Decimal::new(-i128::from(number) * 10i128.pow(30), 4)),
        name: Some(format!("größe {number}")),
        blob: Some(vec![0, number as u8]),
        day: Date::from_days(-number as i32),
        at: Timestamp::from_micros(number),
    }
}

/// Writes the stops, and checks each way of reading them.
#[job]
fn travel(tx: &Transaction) -> Result<u64> {
    let (stops, trip) = (tx.cache::<Stop>("tour")?, tx.affinity_key()?);
    (0..STOPS).try_for_each(|number| stops.put(&stop(trip, number)))?;
    assert_eq!(stops.insert(&stop(trip, 1)).unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert!(stops.delete((trip, 0))?);
    assert_eq!((stops.get((trip, 0))?, stops.get((trip, 1))?), (None, Some(stop(trip, 1))));
    assert_eq!(stops.get((trip + 1, 1)).unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(stops.scan().filter(|read| *read == stop(trip, read.number)).count() as i64, STOPS - 1);
    assert!(stops.scan().next().is_some());
    assert_eq!(stops.range("number", 10..20)?.count(), 10);
    assert_eq!(stops.get_all([(trip, 2), (trip, 0), (trip, 3)])?, [Some(stop(trip, 2)), None, Some(stop(trip, 3))]);
    let picked = stops.filter(col("name").ends_with("99")).filter(col("number").lt(300));
    assert_eq!(picked.fold_by_affinity(0, |sum, stop| *sum += stop.number)?.collect::<Vec<_>>(), [(trip, 199 + 299)]);
    search_names(tx)?;
    churn_memory();

    let mut random = [0; 16];
    tx.random(&mut random);
    assert!(random != [0; 16] && tx.now().date().year() >= 2025 && tx.partitions().len() == 1);
    tx.log(format_args!("travelled on {}", tx.node()));
    Ok(stops.len())
}

/// `Text` has a search of its own in Wasm, which must not find what lies in the next cell.
fn search_names(cx: &Context) -> Result<()> {
    #[derive(Record)]
    struct Named {
        name: Option<Text>,
    }
    let long = (0..70).map(|length| Text::from(format!("{}größe 12{}", "g".repeat(length), "2".repeat(length % 19))));
    for name in cx.cache::<Named>("tour")?.scan().filter_map(|stop| stop.name).chain(long) {
        for part in ["", "g", "öß", "e 12", "1g", "größe 4999", "22", &"g".repeat(32), &"g".repeat(33)] {
            assert_eq!(name.contains(part), name.as_str().contains(part), "{part:?} in {name:?}");
        }
    }
    Ok(())
}

/// The SDK has an allocator of its own in Wasm. Blocks that grow, shrink and are reused must keep their bytes.
fn churn_memory() {
    let (mut blocks, mut state) = (vec![Vec::<u8>::new(); 64], 1u64);
    for _ in 0..3000 {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (at, length) = ((state >> 58) as usize, (state >> 20) as usize % (2 << ((state >> 52) % 19)));
        assert!(blocks[at].iter().all(|&byte| usize::from(byte) == at));
        if state >> 16 & 3 == 0 {
            blocks[at] = std::hint::black_box(vec![0; length]);
            assert!(blocks[at].drain(..).all(|byte| byte == 0));
        }
        blocks[at].resize(length, at as u8);
        blocks[at].shrink_to_fit();
    }
}

/// The row of stop 1, by column name.
#[job(reduce = join, finish = first)]
fn look(cx: &Context) -> Result<Vec<serde_json::Value>> {
    cx.cache::<Row>("tour")?.find("number", 1)?.map(|row| Ok(serde_json::to_value(row)?)).collect()
}

fn join(parts: Vec<Vec<serde_json::Value>>) -> Vec<serde_json::Value> {
    parts.concat()
}

fn first(rows: Vec<serde_json::Value>) -> Option<serde_json::Value> {
    rows.into_iter().next()
}

#[job]
fn query(cx: &Context, number: i64) -> Result<bool> {
    Ok(cx.sql("select * from tour where number = $1").bind(number).fetch::<Stop>()?
        == [stop(cx.affinity_key()?, number)])
}

#[job]
fn explode(_: &Context, number: i64) -> Result<i64> {
    Ok(i64::MAX + number)
}

export!(travel, look, query, explode);
