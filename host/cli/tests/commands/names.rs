//! Deployed jobs.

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
