//! A module that is an interpreter and a script for it. The WIT's `startup` gives the layout.

/// The id of a custom section, and the name of ours with its length.
const CUSTOM: u8 = 0;
const NAME: &[u8] = b"\x0fwasmgrid-script";
const HEADER_BYTES: usize = 8;

/// The last section of such a module. All before it is the interpreter, which many modules share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Script<'a> {
    /// The whole section.
    pub section: &'a [u8],
    /// What it says that the interpreter's SHA-256 is.
    pub interpreter: [u8; 32],
    /// What the interpreter is given.
    pub text: &'a [u8],
}

impl<'a> Script<'a> {
    /// A module's interpreter and its script, or all of it and none.
    pub fn split(module: &'a [u8]) -> (&'a [u8], Option<Self>) {
        let mut rest = module.get(HEADER_BYTES..).unwrap_or_default();
        while let Some((_, after)) = first_section(rest).filter(|(_, after)| !after.is_empty()) {
            rest = after;
        }
        Self::read(rest).map_or((module, None), |script| (&module[..module.len() - rest.len()], Some(script)))
    }

    /// The script that is all of `section`, if it is one.
    pub fn read(section: &'a [u8]) -> Option<Self> {
        let (body, []) = first_section(section).filter(|_| section[0] == CUSTOM)? else { return None };
        let (interpreter, text) = body.strip_prefix(NAME)?.split_first_chunk()?;
        Some(Self { section, interpreter: *interpreter, text })
    }
}

/// Its body, and what follows it.
fn first_section(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    const LENGTH_BYTES_MAX: usize = 5;
    let bytes = bytes.get(1..)?;
    let last = bytes.iter().take(LENGTH_BYTES_MAX).position(|byte| byte & 0x80 == 0)?;
    let length = bytes[..=last].iter().rev().fold(0u64, |length, byte| length << 7 | u64::from(byte & 0x7f));
    bytes[last + 1..].split_at_checked(length.try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_last_section_is_a_script() {
        let interpreter = b"\0asm\x0d\0\x01\0\x01\x02ab";
        let section = [&[CUSTOM, 0xb0 + 4, 0][..], NAME, &[7; 32], b"text"].concat();
        let module = [interpreter, &section[..]].concat();
        let script = Script { section: &section, interpreter: [7; 32], text: b"text" };
        assert_eq!(Script::split(&module), (&interpreter[..], Some(script)));
        for end in 0..module.len() {
            assert_eq!(Script::split(&module[..end]), (&module[..end], None));
        }
        assert_eq!(Script::split(&[&module[..], b"\x01\x00"].concat()).1, None);
    }
}
