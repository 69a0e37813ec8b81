//! What a request costs the machine, over all processes.

use std::alloc::{GlobalAlloc, Layout};
use std::fs;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::future::join_all;
use mimalloc::MiMalloc;
use wasmgrid_benches::process::Process;

use crate::CUSTOMERS;

const WARM_TIME: Duration = Duration::from_millis(100);
const COUNT_TIME: Duration = Duration::from_millis(200);

static COUNTING: AtomicBool = AtomicBool::new(false);
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

#[global_allocator]
static ALLOCATOR: Counted = Counted;

struct Counted;

/// Figures for one request, but for the rate.
pub struct Cost {
    pub per_second: f64,
    pub median: Duration,
    pub processor: Duration,
    pub wake_ups: f64,
    pub packets: f64,
}

/// Callers that each keep one request for a random customer in flight, all in one task, as in the race.
pub struct Callers<F> {
    pub count: usize,
    pub ask: F,
}

impl<F: AsyncFn(i64)> Callers<F> {
    /// What a request costs `processes`. Packets are those of the whole machine.
    pub async fn cost(&self, processes: &[Process], time: Duration) -> Cost {
        self.run(WARM_TIME).await;
        let read = || {
            let processor: Duration = processes.iter().map(|process| process.cpu_time()).sum();
            (Instant::now(), processor, processes.iter().map(|process| process.wake_ups()).sum::<u64>(), packets_sent())
        };
        let (before, mut times, after) = (read(), self.run(time).await, read());
        let requests = times.len();
        Cost {
            per_second: requests as f64 / (after.0 - before.0).as_secs_f64(),
            median: *times.select_nth_unstable(requests / 2).1,
            processor: after.1.saturating_sub(before.1) / requests as u32,
            wake_ups: after.2.saturating_sub(before.2) as f64 / requests as f64,
            packets: (after.3 - before.3) as f64 / requests as f64,
        }
    }

    /// System calls a request, if `perf` may count them. Counting slows them, so this is a run of its own.
    pub async fn system_calls(&self, processes: &[Process]) -> Option<f64> {
        let ids = processes.iter().map(|process| process.0.to_string()).collect::<Vec<_>>().join(",");
        let mut perf = Command::new("perf");
        perf.args(["stat", "-x,", "-e", "raw_syscalls:sys_enter", "-p", &ids, "--", "sh", "-c", "echo; read end"]);
        let mut perf = perf.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().ok()?;
        // The command starts once the count has, and the count ends with the command's input.
        let _ = std::io::Read::read(perf.stdout.as_mut()?, &mut [0]);
        let requests = self.run(COUNT_TIME).await.len();
        let report = String::from_utf8(perf.wait_with_output().ok()?.stderr).ok()?;
        Some(report.split(',').next()?.parse::<f64>().ok()? / requests as f64)
    }

    /// Allocations a request, in this process.
    pub async fn allocations(&self) -> f64 {
        self.run(WARM_TIME).await;
        COUNTING.store(true, Relaxed);
        let requests = self.run(COUNT_TIME).await.len();
        COUNTING.store(false, Relaxed);
        ALLOCATIONS.swap(0, Relaxed) as f64 / requests as f64
    }

    /// How long each request took.
    async fn run(&self, time: Duration) -> Vec<Duration> {
        let start = Instant::now();
        let caller = async |_| {
            let (mut times, mut asked) = (Vec::new(), Instant::now());
            while times.is_empty() || asked - start < time {
                (self.ask)(fastrand::i64(1..=CUSTOMERS)).await;
                let answered = Instant::now();
                times.push(answered - std::mem::replace(&mut asked, answered));
            }
            times
        };
        join_all((0..self.count).map(caller)).await.concat()
    }
}

fn packets_sent() -> u64 {
    let table = fs::read_to_string("/proc/net/snmp").expect("Linux");
    let mut rows = table.lines().filter(|line| line.starts_with("Udp:")).map(str::split_whitespace);
    let mut cells = rows.next().into_iter().flatten().zip(rows.next().into_iter().flatten());
    cells.find(|(name, _)| *name == "OutDatagrams").and_then(|(_, count)| count.parse().ok()).expect("a count")
}

fn count() {
    if COUNTING.load(Relaxed) {
        ALLOCATIONS.fetch_add(1, Relaxed);
    }
}

// SAFETY: every call goes to mimalloc unchanged.
unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: as the caller promises.
        unsafe { MiMalloc.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count();
        // SAFETY: as the caller promises.
        unsafe { MiMalloc.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        count();
        // SAFETY: as the caller promises.
        unsafe { MiMalloc.realloc(block, layout, bytes) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { MiMalloc.dealloc(block, layout) }
    }
}
