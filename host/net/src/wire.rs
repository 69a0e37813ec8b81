//! Holds the wire format to `wire.txt`, which has a line for each thing that another release depends on, after the
//! version that brought it: every type that is serialised, the sizes of the messages, and the bytes of some.

use std::collections::BTreeMap;
use std::path::Path;

use quote::ToTokens;
use syn::{Attribute, Fields, Item};
use wasmgrid_model::{
    CacheId, ChangeKind, Error, GroupId, NodeId, PackedRow, PartitionId, Stamp, VERSION, WriteId, affinity_hash,
};
use wasmgrid_record::{Type, ValueRef};

use crate::frame::{Context, Header, Kind, encode, encode_last, encode_request};
use crate::message::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/wire.txt");
/// Those whose types travel, from the workspace's root.
const CRATES: [&str; 7] =
    ["guest-sdk/record", "host/model", "host/store", "host/net", "host/cluster", "host/expr", "host/sql"];
const RULE: &str = "A release may only add types, and variants that are boxed and come last. Raise `VERSION` if the \
                    last release has it, and run this test with UPDATE_WIRE=1.";

/// Each line, with the version that brought it.
type Lines = BTreeMap<String, u32>;

#[test]
fn the_format_is_the_one_that_was_announced() {
    let (root, mut now) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), Vec::new());
    for name in CRATES {
        read_folder(&root.join(name).join("src"), name.rsplit('/').next().unwrap(), &mut now);
    }
    now.extend(sizes().into_iter().chain(samples()));
    let text = std::fs::read_to_string(FIXTURE).unwrap();
    let split = |line: &str| line.split_once(' ').map(|(version, rest)| (rest.to_owned(), version.parse().unwrap()));
    let announced: Lines = text.lines().filter_map(split).collect();
    let updated = update(&announced, now, VERSION).unwrap_or_else(|lost| panic!("{lost:#?} must stay. {RULE}"));
    if std::env::var_os("UPDATE_WIRE").is_some() {
        let text: String = updated.iter().map(|(line, version)| format!("{version} {line}\n")).collect();
        return std::fs::write(FIXTURE, text).unwrap();
    }
    let only = |of: &Lines, not: &Lines| of.keys().filter(|it| !not.contains_key(*it)).cloned().collect::<Vec<_>>();
    assert!(updated == announced, "{:#?} became {:#?}. {RULE}", only(&announced, &updated), only(&updated, &announced));
}

#[test]
fn a_later_version_may_add_a_last_variant_and_change_nothing() {
    let lines = |source: &str| {
        let mut lines = Vec::new();
        read_items(&syn::parse_file(&format!("#[derive(rkyv::Archive)] {source}")).unwrap().items, "net", &mut lines);
        lines
    };
    for (first, later, is_allowed) in [
        ("enum A { B(u32) }", "enum A { /** Words. */ B(u32), C(Box<D>) }", true),
        ("enum A { B(u32) }", "enum A { C(Box<D>), B(u32) }", false),
        ("enum A { B(u32) }", "enum A { B(u64) }", false),
        ("struct A { b: u32 }", "struct A { b: u32, c: u32 }", false),
        ("struct A { b: u32 }", "struct A { #[rkyv(with = Skip)] b: u32 }", false),
    ] {
        let announced = update(&Lines::new(), lines(first), 2).unwrap();
        assert_eq!(update(&announced, lines(later), 3).is_ok(), is_allowed, "{later}");
    }
}

/// Fails with the lines of earlier versions that are gone.
fn update(announced: &Lines, now: Vec<String>, version: u32) -> Result<Lines, Vec<String>> {
    let date = |line: String| (line.clone(), announced.get(&line).copied().unwrap_or(version));
    let updated: Lines = now.into_iter().map(date).collect();
    let lost = announced.iter().filter(|&(line, &since)| since < version && !updated.contains_key(line));
    let lost: Vec<String> = lost.map(|(line, _)| line.clone()).collect();
    if lost.is_empty() { Ok(updated) } else { Err(lost) }
}

fn read_folder(folder: &Path, name: &str, lines: &mut Vec<String>) {
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            read_folder(&path, name, lines);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            read_items(&syn::parse_file(&std::fs::read_to_string(path).unwrap()).unwrap().items, name, lines);
        }
    }
}

