//! The sandbox by itself: its module cache, and components that no SDK would make.

mod in_place;
mod warm;
mod wasi;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use wasmgrid_model::{Memory, NodeId, Result};
use wasmgrid_sandbox::limits::MODULES_IN_MEMORY_MAX;
use wasmgrid_sandbox::{Config, LocalCall, Log, Module, Sandbox, Watch};

const PATIENT: Duration = Duration::from_secs(60);

fn sandbox(folder: Option<&Path>, memory: &Memory) -> Sandbox {
    let folder = folder.map(Path::to_owned);
    Sandbox::new(Config {
        node: NodeId(1),
        name: "n1".into(),
        folder,
        memory: memory.clone(),
        cores: 2,
        short_time: Duration::from_millis(5),
    })
}

/// A component with one job, `j`, of these marks. Its other exports run `body`, then return the bytes of `result`.
fn component(marks: u8, body: &str, result: &str) -> Vec<u8> {
    wat::parse_str(component_text(marks, body, result)).unwrap()
}

/// Tests add to it in place of its comments.
fn component_text(marks: u8, body: &str, result: &str) -> String {
    let lift =
        |name| format!(r#"(canon lift (core func $i "{name}") (memory $memory) (realloc (core func $i "realloc")))"#);
    let (list, run, merge) = (lift("list"), lift("run"), lift("merge"));
    let answer = "(result (result (list u8) (error string)))";
    format!(
        r#"(component
          (;before;)
          (core module $m
            (;fields;)
            (memory (export "memory") 1)
            (data (i32.const 0) "\08\00\00\00\01\00\00\00" "\14\00\00\00\01\00\00\00\{marks:02x}\00\00\00" "j")
            (data (i32.const 32) "\00\00\00\00\40\00\00\00\{length:02x}\00\00\00")
            (data (i32.const 64) "{result}")
            (func (export "realloc") (param i32 i32 i32 i32) (result i32) (;realloc;) i32.const 1024)
            (func (export "list") (result i32) i32.const 0)
            (func $run (export "run") (param i32 i32 i32) (result i32) {body} i32.const 32)
            (func (export "merge") (param i32 i32 i32 i32 i32) (result i32) {body} i32.const 32))
          (core instance $i (instantiate $m (;with;)))
          (;after;)
          (alias core export $i "memory" (core memory $memory))
          (type $job (record (field "name" string) (field "marks" u32)))
          (func $list (result (list $job)) {list})
          (func $run (param "job" u32) (param "args" (list u8)) {answer} {run})
          (func $reduce (param "job" u32) (param "args" (list u8)) (param "parts" (list (list u8))) {answer} {merge})
          (func $finish (param "job" u32) (param "args" (list u8)) (param "total" (list u8)) {answer} {merge})
          (instance $jobs (export "job" (type $job)) (export "list-jobs" (func $list)) (export "run" (func $run))
            (export "reduce" (func $reduce)) (export "finish" (func $finish)))
          (export "wasmgrid:job/jobs@1.0.0" (instance $jobs)))"#,
        length = result.len()
    )
}

/// The module of these bytes, known by the number `hash`.
async fn load(sandbox: &Sandbox, hash: u8, source: &[u8]) -> Result<Arc<Module>> {
    let send = async {
        sandbox.receive([hash; 32], source.into());
        Ok(())
    };
    sandbox.module([hash; 32], send).await
}

fn call(module: &Arc<Module>, args: impl Into<Vec<u8>>, timeout: Duration) -> LocalCall {
    let (watch, log) = (Watch::start(timeout, CancellationToken::new()), Log::new(drop));
    let (module, memory) = (module.clone(), Memory::unlimited());
    LocalCall { module, job: 0, args: args.into(), memory_bytes_max: 64 << 20, memory, watch, log }
}

async fn merge(sandbox: &Sandbox, call: &LocalCall) -> Result<String> {
    sandbox.reduce(call, vec!["1".into(), "2".into()], true).await
}

async fn reduce(sandbox: &Sandbox, module: Arc<Module>, timeout: Duration) -> Result<String> {
    merge(sandbox, &call(&module, "null", timeout)).await
}

#[tokio::test]
async fn many_first_calls_ask_once_and_share_one_compilation() {
    let (sandbox, asked) = (sandbox(None, &Memory::unlimited()), Arc::new(AtomicU32::new(0)));
    let mut calls = JoinSet::new();
    for _ in 0..64 {
        let (sandbox, asked) = (sandbox.clone(), asked.clone());
        calls.spawn(async move {
            let ask = async {
                asked.fetch_add(1, Relaxed);
                tokio::task::yield_now().await;
                sandbox.receive([1; 32], component(2, "", "3"));
                Ok(())
            };
            sandbox.module([1; 32], ask).await.unwrap()
        });
    }
    let modules = calls.join_all().await;
    assert_eq!((asked.load(Relaxed), sandbox.modules_received()), (1, 1));
    assert!(modules.iter().all(|module| Arc::ptr_eq(module, &modules[0])));
}

#[tokio::test]
async fn another_call_asks_when_the_first_caller_goes_away() {
    let (sandbox, source) = (sandbox(None, &Memory::unlimited()), component(2, "", "3"));
    let (asked, was_asked) = tokio::sync::oneshot::channel();
    let silent = sandbox.clone();
    let first = tokio::spawn(async move {
        silent.module([1; 32], async { asked.send(()).map_err(|()| unreachable!()) }).await.is_ok()
    });
    was_asked.await.unwrap();
    let (second, ()) = tokio::join!(biased; load(&sandbox, 1, &source), async { first.abort() });
    assert_eq!(second.unwrap().exports()[0].name, "j");
}

