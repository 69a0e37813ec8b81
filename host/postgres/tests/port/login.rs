//! Who gets in, and what ends a connection.

use std::io::{Read, Write};
use std::time::Instant;

use wasmgrid_model::ErrorKind;
use wasmgrid_net::{Role, issue_certificates, issue_certificates_for};
use wasmgrid_postgres::limits::LOGIN_PENALTY;

use crate::Server;
use crate::client::{sized, socket};

#[tokio::test]
async fn a_user_logs_in_on_any_node_until_it_is_dropped() {
    let server = Server::start(2).await;
    let grid = server.cluster.grid();
    let password = grid.add_user("viewer", Role::Reader).await.unwrap();
    assert_eq!(grid.add_user("viewer", Role::Admin).await.unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert_eq!(grid.add_user("other", Role::Node).await.unwrap_err().kind(), ErrorKind::Refused);
    assert!(server.cluster.connect(Role::Writer).await.add_user("other", Role::Reader).await.is_err());
    assert_eq!(grid.users().await.unwrap(), [("viewer".to_owned(), Role::Reader)]);
    assert_eq!(grid.map().users["viewer"].verifier, "");

    let mut clients = [0, 1].map(|node| server.connect(node, None));
    for client in &mut clients {
        assert!(client.log_in("viewer", &password).1.ends_with("Z:I"));
        assert_eq!(client.query("select current_user"), "T D:viewer C:SELECT 1 Z:I");
        assert_eq!(client.query("create table t (id int)"), "E:42501 Z:I");
    }
    grid.drop_user("viewer").await.unwrap();
    assert_eq!(clients.each_mut().map(|client| client.answers()), ["E:57P01 closed"; 2]);
    assert_eq!(server.connect(1, None).log_in("viewer", &password).1, "E:28P01 closed");
    assert_eq!(grid.drop_user("viewer").await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test]
async fn a_wrong_name_looks_like_a_wrong_password_and_both_are_slow() {
    let server = Server::start(1).await;
    server.cluster.grid().add_user("known", Role::Admin).await.unwrap();
    let started = Instant::now();
    // A certificate stands in for a password only under its role's name.
    let [known, unknown, again] =
        ["known", "admin", "admin"].map(|name| server.connect(0, Some(Role::Reader)).log_in(name, "x"));
    assert!(started.elapsed() >= 3 * LOGIN_PENALTY);
    assert_eq!((known.0.len(), &*known.1), (unknown.0.len(), "E:28P01 closed"));
    assert_eq!((&unknown, &unknown.1), (&again, &known.1));
}

#[tokio::test]
async fn a_connection_needs_tls_and_sends_little_before_its_login() {
    let server = Server::start(1).await;
    let (mut plain, mut answer) = (socket(&server.ports[0]), Vec::new());
    plain.write_all(&sized(b"\0\x03\0\0user\0admin\0\0", 4)).unwrap();
    let _ = plain.read_to_end(&mut answer);
    assert!(answer.escape_ascii().to_string().contains("needs TLS"));
    assert_eq!(server.connect(0, None).raw(&20_000u32.to_be_bytes()).answers(), "E:08P01 closed");
    let mut client = server.connect(0, None);
    client.start_up("admin");
    assert_eq!(client.query("select 1"), "R E:08P01 closed");
}

#[tokio::test]
async fn a_planned_stop_says_why() {
    let mut server = Server::start(1).await;
    let mut client = server.session(Role::Reader);
    server.cluster.stop(0).await;
    assert_eq!(client.answers(), "E:57P01 closed");
}

#[tokio::test]
async fn renewed_certificates_keep_their_hosts() {
    let server = Server::start(1).await;
    let file = server.cluster.credentials_file(Role::Node);
    let (folder, hosts) =
        (file.parent().unwrap(), ["db.example.com", "192.0.2.7", "*.grid.example.com"].map(String::from));
    assert!(issue_certificates_for(folder, &["db:5432".into()]).is_err());
    issue_certificates_for(folder, &hosts).unwrap();
    assert_eq!(issue_certificates(folder).unwrap().hosts, hosts);
    assert_eq!(server.session(Role::Writer).query("select current_user"), "T D:writer C:SELECT 1 Z:I");
}