fn read_items(items: &[Item], name: &str, lines: &mut Vec<String>) {
    let serialises = |tokens: &dyn ToTokens| ["Archive", "Serialize"].iter().any(|it| text(tokens).contains(it));
    let travels = |attrs: &[Attribute]| attrs.iter().any(|it| !it.path().is_ident("doc") && serialises(it));
    let mut makers = Vec::new();
    for item in items {
        match item {
            Item::Struct(it) if travels(&it.attrs) => {
                lines.push(format!("{name} {}{}{}", it.ident, marks(&it.attrs), fields(&it.fields)));
            }
            Item::Enum(it) if travels(&it.attrs) => lines.extend(it.variants.iter().enumerate().map(|(at, one)| {
                let variant = format!("{}{}{}", one.ident, marks(&one.attrs), fields(&one.fields));
                format!("{name} {}{} {at:02} {variant}", it.ident, marks(&it.attrs))
            })),
            Item::Macro(it) if it.ident.is_some() && serialises(&it.mac.tokens) => makers.extend(it.ident.clone()),
            // A macro that makes such types has a row for each type or variant.
            Item::Macro(it) if makers.iter().any(|maker| it.mac.path.is_ident(maker)) => {
                let words = it.mac.tokens.clone().into_iter().map(|token| text(&token));
                let words: Vec<String> = words.filter(|word| word != "#" && !word.starts_with("[doc")).collect();
                let rows = words.split(|word| word == ";").filter(|row| !row.is_empty()).enumerate();
                lines.extend(rows.map(|(at, row)| format!("{name} {}! {at:02} {}", text(&it.mac.path), row.join(" "))));
            }
            _ => {}
        }
    }
}

fn fields(fields: &Fields) -> String {
    let field = |it: &syn::Field| {
        let name = it.ident.as_ref().map_or(String::new(), |name| format!("{name}:"));
        format!(" {}{name}{}", marks(&it.attrs), text(&it.ty))
    };
    fields.iter().map(field).collect()
}

/// The attributes that bear on the encoding.
fn marks(attrs: &[Attribute]) -> String {
    attrs.iter().filter(|it| ["serde", "rkyv"].iter().any(|name| it.path().is_ident(name))).map(|it| text(it)).collect()
}

fn text(tokens: &dyn ToTokens) -> String {
    tokens.to_token_stream().to_string().replace(' ', "")
}

/// A new variant that is larger than the others would move them all.
fn sizes() -> Vec<String> {
    macro_rules! sizes {
        ($($ty:ty),*) => {
            vec![$(format!("size {} {}", stringify!($ty), size_of::<rkyv::Archived<$ty>>())),*]
        };
    }
    sizes! {
        Request, Response, AdminRequest, AdminResponse, DataRequest, DataResponse, FeedRequest, FeedResponse,
        JobRequest, JobResponse, PeerRequest, PeerResponse, ScanRequest, ScanResponse, SqlRequest, SqlResponse,
        TransactionRequest, TransactionResponse, Error, wasmgrid_model::Entry, wasmgrid_model::Definition,
        wasmgrid_record::Column
    }
}

/// These show a change in what is packed by hand, or in a library.
fn samples() -> Vec<String> {
    let context = Context { map_index: 1, to: NodeId(2), stamp: Stamp { map_index: 3, counter: 4 } };
    let frame = |kind, message: &[u8]| {
        let mut bytes = Vec::new();
        Header { kind, call: 5, context }.write(message, &mut Context::default(), &mut bytes);
        bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>()
    };
    let cells = [(0, Type::Int, ValueRef::Int(-47)), (1, Type::Text, ValueRef::Text("a longer text"))];
    let (at, row) = (PartitionId::new(GroupId(6), 7), PackedRow::new(CacheId(8), ChangeKind::Put, cells.into_iter()));
    let requests: [(&str, Request); 3] = [
        ("get", OneGet::pack(at, CacheId(8), &[0, 1], cells.into_iter().map(|(.., cell)| cell))),
        ("put", DataRequest::WriteOne { id: WriteId::Auto { caller: 9, stamp: 10 }, row }.into()),
        ("map", AdminRequest::Map { known: 11 }.into()),
    ];
    let mut frames = requests.map(|(name, request)| (name, encode_request(&request, frame).unwrap())).to_vec();
    frames.push(("row", encode_last(&DataResponse::Row(vec![12]).into(), frame).unwrap()));
    frames.push(("written", encode_last(&DataResponse::Written(13).into(), frame).unwrap()));
    frames.push(("error", encode(&Error::refused("a longer message"), |bytes| frame(Kind::Failed, bytes)).unwrap()));
    frames.push(("hashes", cells.map(|(.., cell)| format!("{:016x}", affinity_hash(cell))).concat()));
    frames.into_iter().map(|(name, bytes)| format!("bytes {name} {bytes}")).collect()
}
