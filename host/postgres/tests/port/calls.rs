//! `CALL`.

use wasmgrid_client::{CacheSpec, ColumnDef, Module};
use wasmgrid_net::Role;

use crate::Server;

fn built(name: &str) -> Module {
    Module::from_file(format!("{}/../../jobs/built/{name}.wasm", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[tokio::test]
async fn a_call_has_its_callers_role_and_transaction_and_gives_results_or_rows() {
    let server = Server::start(1).await;
    let (grid, columns) = (server.cluster.grid(), ColumnDef::parse_list("id int, balance decimal(12,2)").unwrap());
    let spec = CacheSpec {
        name: "accounts".into(),
        columns,
        key: vec!["id".into()],
        partitions: Some(2),
        ..CacheSpec::default()
    };
    grid.create_untyped(&spec).await.unwrap();
    grid.deploy("pay", &built("credit")).await.unwrap();
    grid.deploy("out", &built("tests/emitter")).await.unwrap();
    let (mut writer, mut reader) = (server.session(Role::Writer), server.session(Role::Reader));
    let (pay, list) = ("call pay.credit('accounts', 1, '2')", "call out.unlisted('accounts')");
    writer.query("insert into accounts values (1, 5)");
    assert_eq!(writer.query(pay), r#"T D:\"7.00\" C:CALL Z:I"#);
    assert_eq!(reader.query(pay), "E:42501 Z:I");
    assert_eq!(writer.query(&format!("begin; {list}")), "C:BEGIN E:25001 Z:E");
    assert_eq!(writer.query(&format!("rollback; begin read only; {pay}")), "C:ROLLBACK C:BEGIN E:25006 Z:E");
    writer.query("rollback");

    let before = reader.query(&format!("begin; {list}"));
    assert!(before.contains("7.00 C:CALL"), "{before}");
    writer.parse("pay", "call pay.credit('accounts', affinity_key => $1, args => $2)", &[]);
    let paid = writer.bind("", "pay", true, &[&1i64.to_be_bytes(), b"1"]).execute("", 0).sync();
    assert!(paid.contains("8.00") && paid.ends_with("C:CALL Z:I"), "{paid}");
    assert_eq!(format!("C:BEGIN {}", reader.query(list)), before);

    // A prepared call has the columns that the job declares.
    let mut prepared = |text| writer.parse("", text, &[]).bind("", "", false, &[]).execute("", 0).sync();
    assert!(prepared("call out.listed('accounts')").ends_with("8.00 C:CALL Z:I"));
    assert!(prepared(list).contains("E:"));
    writer.parse("only", "call pay('accounts', 1, '1')", &[]).sync();
    grid.drop_deployment("pay").await.unwrap();
    assert!(writer.bind("", "only", false, &[]).execute("", 0).sync().contains("E:42883"));
}
