//! The order of answers, and the limits.

use std::io::{Read, Write};
use std::time::Duration;

use wasmgrid_net::Role;
use wasmgrid_postgres::limits::{MESSAGE_BYTES_MAX, PORTALS_MAX, STATEMENTS_MAX};

use crate::Server;
use crate::client::{sized, socket};

#[tokio::test]
async fn session_statements_answer_as_in_postgresql() {
    let server = Server::start(1).await;
    let mut client = server.session(Role::Reader);
    for (text, answers) in [
        (" ; -- nothing", "I Z:I"),
        ("select ';'; /* ; */ select $a$;$a$;", "T D:; C:SELECT 1 T D:; C:SELECT 1 Z:I"),
        ("commit", "N:25P01 C:COMMIT Z:I"),
        ("BEGIN WORK ISOLATION LEVEL READ COMMITTED, READ ONLY; begin", "C:BEGIN N:25001 C:BEGIN Z:T"),
        ("show transaction isolation level", "T D:serializable C:SHOW Z:T"),
        ("end and chain; show transaction_read_only", "C:COMMIT T D:on C:SHOW Z:T"),
        ("savepoint a; set application_name = E'it\\'s'; selec", "C:SAVEPOINT C:SET E:42601 S Z:E"),
        ("show application_name", "E:25P02 Z:E"),
        ("rollback to savepoint a; release b", "C:ROLLBACK E:3B001 S Z:E"),
        ("commit; show transaction_read_only", "C:ROLLBACK T D:off C:SHOW Z:I"),
        ("set statement_timeout to 60000; select 1 / 0", "C:SET E:22012 Z:I"),
        ("show statement_timeout; set statement_timeout = '0.5min'", "T D:0 C:SHOW C:SET Z:I"),
        ("show statement_timeout; reset all", "T D:30s C:SHOW C:RESET Z:I"),
        ("set standard_conforming_strings = off", "E:0A000 Z:I"),
        ("set search_path to other", "E:0A000 Z:I"),
        ("set role other", "E:0A000 Z:I"),
        ("set server_version = '9'", "E:55P02 Z:I"),
        ("deallocate nothing", "E:26000 Z:I"),
        ("copy (select 'a,b', null, '') to stdout csv", "H d:\\\"a,b\\\",,\\\"\\\"\\n c C:COPY 1 Z:I"),
    ] {
        assert_eq!(client.query(text), answers, "{text}");
    }
    assert_eq!(client.send(b'Q', b"select '\xff'\0").answers(), "E:22021 Z:I");
    assert_eq!(client.query("set idle_session_timeout = 1"), "C:SET Z:I");
    assert_eq!(client.answers(), "E:57P05 closed");
}

#[tokio::test]
async fn a_portal_goes_on_where_it_was_until_its_transaction_ends() {
    let server = Server::start(1).await;
    let mut client = server.session(Role::Writer);
    client.query("begin");
    client.parse("s", "select generate_series(1, $1::int)", &[]).bind("p", "s", false, &[b"3"]);
    assert_eq!(client.execute("p", 2).sync(), "1 2 D:1 D:2 s Z:T");
    assert_eq!(client.execute("p", 2).execute("p", 2).sync(), "D:3 C:SELECT 1 C:SELECT 0 Z:T");
    client.query("commit");
    assert_eq!(client.execute("p", 0).bind("", "s", false, &[b"1"]).execute("", 0).sync(), "E:34000 Z:I");
    assert_eq!(client.bind("", "s", false, &[]).sync(), "E:08P01 Z:I");
}

#[tokio::test]
async fn a_batch_takes_its_answers_back_if_it_fails() {
    let server = Server::start(1).await;
    let mut client = server.session(Role::Admin);
    client.query("create table t (id int primary key)");
    assert_eq!(client.parse("s", "insert into t values ($1)", &[]).sync(), "1 Z:I");
    let mut insert = |ids: &[&str]| {
        ids.iter().for_each(|id| _ = client.bind("", "s", false, &[id.as_bytes()]).execute("", 0));
        client.sync()
    };
    assert_eq!(insert(&["1", "2"]), "2 C:INSERT 0 1 2 C:INSERT 0 1 Z:I");
    assert_eq!(insert(&["3", "4", "1"]), "2 E:23505 Z:I");
    assert_eq!(insert(&["5", "x", "6"]), "2 C:INSERT 0 1 E:22P02 Z:I");
    assert_eq!(client.query("select sum(id) from t"), "T D:3 C:SELECT 1 Z:I");
}

#[tokio::test]
async fn what_is_past_a_limit_is_refused() {
    let server = Server::start(1).await;
    let mut client = server.session(Role::Reader);
    (0..=STATEMENTS_MAX).for_each(|name| _ = client.parse(&name.to_string(), "show all", &[]));
    assert_eq!(client.sync(), "1 ".repeat(STATEMENTS_MAX) + "E:54000 Z:I");
    (0..=PORTALS_MAX).for_each(|name| _ = client.bind(&name.to_string(), "0", false, &[]));
    assert_eq!(client.sync(), "2 ".repeat(PORTALS_MAX) + "E:54000 Z:I");
    assert_eq!(client.query(&format!("set a.b = '{}'", "x".repeat(20_000))), "E:54000 Z:I");
    assert_eq!(client.raw(b"Q").raw(&(MESSAGE_BYTES_MAX as u32 + 1).to_be_bytes()).answers(), "E:08P01 closed");
}

#[tokio::test]
async fn a_request_to_cancel_may_reach_another_node() {
    let server = Server::start(2).await;
    let (mut client, grid) = (server.session(Role::Reader), server.cluster.grid());
    let slow = "select max(a * b % 1001) from generate_series(1, 1000000) a, generate_series(1, 1000000) b\0";
    client.send(b'Q', slow.as_bytes()).flush();
    for _ in 0..6000 {
        if !grid.running_calls().await.unwrap().is_empty() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let mut other = socket(&server.ports[1]);
    other.write_all(&sized(&[&80_877_102u32.to_be_bytes()[..], &client.key].concat(), 4)).unwrap();
    assert_eq!(other.read(&mut [0]).unwrap(), 0);
    assert!(client.answers().ends_with("E:57014 Z:I"));
    assert_eq!(client.query("select 1"), "T D:1 C:SELECT 1 Z:I");
}
