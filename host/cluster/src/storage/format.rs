//! What every file has: a header with the format's version, and checksums.
//!
//! A file that fails a check gives [`io::ErrorKind::InvalidData`]; one from a later release gives
//! [`io::ErrorKind::Unsupported`].

use std::io::{self, Read, Write};

/// The format of `raft`. It is raised whenever a release writes something that the one before cannot read. The log and
/// `identity` have [`FOLDER_VERSION`], and files of rows have one of their own.
pub(super) const VERSION: u32 = 1;
/// The format of a node's folder as a whole. `identity` is read first and written first, so an earlier release stops
/// at it before it changes anything.
pub(super) const FOLDER_VERSION: u32 = 2;
/// The magic, the version, and the checksum of both.
pub(super) const HEADER_BYTES: usize = 16;
const MAGIC: &[u8; 8] = b"wasmgrid";
/// Stands for a length, and ends the file.
const END: u32 = u32::MAX;

/// The start of a file of this version.
pub(super) fn header(version: u32) -> Vec<u8> {
    seal(&[&MAGIC[..], &version.to_le_bytes()].concat())
}

/// Refuses the start of a file that is not ours, or is too new.
pub(super) fn check_header(bytes: &[u8; HEADER_BYTES]) -> io::Result<()> {
    version_of(bytes, VERSION).map(drop)
}

/// As [`check_header`], for a kind of file whose formats go up to `newest`. Gives its format.
pub(super) fn version_of(bytes: &[u8; HEADER_BYTES], newest: u32) -> io::Result<u32> {
    let version = unseal(bytes).and_then(|bytes| bytes.strip_prefix(MAGIC)?.try_into().ok()).map(u32::from_le_bytes);
    match version.ok_or_else(|| corrupt("its header is not that of a wasmgrid file"))? {
        version if version <= newest => Ok(version),
        newer => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!(
                "it has the newer format {newer}, and this release reads up to {newest}; run the release that wrote it"
            ),
        )),
    }
}

pub(super) fn to_bytes(value: &impl serde::Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

pub(super) fn from_bytes<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(corrupt)
}

/// The bytes, then their checksum.
pub(super) fn seal(bytes: &[u8]) -> Vec<u8> {
    [bytes, &crc32fast::hash(bytes).to_le_bytes()].concat()
}

/// What was sealed, if it is unchanged.
pub(super) fn unseal(sealed: &[u8]) -> Option<&[u8]> {
    let (bytes, checksum) = sealed.split_last_chunk()?;
    (crc32fast::hash(bytes) == u32::from_le_bytes(*checksum)).then_some(bytes)
}

/// Says that a file's contents are wrong.
pub(crate) fn corrupt(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// Whether the file is missing or corrupt, as opposed to unreadable for now.
pub(crate) fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
}

/// Names a file, and what is wrong with it.
pub(crate) fn describe(path: &std::path::Path, error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => format!("{} is missing", path.display()),
        io::ErrorKind::UnexpectedEof => format!("{} is corrupt: it ends early", path.display()),
        io::ErrorKind::InvalidData => format!("{} is corrupt: {error}", path.display()),
        _ => format!("cannot use {}: {error}", path.display()),
    }
}

/// Writes a header, frames and an end mark. Each checksum covers all frames so far, so none can be dropped or moved.
pub(super) struct FrameWriter<W> {
    out: W,
    checksum: crc32fast::Hasher,
}

impl<W: Write> FrameWriter<W> {
    pub fn new(mut out: W, version: u32) -> io::Result<Self> {
        out.write_all(&header(version))?;
        Ok(Self { out, checksum: crc32fast::Hasher::new() })
    }

    pub fn write(&mut self, frame: &[u8]) -> io::Result<()> {
        let length = u32::try_from(frame.len()).ok().filter(|&length| length != END);
        self.put(length.ok_or_else(|| io::Error::other("a frame is larger than 4 GiB"))?, frame)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.put(END, &[])?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn put(&mut self, length: u32, frame: &[u8]) -> io::Result<()> {
        self.checksum.update(&length.to_le_bytes());
        self.checksum.update(frame);
        self.out.write_all(&[length.to_le_bytes(), self.checksum.clone().finalize().to_le_bytes()].concat())?;
        self.out.write_all(frame)
    }
}

/// Reads what a [`FrameWriter`] wrote. No frame is handed out before its checksum has passed.
pub(super) struct FrameReader<R> {
    input: R,
    version: u32,
    checksum: crc32fast::Hasher,
}

impl<R: Read> FrameReader<R> {
    pub fn new(mut input: R, newest: u32) -> io::Result<Self> {
        let version = version_of(&read_array(&mut input)?, newest)?;
        Ok(Self { input, version, checksum: crc32fast::Hasher::new() })
    }

    /// The file's format.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The next frame, or none at the end mark.
    pub fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        /// A corrupt length costs no more memory than this, or than the file has bytes.
        const TRUSTED_BYTES_MAX: u32 = 8 << 20;
        let length = u32::from_le_bytes(read_array(&mut self.input)?);
        let expected = u32::from_le_bytes(read_array(&mut self.input)?);
        let mut frame = Vec::new();
        if length != END {
            frame.resize(length.min(TRUSTED_BYTES_MAX) as usize, 0);
            self.input.read_exact(&mut frame)?;
            (&mut self.input).take(length.saturating_sub(TRUSTED_BYTES_MAX).into()).read_to_end(&mut frame)?;
        }
        self.checksum.update(&length.to_le_bytes());
        self.checksum.update(&frame);
        if self.checksum.clone().finalize() != expected {
            return Err(corrupt("a checksum does not match"));
        }
        Ok((length != END).then_some(frame))
    }

    /// The next frame, which must be there.
    pub fn expect(&mut self) -> io::Result<Vec<u8>> {
        self.read()?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }
}

pub(super) fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
