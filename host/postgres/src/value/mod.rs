//! Values as they travel, in text or in binary.

mod numeric;
mod read;
mod write;

use wasmgrid_model::{Result, SqlState};

pub use self::read::{Bytes, read};
pub use self::write::{Cell, Cells, Style};
use crate::refused;

/// PostgreSQL counts from 2000, and we from 1970.
const EPOCH_DAYS: i32 = 10_957;
const DAY_MICROS: i64 = 86_400_000_000;
const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * DAY_MICROS;

/// Text as PostgreSQL allows it.
#[inline]
pub fn utf8(bytes: &[u8]) -> Result<&str> {
    let invalid = || refused(SqlState::CHARACTER_NOT_IN_REPERTOIRE, "text must be UTF-8 with no zero byte; convert it");
    str::from_utf8(bytes).ok().filter(|_| !bytes.contains(&0)).ok_or_else(invalid)
}

/// Puts before what `write` adds its length, plus `more`.
#[inline]
pub fn with_length(out: &mut Vec<u8>, more: usize, write: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<()> {
    out.extend_from_slice(&[0; 4]);
    let start = out.len();
    write(out)?;
    let too_long = |_| refused(SqlState::PROGRAM_LIMIT_EXCEEDED, "a row takes at most 2 GiB; select shorter values");
    let length = i32::try_from(out.len() - start + more).map_err(too_long)?;
    out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    Ok(())
}
