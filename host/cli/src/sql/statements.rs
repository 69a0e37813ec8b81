//! Cuts typed or piped text into statements.

/// Some text, cut at each `;` that is outside quotes and comments. Statements with no code in them are left out.
#[derive(Debug, Default, PartialEq)]
pub struct Statements<'a> {
    /// Those that a `;` ends.
    pub ended: Vec<&'a str>,
    /// The last, if none does.
    pub open: Option<&'a str>,
}

impl<'a> Statements<'a> {
    pub fn all(self) -> impl Iterator<Item = &'a str> {
        self.ended.into_iter().chain(self.open)
    }
}

pub fn split(text: &str) -> Statements<'_> {
    /// What opens and closes each kind of span, and whether it is code. A doubled quote is two spans in a row.
    const SPANS: [(&str, &str, bool); 5] =
        [("'", "'", true), ("\"", "\"", true), ("`", "`", true), ("--", "\n", false), ("/*", "*/", false)];
    let (mut statements, mut start, mut at, mut has_code) = (Statements::default(), 0, 0, false);
    while let Some(next) = text[at..].chars().next() {
        if let Some((open, close, is_code)) = SPANS.iter().find(|(open, ..)| text[at..].starts_with(open)) {
            let inside = at + open.len();
            let end = text[inside..].find(close).map(|length| inside + length + close.len());
            has_code |= *is_code || end.is_none() && *close != "\n";
            at = end.unwrap_or(text.len());
            continue;
        }
        if next == ';' {
            statements.ended.extend(std::mem::take(&mut has_code).then(|| text[start..at].trim()));
            start = at + 1;
        } else {
            has_code |= !next.is_whitespace();
        }
        at += next.len_utf8();
    }
    statements.open = has_code.then(|| text[start..].trim());
    statements
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bare_semicolon_ends_a_statement() {
        let text = "select 'a;''b', \"é;\"; ; -- no; more\nselect /* ; */ 2;\n-- done;";
        let ended = vec!["select 'a;''b', \"é;\"", "-- no; more\nselect /* ; */ 2"];
        assert_eq!(split(text), Statements { ended, open: None });
    }

    #[test]
    fn an_unclosed_quote_or_comment_leaves_it_open() {
        for text in ["select 1", "select ';", "/* select 1;"] {
            assert_eq!(split(text), Statements { ended: Vec::new(), open: Some(text) });
        }
    }
}
