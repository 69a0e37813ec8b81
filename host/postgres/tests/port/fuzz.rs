//! Seeded damage to all that the port parses. A panic would end the connection without a word, or give XX000.

use fastrand::Rng;
use wasmgrid_net::Role;

use crate::Server;
use crate::client::sized;

const PIECES: [&[u8]; 16] = [
    b"'",
    b"\"",
    b"\\",
    b"$",
    b"(",
    b")",
    b",",
    b";",
    b"/*",
    b"\n",
    b"\r",
    b"\t",
    b"\\.",
    b"\0",
    b"\xff\xff\xff\xff",
    b"\xc3\xa9",
];

fn damaged(random: &mut Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(..4) {
        let start = random.usize(..=bytes.len());
        let (end, byte) = (bytes.len().min(start + random.usize(..3)), [random.u8(..)]);
        match random.u8(..8) {
            0 => bytes.truncate(start),
            1..4 => bytes[start..end].fill(byte[0]),
            4 => drop(bytes.drain(start..end)),
            _ => drop(bytes.splice(start..end, random.choice(PIECES).unwrap().to_vec())),
        }
    }
    bytes
}

#[track_caller]
fn check(answers: &str, input: &[u8]) {
    assert!(!answers.ends_with("closed") && !answers.contains("E:XX000"), "{answers} for {}", input.escape_ascii());
}

#[tokio::test]
async fn damaged_commands_get_an_answer() {
    let (server, mut random) = (Server::start(1).await, Rng::with_seed(1));
    let mut client = server.session(Role::Reader);
    let commands = [
        "start transaction isolation level repeatable read, read only; savepoint \"a\"\"b\"; rollback to \"a\"\"b\"",
        "set local a.b to E'\\x41\\101''', $q$x$q$, -1.5; show a.b; reset a.b",
        "set time zone 'Europe/Oslo'; set work_mem = '1.5GB'; set session characteristics as transaction read write",
        "select pg_catalog.set_config('a.b', 'c', true) as x, current_setting($1)",
        "copy (select 'a') to stdout with (format csv, header, quote '|', force_quote *, null 'x')",
        "copy public.t (a, b) from stdin with csv header delimiter as ';' force not null a, b",
    ];
    for _ in 0..4000 {
        let command = random.choice(commands).unwrap();
        let text = [&b"rollback;"[..], &damaged(&mut random, command.as_bytes()), b"\0"].concat();
        check(&client.send(b'Q', &text).answers(), &text);
    }
}

#[tokio::test]
async fn damaged_binary_values_get_an_answer() {
    let (server, mut random) = (Server::start(1).await, Rng::with_seed(2));
    let mut client = server.session(Role::Reader);
    let decimal = b"\0\x02\0\0\x40\0\0\x02\0\x0c\x13\x88";
    let array =
        |oid: u32, item: &[u8]| [[1, 1, oid, 2, 1, u32::MAX].map(u32::to_be_bytes).concat(), sized(item, 0)].concat();
    let (decimals, times) = (array(1700, decimal), array(1184, &[1; 8]));
    let values: [(u32, &[u8]); 8] = [
        (1700, decimal),
        (1231, &decimals),
        (1185, &times),
        (1082, &[0, 0, 1, 1]),
        (1083, &[0, 0, 0, 1, 1, 1, 1, 1]),
        (1114, &[1; 8]),
        (1186, &[1; 16]),
        (2950, &[1; 16]),
    ];
    for (oid, value) in values {
        let whole = client.parse("", "select $1", &[oid]).bind("", "", true, &[value]).execute("", 0).sync();
        assert_eq!(whole, format!("1 2 D:{} C:SELECT 1 Z:I", value.escape_ascii()), "{oid}");
        for _ in 0..250 {
            let value = damaged(&mut random, value);
            check(&client.bind("", "", true, &[&value]).execute("", 0).sync(), &value);
        }
    }
}

#[tokio::test]
async fn a_decimal_has_one_value_in_text_and_in_binary() {
    let (server, mut random) = (Server::start(1).await, Rng::with_seed(3));
    let mut client = server.session(Role::Reader);
    client.parse("", "select $1::text", &[1700]).sync();
    for _ in 0..300 {
        let (whole, places) = (random.usize(1..=5), random.usize(..=4));
        let mut group = |at| if at > 0 && random.bool() { 0 } else { random.u16(1000..10_000) };
        let groups: Vec<u16> = (0..whole + places).map(&mut group).collect();
        let head = [groups.len() as u16, whole as u16 - 1, 0, 4 * places as u16];
        let value: Vec<u8> = head.iter().chain(&groups).flat_map(|word| word.to_be_bytes()).collect();
        let mut text: String = groups.iter().map(|group| format!("{group:04}")).collect();
        text.insert_str(4 * whole, if places > 0 { "." } else { "" });
        assert_eq!(client.bind("", "", true, &[&value]).execute("", 0).sync(), format!("2 D:{text} C:SELECT 1 Z:I"));
    }
}

