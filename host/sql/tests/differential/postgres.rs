//! A PostgreSQL server of the test's own, on loopback, and one connection to it.
//!
//! The simple query protocol is all that is needed, and it gives each column's type beside its text.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use crate::answer::{Answer, Cell};
use crate::server::Server;

const PROTOCOL: u32 = 3 << 16;
const SETTINGS: &str = "listen_addresses=127.0.0.1 unix_socket_directories= fsync=off jit=off autovacuum=off \
    timezone=UTC max_parallel_workers_per_gather=0 statement_timeout=3s log_min_messages=fatal";

/// `same` hides a grouping set's key from PostgreSQL's planner, which otherwise forgets that the set may null it.
/// `attempt` stands in for `try_cast`.
const FUNCTIONS: &str = "
    create function same(anyelement) returns anyelement language plpgsql as 'begin return $1; end';
    create function attempt(anyelement, text) returns text language plpgsql as $$
    declare result text;
    begin
        execute format('select cast($1 as %s)::text', $2) into result using $1;
        return result;
    exception when data_exception then
        return null;
    end $$";

pub struct Postgres {
    connection: BufReader<TcpStream>,
    /// How many rows the last statement wrote.
    pub count: u64,
    _server: Server,
}

impl Postgres {
    pub fn start() -> Self {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
        let password = format!("{:x}", fastrand::u128(..));
        let mut server = Server::create("password", "fuzzer", &password);
        server.start(port, SETTINGS);
        let attempt = |_| log_in(port, &password).inspect_err(|_| std::thread::sleep(Duration::from_millis(50))).ok();
        let connection = (0..1200).find_map(attempt).expect("PostgreSQL starts within a minute");
        let mut postgres = Self { connection, count: 0, _server: server };
        let version = postgres.ask("select current_setting('server_version_num')::int / 10000").unwrap();
        assert_eq!(version, [[Cell::Int(15)]], "the dialect is that of PostgreSQL 15");
        postgres.ask(FUNCTIONS).unwrap();
        postgres
    }

    pub fn ask(&mut self, text: &str) -> Answer {
        self.send(text);
        self.receive()
    }

    /// Starts a query, so that the server works while the caller does.
    pub fn send(&mut self, text: &str) {
        write(self.connection.get_mut(), b"Q", &[text.as_bytes(), b"\0"].concat()).unwrap();
    }

    pub fn receive(&mut self) -> Answer {
        let (mut types, mut rows, mut failure) = (Vec::new(), Vec::new(), None);
        loop {
            let (tag, body) = read(&mut self.connection).expect("PostgreSQL keeps the connection");
            match tag {
                b'T' => types = column_types(&body[2..]),
                b'D' => rows.push(cells(&types, &body[2..])),
                b'C' => {
                    self.count =
                        String::from_utf8_lossy(&body).rsplit([' ', '\0']).find_map(|it| it.parse().ok()).unwrap_or(0)
                }
                b'E' => failure = Some(error_message(&body)),
                b'Z' => return failure.map_or(Ok(rows), Err),
                _ => {}
            }
        }
    }
}

fn log_in(port: u16, password: &str) -> io::Result<BufReader<TcpStream>> {
    let mut stream = BufReader::new(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?);
    stream.get_ref().set_nodelay(true)?;
    write(stream.get_mut(), b"", &[&PROTOCOL.to_be_bytes()[..], b"user\0fuzzer\0database\0postgres\0\0"].concat())?;
    loop {
        match read(&mut stream)? {
            (b'R', method) if method == [0, 0, 0, 3] => {
                write(stream.get_mut(), b"p", format!("{password}\0").as_bytes())?;
            }
            (b'E', body) => return Err(io::Error::other(error_message(&body))),
            (b'Z', _) => return Ok(stream),
            _ => {}
        }
    }
}

fn write(stream: &mut TcpStream, tag: &[u8], body: &[u8]) -> io::Result<()> {
    stream.write_all(&[tag, &(body.len() as u32 + 4).to_be_bytes(), body].concat())
}

fn read(stream: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 5];
    stream.read_exact(&mut head)?;
    let mut body = vec![0; number(&head[1..]) as usize - 4];
    stream.read_exact(&mut body)?;
    Ok((head[0], body))
}

fn number(bytes: &[u8]) -> i32 {
    i32::from_be_bytes(*bytes.first_chunk().unwrap())
}

/// Each column is its name and 18 bytes, with its type's id at the seventh.
fn column_types(mut body: &[u8]) -> Vec<i32> {
    let mut types = Vec::new();
    while let Some(end) = body.iter().position(|&byte| byte == 0) {
        types.push(number(&body[end + 7..]));
        body = &body[end + 19..];
    }
    types
}

fn cells(types: &[i32], mut body: &[u8]) -> Vec<Cell> {
    let cell = |&ty: &i32| {
        let length = usize::try_from(number(body.split_off(..4).unwrap()));
        length.map_or(Cell::Null, |length| Cell::parse(ty, str::from_utf8(body.split_off(..length).unwrap()).unwrap()))
    };
    types.iter().map(cell).collect()
}

fn error_message(body: &[u8]) -> String {
    let message = body.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"M"));
    String::from_utf8_lossy(message.unwrap_or_default()).into_owned()
}
