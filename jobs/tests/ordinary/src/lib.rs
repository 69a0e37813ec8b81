//! Jobs that know nothing of the sandbox. They read no rows.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use wasmgrid_sdk::{Context, Result, export, job};

/// A random number, a new id, a hash under a map's seed, and the time in microseconds.
#[job]
fn draw(_: &Context) -> Result<(u64, String, u64, i64)> {
    let hash = HashMap::<u8, u8>::new().hasher().hash_one(0);
    Ok((rand::random(), uuid::Uuid::new_v4().to_string(), hash, chrono::Utc::now().timestamp_micros()))
}

/// How often each number is in the text.
#[job]
fn tally(_: &Context, text: String) -> Result<HashMap<String, u32>> {
    let mut counts = HashMap::new();
    for number in regex::Regex::new("[0-9]+")?.find_iter(&text) {
        *counts.entry(number.as_str().to_owned()).or_default() += 1;
    }
    Ok(counts)
}

#[job]
fn chat(cx: &Context, repeats: usize) -> Result<()> {
    println!("one\ntwo");
    eprint!("th");
    eprintln!("ree");
    cx.log("four");
    print!("{}", "é".repeat(repeats));
    Ok(())
}

/// Returns the milliseconds that it slept.
#[job]
fn sleep(cx: &Context, millis: u64) -> Result<u128> {
    let start = Instant::now();
    if millis > 1000 {
        cx.log("asleep");
    }
    std::thread::sleep(Duration::from_millis(millis));
    Ok(start.elapsed().as_millis())
}

#[job]
fn reach(_: &Context, what: String) -> Result<String> {
    Ok(match what.as_str() {
        "file" => format!("{:?}", std::fs::read("Cargo.toml").map_err(|error| error.kind())),
        "environment" => (std::env::vars_os().count() + std::env::args_os().count()).to_string(),
        "input" => std::io::read_to_string(std::io::stdin())?,
        "network" => std::net::TcpListener::bind(std::net::SocketAddr::from(([127, 0, 0, 1], 0))).is_ok().to_string(),
        _ => std::process::exit(0),
    })
}

export!(draw, tally, chat, sleep, reach);
