//! Deployed jobs and triggers.

use serde_json::json;
use wasmgrid_client::Role;

use crate::{Cluster, exits};

#[test]
fn a_job_is_deployed_run_backed_up_and_dropped() {
    let (old, new) = (Cluster::start(&[&[]]), Cluster::start(&[&[]]));
    old.ok("cache create accounts --columns 'id int, balance decimal(12,2)' --key id --partitions 2");
    old.ok(r#"put accounts '{"id": 1, "balance": "5"}'"#);
    exits(1, &mut old.command(Role::Writer, "job deploy credit --name pay")).says("admin.pem");
    let deployed = old.rows("job deploy credit --name pay");
    assert_eq!((&deployed[0]["functions"], &old.rows("job list")), (&json!(["credit"]), &deployed));
    let pay = "run pay:credit --cache accounts --affinity-key 1 --args 2";
    assert_eq!(old.rows(pay)[0]["result"], "7.00");
    old.exits(1, "run pai --cache accounts --broadcast").says("the only one is `pay`").says("top-customers");
    #[cfg(feature = "sql")]
    assert_eq!(
        old.rows("sql 'select job_name, function_name, writes from sys.jobs'"),
        [json!({ "job_name": "pay", "function_name": "credit", "writes": true })]
    );
    #[cfg(feature = "sql")]
    assert_eq!(old.rows("sql 'call pay($1, 1, args => 0)' --bind accounts"), [json!({ "result": r#""7.00""# })]);

    old.ok("backup saved");
    let saved = old.nodes.folder().join("saved");
    let (restore, hash) = (format!("restore {}", saved.display()), deployed[0]["hash"].as_str().unwrap());
    new.ok("job deploy transfer --name pay");
    new.exits(1, &restore).says("another version of the job `pay`");
    new.ok("job drop pay");
    new.ok(&restore);
    assert_eq!((new.rows("job list"), &new.rows(pay)[0]["result"]), (deployed.clone(), &json!("9.00")));

    old.ok("job drop pay");
    old.exits(1, pay).says("no deployed job `pay`");
    old.ok("cache drop accounts --yes");
    std::fs::write(saved.join(format!("{hash}.wasm")), "damaged").unwrap();
    old.exits(1, &restore).says("its hash does not match");
}

#[test]
fn a_trigger_is_shown_while_it_fails_and_is_in_a_backup() {
    let (old, new) = (Cluster::start(&[&[]]), Cluster::start(&[&[]]));
    let reaches = |cluster: &Cluster, state: &str| {
        let look = |_| {
            std::thread::sleep(std::time::Duration::from_millis(50));
            cluster.rows("trigger list").remove(0)
        };
        (0..400).map(look).find(|row| row["state"] == state && row["pending_keys"] == 0).unwrap()
    };
    old.ok("cache create visits --columns 'id int' --key id --partitions 2");
    old.ok(&format!("job deploy {}/../../jobs/built/tests/bare.wasm --name count", env!("CARGO_MANIFEST_DIR")));
    old.ok("trigger create counting --on visits --job count:hit");
    old.ok(r#"put visits '{"id": 7}'"#);
    assert_eq!(reaches(&old, "failing")["job"], "count:hit");
    old.ok("status").says("Trigger `counting` is failing for 1 key").says("no cache `counters`");
    #[cfg(feature = "sql")]
    assert_eq!(
        old.rows("sql 'select trigger_name, state, failing_keys from sys.triggers'"),
        [json!({ "trigger_name": "counting", "state": "failing", "failing_keys": 1 })]
    );
    old.ok("cache create counters --columns 'id int, hits int' --key id --affinity id --colocate-with visits");
    assert_eq!(reaches(&old, "running")["writes"], json!(["counters"]));

    old.ok("backup saved");
    new.ok(&format!("restore {} --cache visits --cache counters", old.nodes.folder().join("saved").display()));
    reaches(&new, "running");
    assert_eq!(new.rows("scan counters"), [json!({ "id": 7, "hits": 2 })]);
    new.ok("trigger drop counting");
    assert!(new.rows("trigger list").is_empty());
}