#[tokio::test]
async fn a_restarted_node_has_its_modules_unless_their_files_were_changed() {
    let (folder, source) = (tempfile::tempdir().unwrap(), component(2, "", "3"));
    let received = async || {
        let sandbox = sandbox(Some(folder.path()), &Memory::unlimited());
        let module = load(&sandbox, 1, &source).await.unwrap();
        assert_eq!(reduce(&sandbox, module, Duration::from_secs(60)).await.unwrap(), "3");
        sandbox.modules_received()
    };
    assert_eq!([received().await, received().await], [1, 0]);
    std::fs::write(folder.path().join("key"), [0; 32]).unwrap();
    assert_eq!([received().await, received().await], [1, 0]);
}

#[tokio::test]
async fn the_least_recently_used_module_leaves_memory() {
    let (sandbox, source) = (sandbox(None, &Memory::unlimited()), component(2, "", "3"));
    for hash in 1..=MODULES_IN_MEMORY_MAX as u8 {
        load(&sandbox, 0, &source).await.unwrap();
        load(&sandbox, hash, &source).await.unwrap();
    }
    let before = sandbox.modules_received();
    load(&sandbox, 0, &source).await.unwrap();
    assert_eq!(sandbox.modules_received(), before);
    load(&sandbox, 1, &source).await.unwrap();
    assert_eq!(sandbox.modules_received(), before + 1);
}

#[tokio::test]
async fn what_is_not_a_module_of_jobs_is_refused_with_the_cause() {
    let memory = Memory::unlimited();
    let (sandbox, wat) = (sandbox(None, &memory), |text| wat::parse_str(text).unwrap());
    let with = |place, more: &str| wat::parse_str(component_text(2, "", "3").replace(place, more)).unwrap();
    for (source, cause) in [
        (b"junk".to_vec(), "not a WebAssembly component"),
        (Vec::new(), "not a WebAssembly component"),
        (wat("(module)"), "core WebAssembly module"),
        (component(2, "", "3")[..100].to_vec(), "damaged"),
        (with("(;before;)", r#"(import "acme:shell/run" (instance (export "run" (func))))"#), "acme:shell/run"),
        (wat("(component)"), "not a module of wasmgrid jobs"),
        (with("(;fields;)", "(memory 1)"), "past a limit"),
        (with("(;fields;)", "(table 100001 funcref)"), "past a limit"),
        (with("(;fields;)", &"(table 1 funcref)".repeat(5)), "past a limit"),
        (
            with("(;after;)", &format!("(core module $e) {}", "(core instance (instantiate $e))".repeat(32))),
            "past a limit",
        ),
        (component(4, "", "3"), "marks 4"),
        (component(8, "", "3"), "marks 8"),
    ] {
        let error = load(&sandbox, 1, &source).await.err().unwrap();
        assert!(error.message().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_guest_that_misbehaves_fails_with_the_cause_and_leaves_no_memory_behind() {
    let memory = Memory::new(64 << 20);
    let sandbox = sandbox(None, &memory);
    let cases = [
        ("", "{oops", "not JSON"),
        ("", "1 2", "not JSON"),
        ("(i32.store8 (i32.const 64) (i32.const 255))", "1", "not JSON"),
        ("(i32.store (i32.const 40) (i32.const 1000000))", "1", "malformed"),
        ("(i32.store (i32.const 32) (i32.const 9))", "1", "malformed"),
        ("unreachable", "1", "unreachable"),
        ("(drop (call $run (i32.const 0) (i32.const 0) (i32.const 0)))", "1", "stack"),
        ("(loop br 0)", "1", "time limit"),
        ("(drop (memory.grow (i32.const 2000)))", "1", "--memory"),
        ("(drop (memory.grow (i32.const 600)))", "1", "jobs together"),
    ];
    for (hash, (body, result, cause)) in (0..).zip(cases) {
        let module = load(&sandbox, hash, &component(2, body, result)).await.unwrap();
        let (before, timeout) =
            (memory.used(), Duration::from_millis(if cause == "time limit" { 100 } else { 60_000 }));
        let error = reduce(&sandbox, module, timeout).await.unwrap_err();
        assert!(error.message().contains(cause) && error.message().contains("node n1"), "{error}");
        // An instance whose call returned is kept.
        assert!(memory.used() <= before + if cause == "not JSON" { 64 << 10 } else { 0 });
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_thread_that_interrupts_guests_keeps_the_nodes_priority() {
    let sandbox = sandbox(None, &Memory::unlimited());
    load(&sandbox, 1, &component(0, "", "7")).await.unwrap();
    let niceness = |stat: &str| stat.rsplit_once(") ").unwrap().1.split(' ').nth(16).unwrap().to_owned();
    let ours = niceness(&std::fs::read_to_string("/proc/thread-self/stat").unwrap());
    for _ in 0..500 {
        let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let mut stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("stat")).ok());
        // A thread names itself once it runs.
        if let Some(ticker) = stats.find(|stat| stat.contains("(job-ticker)")) {
            return assert_eq!(niceness(&ticker), ours);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("there is no such thread");
}
