//! Bytes to and from text.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use md5::{Digest, Md5};
use wasmgrid_model::{Error, Result, SqlState};

use super::overload::{Overload, function};
use crate::SqlType::{Bytes, Text};
use crate::text_form::{invalid, read_escaped, read_hex};
use crate::{brief, fail};

/// The bytes that fill a line of 76 characters.
const BASE64_LINE_BYTES: usize = 57;

pub(super) static ALL: &[Overload] = &[
    function("md5", &[Text], Text, |call| call.map(|text: &str| hex::encode(Md5::digest(text)))),
    function("md5", &[Bytes], Text, |call| call.map(|bytes: &[u8]| hex::encode(Md5::digest(bytes)))),
    function("encode", &[Bytes, Text], Text, |call| {
        call.map(|bytes: &[u8], format: &str| call.budget.room(bytes.len()).and_then(|()| encode(bytes, format)))
    }),
    function("decode", &[Text, Text], Bytes, |call| call.map(decode)),
    function("convert_to", &[Text, Text], Bytes, |call| {
        call.map(|text: &str, encoding: &str| check_utf8(encoding).map(|()| text.as_bytes().to_vec()))
    }),
    function("convert_from", &[Bytes, Text], Text, |call| {
        call.map(|bytes: &[u8], encoding: &str| {
            check_utf8(encoding)?;
            String::from_utf8(bytes.to_vec())
                .map_err(|_| fail("the bytes are not UTF-8").with_state(SqlState::CHARACTER_NOT_IN_REPERTOIRE))
        })
    }),
];

fn check_utf8(encoding: &str) -> Result<()> {
    match encoding.to_ascii_lowercase().as_str() {
        "utf8" | "utf-8" => Ok(()),
        _ => Err(fail(format!("the encoding '{}' is not supported; text is always 'UTF8'", brief(encoding)))
            .with_state(SqlState::FEATURE_NOT_SUPPORTED)),
    }
}

fn encode(bytes: &[u8], format: &str) -> Result<String> {
    let line = |bytes: &[u8]| STANDARD.encode(bytes) + if bytes.len() == BASE64_LINE_BYTES { "\n" } else { "" };
    let escaped = |byte: &u8| match byte {
        0 | 128.. => format!("\\{byte:03o}"),
        b'\\' => "\\\\".into(),
        _ => char::from(*byte).into(),
    };
    match format.to_ascii_lowercase().as_str() {
        "hex" => Ok(hex::encode(bytes)),
        "base64" => Ok(bytes.chunks(BASE64_LINE_BYTES).map(line).collect()),
        "escape" => Ok(bytes.iter().map(escaped).collect()),
        _ => Err(unknown_format(format)),
    }
}

fn decode(text: &str, format: &str) -> Result<Vec<u8>> {
    match format.to_ascii_lowercase().as_str() {
        "hex" => read_hex(text),
        "base64" => {
            STANDARD.decode(text.replace([' ', '\t', '\n', '\r'], "")).map_err(|_| invalid("run of base64", text))
        }
        "escape" => read_escaped(text),
        _ => Err(unknown_format(format)),
    }
}

fn unknown_format(format: &str) -> Error {
    fail(format!("there is no encoding '{}'; write 'hex', 'base64' or 'escape'", brief(format)))
        .with_state(SqlState::INVALID_PARAMETER_VALUE)
}
