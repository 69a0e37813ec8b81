use serde::Deserialize;
use serde_json::json;
use wasmgrid_sdk::{Context, Result, Row, Timestamp, export, job};

use crate::{assert_fails, shop};

#[derive(Deserialize)]
struct Args {
    limits: Limits,
}

#[derive(Deserialize)]
struct Limits {
    most: u64,
}

#[job(reduce = add)]
fn count(cx: &Context) -> Result<u64> {
    Ok(cx.cache::<Row>("invoices")?.len())
}

#[job(reduce = add, finish = describe)]
fn described(cx: &Context) -> Result<u64> {
    count(cx)
}

#[job(reduce = add_up_to, finish = share)]
fn limited(cx: &Context, _: Args) -> Result<u64> {
    count(cx)
}

mod nested {
    use super::*;

    #[job]
    pub fn surroundings(cx: &Context, bytes: usize) -> Result<(String, Vec<u32>, Timestamp), String> {
        let mut random = vec![0; bytes];
        cx.random(&mut random);
        cx.log(format_args!("the last are random: {}", random[bytes - 16..] != [0; 16]));
        Ok((cx.node(), cx.partitions(), cx.now()))
    }
}

fn add(parts: Vec<u64>) -> u64 {
    parts.iter().sum()
}

fn add_up_to(parts: Vec<u64>, args: &Args) -> Result<u64> {
    Some(add(parts)).filter(|&sum| sum <= args.limits.most).ok_or("too many".into())
}

fn describe(total: u64) -> String {
    format!("{total} rows")
}

fn share(total: u64, args: &Args) -> Result<u64> {
    Ok(args.limits.most.checked_div(total).ok_or("no rows")?)
}

export!(count, described, limited, nested::surroundings);

#[test]
fn every_kind_of_call_covers_its_rows_once() -> Result<()> {
    let grid = shop(100);
    assert_eq!(grid.broadcast::<count>("invoices", ())?.value::<u64>()?, 100);
    assert_eq!(grid.broadcast::<count>("invoices", ())?.parts::<u64>()?.len(), 3);
    assert_eq!(grid.affinity_call::<count>("invoices", 4, ())?.value::<u64>()?, 10);
    let parts: Vec<u64> = grid.each_partition::<count>("invoices", ())?.parts()?;
    assert_eq!(grid.partition_call::<count>("invoices", 2, ())?.value::<u64>()?, parts[2]);
    assert_eq!(add(parts), 100);
    assert_fails(grid.partition_call::<count>("invoices", 4, ()), "0 to 3");
    Ok(())
}

#[test]
fn reduce_and_finish_may_take_the_argument_and_may_fail() -> Result<()> {
    let limited = |rows, most: u64| {
        shop(rows).broadcast::<limited>("invoices", json!({"limits": {"most": most}}))?.value::<u64>()
    };
    assert_eq!(shop(100).each_partition::<described>("invoices", ())?.value::<String>()?, "100 rows");
    assert_eq!(limited(100, 300)?, 3);
    assert_fails(limited(100, 99), "too many");
    assert_fails(limited(0, 99), "no rows");
    Ok(())
}

#[test]
fn wrong_arguments_name_the_field() {
    let grid = shop(0);
    assert_fails(grid.broadcast::<limited>("invoices", json!({"limits": {"most": "9"}})), "limits.most: invalid type");
    assert_fails(grid.broadcast::<limited>("invoices", ()), "given none: missing field `limits`");
    assert_fails(grid.broadcast::<nested::surroundings>("invoices", ()), "given none: usize");
    assert_fails(grid.broadcast::<count>("invoices", 5), "takes none");
}

#[test]
fn the_context_tells_where_and_when() -> Result<()> {
    let (mut grid, time) = (shop(0), "2030-01-01".parse()?);
    grid.set_time(time);
    let call = grid.partition_call::<nested::surroundings>("invoices", 1, 100_000)?;
    assert_eq!(call.value::<(String, Vec<u32>, Timestamp)>()?, ("n2".into(), vec![1], time));
    assert_eq!(grid.log(), ["the last are random: true"]);
    assert_fails(grid.broadcast::<nested::surroundings>("invoices", 16)?.value::<()>(), "has no reduce");
    Ok(())
}
