//! WASI, as no standard library would call it.

use wasmgrid_sandbox::limits::WASI_HANDLES_MAX;

use super::*;

/// A guest whose `$f` is the one function of an interface that also has a resource, `$r`.
async fn guest(sandbox: &Sandbox, (interface, name): (&str, &str), types: (&str, &str), body: &str) -> Arc<Module> {
    let (outer, core) = types;
    let before = format!(
        r#"(import "{interface}" (instance $wasi (export "pollable" (type $r (sub resource))) (export "{name}" (func {outer}))))
           (core func $f (canon lower (func $wasi "{name}")))"#
    );
    let text = component_text(2, body, "3")
        .replace("(;before;)", &before)
        .replace("(;fields;)", &format!(r#"(import "" "f" (func $f {core}))"#))
        .replace("(;with;)", r#"(with "" (instance (export "f" (func $f))))"#);
    load(sandbox, 1, &wat::parse_str(text).unwrap()).await.unwrap()
}

async fn with_timers(sandbox: &Sandbox, body: &str) -> Arc<Module> {
    let types = (r#"(param "when" u64) (result (own $r))"#, "(param i64) (result i32)");
    guest(sandbox, ("wasi:clocks/monotonic-clock@0.2.3", "subscribe-duration"), types, body).await
}

#[tokio::test]
async fn any_other_function_links_and_fails_by_name_only_when_it_is_called() {
    for function in [("wasi:http/types@0.2.0", "fetch"), ("wasi:clocks/wall-clock@9.0.0", "now")] {
        let sandbox = sandbox(None, &Memory::unlimited());
        let module = guest(&sandbox, function, ("", ""), "(if (local.get 2) (then (call $f)))").await;
        assert_eq!(merge(&sandbox, &call(&module, "", PATIENT)).await.as_deref(), Ok("3"));
        let error = merge(&sandbox, &call(&module, "1", PATIENT)).await.unwrap_err();
        assert!(error.message().contains(&format!("`{}` of `{}`", function.1, function.0)), "{error}");
    }
}

#[tokio::test]
async fn the_number_of_a_handle_shows_nothing_of_earlier_calls() {
    let sandbox = sandbox(None, &Memory::unlimited());
    let module = with_timers(&sandbox, "(if (i32.ne (call $f (i64.const 0)) (i32.const 1)) (then unreachable))").await;
    for _ in 0..5 {
        assert_eq!(reduce(&sandbox, module.clone(), PATIENT).await.as_deref(), Ok("3"));
    }
}

#[tokio::test]
async fn handles_are_bounded() {
    let sandbox = sandbox(None, &Memory::unlimited());
    let module = with_timers(&sandbox, "(loop (drop (call $f (i64.const 0))) (br 0))").await;
    let error = reduce(&sandbox, module, PATIENT).await.unwrap_err();
    assert!(error.message().contains(&format!("limit of {WASI_HANDLES_MAX} streams and timers")), "{error}");
}
