//! Guests that try to leave something behind for the next call. Each traps if it finds what the last one left.
#![cfg(target_os = "linux")]

use wasmgrid_sandbox::limits::WARM_MEMORY_DIVISOR;

use super::*;

const PAGES_40: (&str, &str) = (r#"(export "memory") 1"#, r#"(export "memory") 40"#);
/// Keeps arguments of two bytes or more apart from the parts, which have one each.
const OWN_ARGS: &str = "(if (i32.and (i32.eq (local.get 2) (i32.const 1)) (i32.gt_u (local.get 3) (i32.const 1)))
    (then (return (i32.const 2048))))";

fn fail_if(found: &str) -> String {
    format!("(if {found} (then unreachable))")
}

async fn guest(sandbox: &Sandbox, hash: u8, body: &str, changes: &[(&str, &str)]) -> Arc<Module> {
    let text = changes.iter().fold(component_text(2, body, "3"), |text, (old, new)| text.replace(old, new));
    load(sandbox, hash, &wat::parse_str(text).unwrap()).await.unwrap()
}

#[tokio::test]
async fn a_warm_instance_keeps_nothing_in_its_memory_or_globals() {
    let sandbox = sandbox(None, &Memory::unlimited());
    let byte = |at: u32, first: u8| {
        let found = fail_if(&format!("(i32.ne (i32.load8_u (i32.const {at})) (i32.const {first}))"));
        format!("{found} (i32.store8 (i32.const {at}) (i32.const 9))")
    };
    let grown = |pages: u32| {
        let size = fail_if(&format!("(i32.ne (memory.grow (i32.const {pages})) (i32.const 40))"));
        [fail_if("(i32.ne (memory.size) (i32.const 40))"), size, byte(40 << 16, 0), byte(((40 + pages) << 16) - 1, 0)]
            .concat()
    };
    let look = |at: u32| fail_if(&format!("(i64.ne (i64.load (i32.const {at})) (i64.const 0))"));
    let cases = [
        ("", byte(20, b'j') + &byte(5000, 0) + &byte((40 << 16) - 1, 0)),
        (r#"(data (i32.const 700000) "x")"#, byte(700_000, b'x') + &byte(700_001, 0) + &byte(900_000, 0)),
        ("", (1..300).map(|page| byte(page * 8192, 0)).collect()),
        ("", look(8188) + "(i64.store (i32.const 8188) (i64.const -1))"),
        ("", look(99_000) + "(memory.fill (i32.const 9000) (i32.const 1) (i32.const 2000000))"),
        ("", look(70_000) + "(memory.copy (i32.const 70000) (i32.const 0) (i32.const 64))"),
        (r#"(data $d "passive!")"#, look(70_000) + "(memory.init $d (i32.const 70000) (i32.const 0) (i32.const 8))"),
        ("", grown(2)),
        ("", grown(400)),
        (
            "(global i32 (i32.const 1)) (global $g (mut i64) (i64.add (i64.const 3) (i64.const 4)))",
            fail_if("(i64.ne (global.get $g) (i64.const 7))") + "(global.set $g (i64.const 8))",
        ),
        (
            "(global $g (mut v128) (v128.const i64x2 0 0))",
            fail_if("(v128.any_true (global.get $g))") + "(global.set $g (v128.const i64x2 0 1))",
        ),
        (
            "(global $g (mut funcref) (ref.null func))",
            fail_if("(i32.eqz (ref.is_null (global.get $g)))") + "(global.set $g (ref.func $run))",
        ),
    ];
    for (hash, (fields, body)) in (0..).zip(cases) {
        let module = guest(&sandbox, hash, &body, &[PAGES_40, ("(;fields;)", fields)]).await;
        assert!(module.is_kept_warm(), "{body}");
        // Enough calls for the larger cases to have their pages learned anew.
        for _ in 0..40 {
            assert_eq!(reduce(&sandbox, module.clone(), PATIENT).await.as_deref(), Ok("3"), "{body}");
        }
    }
}

#[tokio::test]
async fn a_module_that_can_change_anything_else_gets_a_new_instance_each_time() {
    let sandbox = sandbox(None, &Memory::unlimited());
    let tables = r#"(table $t 1 funcref) (table $u funcref (elem $run)) (elem $e func $run) (data $d "x")"#;
    let filled = fail_if("(i32.eqz (ref.is_null (table.get $t (i32.const 0))))");
    let [from, init] = ["(i32.const 0) (i32.const 0) (i32.const 1)", "(i32.const 9000) (i32.const 0) (i32.const 1)"];
    let own = |body: String| (body, vec![("(;fields;)", tables.to_owned())]);
    let imported = |before: &str| {
        let import = r#"(import "o" "next" (func $next (result i32)))"#;
        let changes = [("(;before;)", before), ("(;fields;)", import), ("(;with;)", r#"(with "o" (instance $o))"#)];
        (fail_if("(i32.gt_u (call $next) (i32.const 1))"), changes.map(|(old, new)| (old, new.to_owned())).to_vec())
    };
    let counter = r#"(core module $c (global $g (mut i32) (i32.const 0))
        (func (export "next") (result i32) (global.set $g (i32.add (global.get $g) (i32.const 1))) (global.get $g)))"#;
    let cases = [
        own(format!("{filled} (table.set $t (i32.const 0) (ref.func $run))")),
        own(format!("{filled} (table.fill $t (i32.const 0) (ref.func $run) (i32.const 1))")),
        own(format!("{filled} (table.copy $t $u {from})")),
        own(format!("{filled} (table.init $t $e {from})")),
        own(fail_if("(i32.ne (table.grow $t (ref.null func) (i32.const 1)) (i32.const 1))")),
        own(format!("(table.init $t $e {from}) (elem.drop $e)")),
        own(format!("(memory.init $d {init}) (data.drop $d)")),
        (String::new(), vec![("(;fields;)", "(func $start) (start $start)".to_owned())]),
        (
            String::new(),
            vec![(
                "(;after;)",
                format!("(component $n {counter} (core instance (instantiate $c))) (instance (instantiate $n))"),
            )],
        ),
        imported(
            r#"(type $r (resource (rep i32))) (core func $new (canon resource.new $r))
               (core module $c (import "" "new" (func $new (param i32) (result i32)))
                 (func (export "next") (result i32) (call $new (i32.const 0))))
               (core instance $o (instantiate $c (with "" (instance (export "new" (func $new))))))"#,
        ),
    ];
    // The globals of a second core instance are put back too.
    let linked = imported(&format!("{counter} (core instance $o (instantiate $c))"));
    for (hash, (body, changes)) in (0..).zip([linked].into_iter().chain(cases)) {
        let changes: Vec<_> = changes.iter().map(|(old, new)| (*old, &**new)).collect();
        let module = guest(&sandbox, hash, &body, &changes).await;
        assert_eq!(module.is_kept_warm(), hash == 0, "{body}");
        for _ in 0..3 {
            assert_eq!(reduce(&sandbox, module.clone(), PATIENT).await.as_deref(), Ok("3"), "{body} {changes:?}");
        }
    }
}

/// The first byte of its arguments is what it does, and an address and a length follow.
#[tokio::test]
async fn nothing_is_left_by_the_host_by_a_trap_or_by_random_writes() {
    let sandbox = sandbox(None, &Memory::unlimited());
    let when =
        |code: u8, what: &str| format!("(if (i32.eq (i32.load8_u (local.get 1)) (i32.const {code})) (then {what}))");
    let address = "(i32.load offset=1 (local.get 1))";
    let body = [
        when(0, &fail_if(&format!("(i32.load8_u {address})"))),
        when(1, &format!("(memory.fill {address} (i32.const 1) (i32.load offset=5 (local.get 1)))")),
        when(2, &format!("(i32.store8 {address} (i32.const 1)) unreachable")),
        when(3, "(drop (memory.grow (i32.const 1)))"),
        when(4, &format!("(memory.fill {address} (i32.const 0) (i32.const 1))")),
        when(
            5,
            &format!(
                "(local.set 0 (i32.const 4096)) (loop $next {} (local.set 0 (i32.add (local.get 0) (i32.const 8)))
                   (br_if $next (i32.lt_u (local.get 0) (i32.const {}))))",
                fail_if("(i64.ne (i64.load (local.get 0)) (i64.const 0))"),
                40 << 16
            ),
        ),
    ];
    let module = guest(&sandbox, 1, &body.concat(), &[PAGES_40, ("(;realloc;)", OWN_ARGS)]).await;
    let run = async |code: u8, address: u32, length: u32, padding: usize| {
        let args = [&[code][..], &address.to_le_bytes(), &length.to_le_bytes(), &vec![1; padding]].concat();
        merge(&sandbox, &call(&module, args, PATIENT)).await.map(drop).map_err(|error| error.message().to_owned())
    };
    run(3, 0, 0, 300_000).await.unwrap();
    for reach in [0, 4] {
        run(3, 0, 0, 0).await.unwrap();
        assert!(run(reach, 40 << 16, 0, 0).await.unwrap_err().contains("outside its memory"));
    }
    run(3, 0, 0, 300_000).await.unwrap();
    run(5, 0, 0, 0).await.unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let (address, length) = (random.u32(4096..38 << 16), 1 << random.u32(..17));
        let trap = random.u8(..20) == 0;
        assert_eq!(run(1 + u8::from(trap), address, length, 0).await.is_err(), trap);
        run(5, 0, 0, 0).await.unwrap();
    }
}

#[tokio::test]
async fn warm_instances_are_counted_and_bounded_and_make_way() {
    let memory = Memory::new(64 << 20);
    let sandbox = sandbox(None, &memory);
    let (guests, bound) = (sandbox.guests_memory(), memory.max() / WARM_MEMORY_DIVISOR);
    for hash in 0..4 {
        let module = guest(&sandbox, hash, "", &[(PAGES_40.0, r#"(export "memory") 24"#)]).await;
        let before = memory.used();
        reduce(&sandbox, module.clone(), PATIENT).await.unwrap();
        assert_eq!(memory.used() - before, if hash < 2 { 24 << 16 } else { 0 });
        assert!(guests.used() <= bound);
    }
    let greedy = guest(&sandbox, 9, "(drop (memory.grow (i32.const 500)))", &[]).await;
    reduce(&sandbox, greedy, PATIENT).await.unwrap();
    assert_eq!(guests.used(), 0);
}

#[tokio::test]
async fn a_warm_instance_is_held_to_each_calls_own_limit() {
    let sandbox = sandbox(None, &Memory::unlimited());
    let module = guest(&sandbox, 1, "(drop (memory.grow (i32.const 20)))", &[]).await;
    for memory_bytes_max in [1000, 1 << 20] {
        reduce(&sandbox, module.clone(), PATIENT).await.unwrap();
        let small = LocalCall { memory_bytes_max, ..call(&module, "", PATIENT) };
        assert!(merge(&sandbox, &small).await.unwrap_err().message().contains("--memory"));
    }
}

#[tokio::test]
async fn the_sdks_components_are_kept_warm() {
    let source = include_bytes!("../../../../jobs/built/credit.wasm");
    assert!(load(&sandbox(None, &Memory::unlimited()), 1, source).await.unwrap().is_kept_warm());
}
