//! Calls every function of the host, with every type. A build of it is kept for each release of the WIT.
//!
//! It needs a cache `tour` with `Stop`'s columns, and takes any affinity key.

use wasmgrid_sdk::{Context, Date, Decimal, ErrorKind, Record, Result, Row, Timestamp, Transaction, export, job};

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

    let mut random = [0; 16];
    tx.random(&mut random);
    assert!(random != [0; 16] && tx.now().date().year() >= 2025 && tx.partitions().len() == 1);
    tx.log(format_args!("travelled on {}", tx.node()));
    Ok(stops.len())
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
