//! Short jobs run on their caller's thread, and leave it when they turn out not to be short.
#![cfg(target_os = "linux")]

use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Waker};

use super::*;

/// With arguments of one byte it spins, of two it logs a line, and of three it takes much memory.
async fn moody(sandbox: &Sandbox) -> Arc<Module> {
    let when = |length: u8, what: &str| format!("(if (i32.eq (local.get 2) (i32.const {length})) (then {what}))");
    let body = when(1, "(loop br 0)")
        + &when(2, "(call_indirect (param i32 i32) (i32.const 20) (i32.const 1) (i32.const 0))")
        + &when(3, "(drop (memory.grow (i32.const 500)))");
    let log = r#"(alias core export $i "memory" (core memory $own))
        (core func $log (canon lower (func $context "log") (memory $own)))
        (core module $fill (import "i" "table" (table 1 funcref)) (import "" "log" (func $log (param i32 i32)))
          (elem (i32.const 0) $log))
        (core instance (instantiate $fill (with "i" (instance $i)) (with "" (instance (export "log" (func $log))))))"#;
    let context =
        r#"(import "wasmgrid:job/context@1.0.0" (instance $context (export "log" (func (param "line" string)))))"#;
    let text = component_text(2, &body, "3")
        .replace("(;before;)", context)
        .replace("(;fields;)", r#"(table (export "table") 1 funcref)"#)
        .replace("(;after;)", log);
    let module = load(sandbox, 1, &wat::parse_str(text).unwrap()).await.unwrap();
    await_trust(sandbox, &module).await;
    module
}

/// Calls it until it is trusted to run in place, and so has its result at the first poll.
async fn await_trust(sandbox: &Sandbox, module: &Arc<Module>) {
    let (call, mut in_a_row) = (call(module, "", PATIENT), 0);
    for _ in 0..1000 {
        let mut merging = pin!(merge(sandbox, &call));
        if merging.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            in_a_row += 1;
        } else {
            in_a_row = 0;
            merging.await.unwrap();
        }
        if in_a_row == 100 {
            return;
        }
    }
    panic!("it does not run in place");
}

#[tokio::test]
async fn a_short_job_that_spins_frees_its_thread_and_can_be_cancelled_or_time_out() {
    for cause in ["cancelled", "time limit"] {
        let sandbox = sandbox(None, &Memory::unlimited());
        let (module, stop) = (moody(&sandbox).await, CancellationToken::new());
        let timeout = if cause == "cancelled" { PATIENT } else { Duration::from_millis(200) };
        let call = LocalCall { watch: Watch::start(timeout, stop.clone()), ..call(&module, "1", timeout) };
        // Both are on this thread, so the second runs only once the guest has left it.
        let (outcome, _) =
            tokio::join!(biased; merge(&sandbox, &call), async { (timeout == PATIENT).then(|| stop.cancel()) });
        assert!(outcome.unwrap_err().message().contains(cause));
        assert_eq!(reduce(&sandbox, module, PATIENT).await.unwrap(), "3");
    }
}

#[tokio::test]
async fn a_short_job_that_logs_or_takes_much_memory_is_run_again_and_heard_once() {
    for (args, lines) in [("12", vec!["j job".to_owned()]), ("123", vec![])] {
        let sandbox = sandbox(None, &Memory::unlimited());
        let (module, (sender, logged)) = (moody(&sandbox).await, mpsc::channel());
        let log =
            Log::new(move |line| sender.send(format!("{line} {}", std::thread::current().name().unwrap())).unwrap());
        let call = LocalCall { log, ..call(&module, args, PATIENT) };
        assert_eq!(merge(&sandbox, &call).await.unwrap(), "3");
        assert_eq!(logged.try_iter().collect::<Vec<_>>(), lines);
    }
}
