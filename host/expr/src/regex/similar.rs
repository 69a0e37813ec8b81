//! `SIMILAR TO`'s patterns, as regular expressions.

use wasmgrid_model::Result;

use crate::fail;

pub(crate) fn from_similar(pattern: &str, escape: Option<char>) -> Result<String> {
    let (mut regex, mut letters) = (String::from("^(?:"), pattern.chars());
    while let Some(letter) = letters.next() {
        match letter {
            _ if Some(letter) == escape => match letters.next() {
                Some('"') | None => {
                    return Err(fail("in SIMILAR TO, the escape character cannot be last, or precede \""));
                }
                Some(escaped) => regex.extend(['\\', escaped]),
            },
            '[' => {
                let rest = letters.as_str();
                let class = class_length(rest).map(|length| &rest[..length]);
                let class = class.filter(|class| !class.contains(|letter| letter == '\\' || Some(letter) == escape));
                let class = class.ok_or_else(|| fail("in SIMILAR TO, a [ must be closed, with no escape within"))?;
                regex.extend(["[", class]);
                letters = rest[class.len()..].chars();
            }
            '%' => regex += ".*",
            '_' => regex += ".",
            '(' => regex += "(?:",
            '\\' | '.' | '^' | '$' => regex.extend(['\\', letter]),
            _ => regex.push(letter),
        }
    }
    Ok(regex + ")$")
}

/// The bytes from after a `[` to after its `]`.
fn class_length(text: &str) -> Option<usize> {
    let rest = text.strip_prefix('^').unwrap_or(text);
    let mut rest = rest.strip_prefix(']').unwrap_or(rest);
    loop {
        rest = &rest[rest.find(['[', ']'])?..];
        match rest.strip_prefix(']') {
            Some(after) => return Some(text.len() - after.len()),
            None => rest = rest.strip_prefix("[:")?.split_once(":]")?.1,
        }
    }
}
