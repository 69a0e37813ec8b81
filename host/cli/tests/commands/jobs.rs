//! `job new` and `job build`, and the components that they make. These need the Wasm target.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use wasmgrid_client::Role;
use wasmgrid_workload as workload;

use crate::{BINARY, Cluster, exits};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// All the builds share a folder that outlives the test, so the SDK's dependencies compile once.
fn building(command: &mut Command) -> &mut Command {
    command.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("jobs"))
}

fn build(cluster: &Cluster, job: &str) {
    let mut command = cluster.command(Role::Admin, "job build --output built.wasm");
    exits(0, building(command.arg(Path::new(ROOT).join("jobs").join(job))));
}

fn result(cluster: &Cluster, line: &str) -> Value {
    cluster.rows(&format!("run {line}"))[0]["result"].take()
}

#[test]
fn the_checked_in_components_are_not_older_than_their_sources() {
    exits(0, Command::new(Path::new(ROOT).join("scripts/build-jobs")).arg("--check"));
}

#[test]
fn the_bundled_jobs_built_from_source_agree_with_the_checked_in_ones() {
    let cluster = Cluster::start(&[&[]]);
    let grid = cluster.nodes.grid();
    let fill = async {
        workload::create(grid, true).await?;
        workload::load(grid, 1..=100).await?;
        workload::load_dimensions(grid).await
    };
    cluster.runtime.block_on(fill).unwrap();
    cluster.ok("cache create accounts --columns 'id int, balance decimal(12,2)' --key id --partitions 2");
    cluster.ok(r#"put accounts '{"id": 1, "balance": "5"}'"#);

    let calls = [
        ("top-customers", "--cache invoices --broadcast"),
        ("customer-summary", "--cache invoices --affinity-key 47"),
        ("star-report", "--cache invoices --each-partition"),
        ("credit", "--cache accounts --affinity-key 1 --args 0"),
        ("transfer", r#"--cache accounts --affinity-key 1 --args '{"from": 1, "to": 1, "amount": "2"}'"#),
        #[cfg(feature = "sql")]
        ("local-sql", r#"--cache invoices --affinity-key 47 --args '"select sum(total) from invoices"'"#),
    ];
    for (job, call) in calls {
        build(&cluster, job);
        assert_eq!(
            result(&cluster, &format!("built.wasm {call}")),
            result(&cluster, &format!("{job} {call}")),
            "{job}"
        );
    }
    cluster.exits(1, "run top-customer --cache invoices --broadcast").says("top-customers");
}

/// `tests/fixtures/tour-1.0.0.wasm` was built for the first WIT. Never rebuild it: every release must run it.
#[test]
fn every_host_function_serves_components_old_and_new() {
    let cluster = Cluster::start(&[&[]]);
    let columns = "trip int, number int, flag bool, ratio float, narrow decimal(12,2), wide decimal(38,4), name text, \
                   blob bytes, day date, at timestamp";
    let stop = json!({
        "trip": 7, "number": 1, "flag": false, "ratio": 0.25, "narrow": "-0.01",
        "wide": "-100000000000000000000000000.0000", "name": "größe 1", "blob": "0x0001", "day": "1969-12-31",
        "at": "1970-01-01T00:00:00.000001Z",
    });
    for component in ["host/cli/tests/fixtures/tour-1.0.0.wasm", "jobs/built/tests/tour.wasm"] {
        cluster.write("tour.wasm", fs::read(Path::new(ROOT).join(component)).unwrap());
        cluster
            .ok(&format!("cache create tour --columns '{columns}' --key trip,number --affinity trip --partitions 2"));
        cluster.ok("run tour.wasm:travel --cache tour --affinity-key 7").says("travelled on");
        assert_eq!(result(&cluster, "tour.wasm:look --cache tour --each-partition"), stop);
        assert_eq!(cluster.rows("get tour 7 1")[0], stop);
        #[cfg(feature = "sql")]
        assert_eq!(result(&cluster, "tour.wasm:query --cache tour --affinity-key 7 --args 2"), true);
        cluster.exits(1, "run tour.wasm:explode --cache tour --broadcast --args 1").says("overflow").says("lib.rs:");
        cluster.ok("cache drop tour --yes");
    }
}

#[test]
fn a_new_crate_passes_its_test_and_runs_inside_another_workspace() {
    let cluster = Cluster::start(&[&[]]);
    cluster.write("Cargo.toml", "[workspace]\n");
    cluster.ok("job new 'my reports'");
    cluster.exits(1, "job new 'my reports'").says("not an empty folder");
    let folder = cluster.nodes.folder().join("my reports");
    let tested = exits(0, building(Command::new(env!("CARGO")).arg("test").current_dir(&folder)));
    assert!(tested.stdout.contains("1 passed") && !tested.stderr.contains("warning"), "{}", tested.stderr);

    cluster.ok("cache create invoices --columns 'id int, total decimal(12,2)' --key id --partitions 2");
    cluster.ok(r#"put invoices '{"id": 1, "total": "12.50"}'"#);
    let run = |code| {
        exits(code, building(&mut cluster.command(Role::Reader, "run 'my reports' --cache invoices --broadcast")))
    };
    assert!(run(0).stdout.contains("12.50"));

    let source = fs::read_to_string(folder.join("src/lib.rs")).unwrap();
    for (from, to, cause) in [("export!(revenue);", "", "`export!`"), ("parts.iter()", "part.iter()", "src/lib.rs:")] {
        fs::write(folder.join("src/lib.rs"), source.replace(from, to)).unwrap();
        run(1).says(cause);
    }
}

#[cfg(unix)]
#[test]
fn a_missing_toolchain_or_target_gets_its_fix() {
    use std::os::unix::fs::symlink;

    let bin = tempfile::tempdir().unwrap();
    let build = |variable: &str| {
        let mut command = Command::new(BINARY);
        command.args(["job", "build"]).arg(Path::new(ROOT).join("jobs/credit"));
        exits(1, command.env_remove("WASMGRID_GUEST_TOOLCHAIN").env(variable, bin.path()))
    };
    build("PATH").says("rustup.rs");
    build("WASMGRID_GUEST_TOOLCHAIN").says("cannot run rustc from WASMGRID_GUEST_TOOLCHAIN");
    // Asked for the target's folder, this compiler names none.
    symlink("/usr/bin/true", bin.path().join("rustc")).unwrap();
    build("PATH").says("rustup target add wasm32-wasip2");
    exits(1, Command::new(BINARY).args(["job", "build"]).arg(bin.path())).says("wasmgrid job new");
}