#[tokio::test]
async fn damaged_rows_give_the_same_answer_however_they_are_cut() {
    let (server, mut random) = (Server::start(1).await, Rng::with_seed(4));
    let mut client = server.session(Role::Admin);
    client.query("create table t (id int primary key, name text) with (partitions = 1, memory_only = true)");
    let binary =
        [&b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x02"[..], &sized(&[0, 0, 0, 1], 0), &sized(b"a", 0), b"\xff\xff"]
            .concat();
    for (options, rows, count) in [
        ("", &b"1\ta\\tb\\101\\x4\\\\\r\n2\t\\N\n3\tx\\\ny\n\\.\n"[..], 3),
        ("csv header", b"id,name\r\n1,\"a,\"\"b\n\"\n2,\n3,x\"\"y", 3),
        ("(format csv, escape '\\', header match)", b"id,name\n1,\"a\\\"\\\\\n\\b\"\n", 1),
        ("binary", &binary, 1),
    ] {
        let mut copy = |rows: &[u8], piece: usize| {
            client.send(b'Q', format!("begin; copy t from stdin {options}; copy t to stdout\0").as_bytes());
            rows.chunks(piece).for_each(|piece| _ = client.send(b'd', piece));
            let answers = client.send(b'c', b"").answers();
            client.query("rollback");
            answers
        };
        assert!(copy(rows, 1).starts_with(&format!("C:BEGIN G C:COPY {count} H")), "{options}");
        for _ in 0..200 {
            let rows = damaged(&mut random, rows);
            let whole = copy(&rows, 1000);
            check(&whole, &rows);
            assert_eq!(whole, copy(&rows, random.usize(1..4)), "{}", rows.escape_ascii());
        }
    }
}

#[tokio::test]
async fn damaged_messages_get_an_answer() {
    let (server, mut random) = (Server::start(1).await, Rng::with_seed(5));
    let mut client = server.session(Role::Reader);
    let messages: [(u8, &[u8]); 6] = [
        (b'P', b"\0show all\0\0\x01\0\0\0\x17"),
        (b'B', b"\0\0\0\x01\0\0\0\x01\0\0\0\x017\0\x02\0\x01\0\0"),
        (b'D', b"P\0"),
        (b'E', b"\0\0\0\0\x01"),
        (b'C', b"S\0"),
        (b'd', b"1"),
    ];
    for _ in 0..600 {
        let victim = random.usize(..messages.len());
        for (at, (tag, body)) in messages.into_iter().enumerate() {
            client.send(tag, &if at == victim { damaged(&mut random, body) } else { body.to_vec() });
        }
        match client.sync() {
            answers if answers.ends_with("E:08P01 closed") => client = server.session(Role::Reader),
            answers => check(&answers, messages[victim].1),
        }
    }
}

#[tokio::test]
async fn damaged_logins_get_an_answer() {
    let (server, mut random) = (Server::start(1).await, Rng::with_seed(6));
    let mut start = |certified: bool| {
        let mut client = server.connect(0, certified.then_some(Role::Reader));
        if certified {
            let rest = damaged(&mut random, b"options\0-c a.b=c\\ d --work-mem=1GB\0_pq_.x\0y\0timezone\0UTC\0\0");
            client.raw(&sized(&[&b"\0\x03\0\x02user\0reader\0"[..], &rest].concat(), 4));
        } else {
            client.start_up("nobody");
            client.send(b'p', &damaged(&mut random, &[&b"SCRAM-SHA-256\0"[..], &sized(b"n,,n=,r=abc", 0)].concat()));
            client.send(b'p', &damaged(&mut random, b"c=biws,r=abc,p=AAAA"));
        }
        client.flush();
        client
    };
    let clients: Vec<_> = (0..100).map(|number| start(number % 2 == 0)).collect();
    for answers in clients.into_iter().map(|mut client| client.answers()) {
        assert!(answers.ends_with("Z:I") || answers.contains("E:"), "{answers}");
    }
}
