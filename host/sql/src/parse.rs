//! From text to a syntax tree, refusing what is not of a bearable size.

use std::collections::{BTreeMap, HashMap};
use std::ops::ControlFlow;

use wasmgrid_expr::Dialect;
use wasmgrid_expr::sqlparser::ast::{self, ObjectName, Query, Select, SetExpr, Statement, Visit, Visitor};
use wasmgrid_expr::sqlparser::keywords::Keyword;
use wasmgrid_expr::sqlparser::parser::{Parser, ParserError};
use wasmgrid_expr::sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};
use wasmgrid_model::lexer::{self, Kind};
use wasmgrid_model::{Error, Result, SqlState};

use crate::limits::{
    EXPRESSION_DEPTH_MAX, NESTING_MAX, PARAMETERS_MAX, QUERY_BYTES_MAX, RELATIONS_MAX, WORDS_MAX, WRITE_TEXT_BYTES_MAX,
};
use crate::plan::Exclusion;

const SHOW_TABLES: &str = "select cache_name as table_name from sys.caches order by lower(cache_name)";
/// How a window's frame can end. The parser does not know these.
const EXCLUSIONS: [(&str, Exclusion); 4] = [
    ("exclude no others", Exclusion::Nothing),
    ("exclude current row", Exclusion::CurrentRow),
    ("exclude group", Exclusion::Group),
    ("exclude ties", Exclusion::Ties),
];

/// One query, with every name in lower case. An `INSERT`, `UPDATE` or `DELETE` is the body of one.
pub struct Parsed {
    pub query: Box<Query>,
    pub mode: Mode,
    /// The highest `$n` in it.
    pub parameters: usize,
    pub spelling: Spelling,
}

/// What to do with a query.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Run,
    Explain,
    Analyze,
}

/// The names that were not written in lower case, by where they start.
pub struct Spelling(BTreeMap<Location, String>);

impl Spelling {
    /// That of a text in lower case.
    pub const NONE: Self = Self(BTreeMap::new());

    /// A name as it was written.
    pub fn of(&self, name: &ast::Ident) -> String {
        self.0.get(&name.span.start).unwrap_or(&name.value).clone()
    }
}

/// Reads a query or a write.
pub fn parse(text: &str) -> Result<Parsed> {
    let (statement, spelling, parameters) = statement(text)?;
    let (statement, mode) = match statement {
        Statement::Explain { statement, analyze, format: None, options: None, .. } => {
            (*statement, if analyze { Mode::Analyze } else { Mode::Explain })
        }
        Statement::Explain { .. } => return Err(unsupported("write EXPLAIN or EXPLAIN ANALYZE, with no options")),
        statement => (statement, Mode::Run),
    };
    let query = match statement {
        Statement::Query(query) => query,
        Statement::Insert(_) => query_of(SetExpr::Insert(statement)),
        Statement::Update(_) => query_of(SetExpr::Update(statement)),
        Statement::Delete(_) => query_of(SetExpr::Delete(statement)),
        Statement::Merge(_) => return Err(unsupported("MERGE is not supported; write INSERT … ON CONFLICT")),
        other => {
            let command = first_word(&other.to_string());
            return Err(unsupported(format!(
                "{command} cannot run here, where only SELECT, INSERT, UPDATE and DELETE do"
            )));
        }
    };
    match query.visit(&mut Measure::default()) {
        ControlFlow::Continue(()) => Ok(Parsed { query, mode, parameters, spelling }),
        ControlFlow::Break(error) => Err(error),
    }
}

/// Reads any one statement, and gives the highest `$n` in it too.
pub fn statement(text: &str) -> Result<(Statement, Spelling, usize)> {
    check_length(text)?;
    if Kind::of(text) == Kind::Session {
        return Err(of_session(&first_word(text)));
    }
    let mut tokens = Tokenizer::new(&Dialect, text).tokenize_with_location().map_err(syntax)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    let spelling = lower_names(&mut tokens);
    if after_words(&tokens, "show tables").is_some_and(|rest| rest.iter().all(|it| it.token == Token::SemiColon)) {
        return statement(SHOW_TABLES);
    }
    if tokens.iter().all(|token| token.token == Token::SemiColon) {
        return Err(Error::refused("the query is empty; try `select * from sys.caches`"));
    }
    if count_words(&tokens) > WORDS_MAX {
        return Err(too_large(format_args!("has at most {WORDS_MAX} words and symbols")));
    }
    let parameters = tokens.iter().try_fold(0, |most, token| parameter(token).map(|number| number.max(most)))?;
    move_exclusions(&mut tokens);
    simplify_locks(&mut tokens);

    let mut parser = Parser::new(&Dialect).with_recursion_limit(NESTING_MAX).with_tokens_with_locations(tokens);
    match <[Statement; 1]>::try_from(parser.parse_statements().map_err(syntax)?) {
        Ok([statement]) => Ok((statement, spelling, parameters)),
        Err(_) => Err(Error::refused("send one statement at a time").with_state(SqlState::SYNTAX_ERROR)),
    }
}

/// Refuses an expression that is too deep or large for a query.
#[cfg(feature = "cluster")]
pub fn check_size(expr: &ast::Expr) -> Result<()> {
    expr.visit(&mut Measure::default()).break_value().map_or(Ok(()), Err)
}

/// What a statement is called in messages.
pub fn first_word(text: &str) -> String {
    lexer::tokens(text).find(|token| !token.is(";")).map_or_else(String::new, |token| token.text.to_ascii_uppercase())
}

/// The error for a statement that only a session can run.
pub fn of_session(command: &str) -> Error {
    unsupported(format!(
        "{command} cannot run here, as it needs a session, such as the PostgreSQL port has; for a transaction, use the \
         shell or `grid.transaction`"
    ))
}

fn unsupported(message: impl Into<String>) -> Error {
    Error::refused(message).with_state(SqlState::FEATURE_NOT_SUPPORTED)
}

fn query_of(body: SetExpr) -> Box<Query> {
    let (with, order_by, limit_clause, fetch, locks, for_clause, settings, format_clause, pipe_operators) =
        Default::default();
    let body = Box::new(body);
    Box::new(Query {
        with,
        body,
        order_by,
        limit_clause,
        fetch,
        locks,
        for_clause,
        settings,
        format_clause,
        pipe_operators,
    })
}

fn check_length(text: &str) -> Result<()> {
    if text.len() <= QUERY_BYTES_MAX {
        return Ok(());
    }
    if Kind::of(text) != Kind::Write {
        return Err(too_large(format_args!("is at most {QUERY_BYTES_MAX} bytes long")));
    }
    // The parser keeps a token for each space, too.
    let count = |(count, end), token: lexer::Token<'_>| (count + 1 + token.start - end, token.start + token.text.len());
    if text.len() <= WRITE_TEXT_BYTES_MAX {
        let (count, end) = lexer::tokens(text).fold((0, 0), count);
        if count + text.len() - end <= QUERY_BYTES_MAX {
            return Ok(());
        }
    }
    Err(too_large(format_args!(
        "that writes has at most {WRITE_TEXT_BYTES_MAX} bytes, and {QUERY_BYTES_MAX} values, words, symbols and spaces"
    )))
}

/// The rows of a `VALUES` lie side by side in the tree, so only the longest counts.
fn count_words(tokens: &[TokenWithSpan]) -> usize {
    // For each list that is open: its depth, the count before it, and the highest at the end of a row.
    let (mut count, mut depth, mut lists) = (0, 0usize, Vec::<(usize, usize, usize)>::new());
    for (at, token) in tokens.iter().enumerate() {
        let goes_on = at > 0
            && matches!((&tokens[at - 1].token, &token.token), (Token::RParen, Token::Comma) | (_, Token::LParen));
        match (lists.last_mut().filter(|list| list.0 == depth), &token.token) {
            (Some((_, before, highest)), Token::Comma) if goes_on => (count, *highest) = (*before, count.max(*highest)),
            (Some((_, _, highest)), _) if !goes_on => {
                count = count.max(*highest);
                lists.pop();
            }
            _ => {}
        }
        match &token.token {
            Token::Number(..) | Token::SingleQuotedString(_) | Token::Placeholder(_) | Token::Comma => continue,
            Token::LParen => depth += 1,
            Token::RParen => depth = depth.saturating_sub(1),
            Token::Word(word) if word.keyword == Keyword::VALUES => lists.push((depth, count, count)),
            _ => {}
        }
        count += 1;
    }
    // Any call may be folded to a long value, so those count in every row.
    let is_call = |it: &&[TokenWithSpan]| {
        matches!((&it[1].token, &it[2].token), (Token::Word(_), Token::LParen)) && it[0].token != Token::DoubleColon
    };
    lists.iter().fold(count.max(tokens.windows(3).filter(is_call).count()), |count, (.., highest)| count.max(*highest))
}

/// Writes `FOR NO KEY UPDATE` and `FOR KEY SHARE` as the stronger locks that the parser knows, and that rows get anyway.
fn simplify_locks(tokens: &mut Vec<TokenWithSpan>) {
    for (words, extra) in [("for no key update", 2), ("for key share", 1)] {
        let starts_it = |it: &TokenWithSpan| matches!(&it.token, Token::Word(word) if word.keyword == Keyword::FOR);
        let mut from = 0;
        while let Some(at) =
            (from..tokens.len()).find(|&at| starts_it(&tokens[at]) && after_words(&tokens[at..], words).is_some())
        {
            tokens.drain(at + 1..=at + extra);
            from = at;
        }
    }
}

/// The number of the parameter that a token is, or 0.
fn parameter(token: &TokenWithSpan) -> Result<usize> {
    let Token::Placeholder(name) = &token.token else { return Ok(0) };
    let number = name.strip_prefix('$').and_then(|digits| digits.parse().ok());
    number.filter(|number| (1..=PARAMETERS_MAX).contains(number)).ok_or_else(|| {
        Error::refused(format!("`{name}`{} is not a parameter; write $1 to ${PARAMETERS_MAX}", token.span.start))
    })
}

/// Names ignore case, even in quotes.
fn lower_names(tokens: &mut [TokenWithSpan]) -> Spelling {
    let mut written = BTreeMap::new();
    for token in tokens {
        if let Token::Word(word) = &mut token.token
            && word.value.bytes().any(|byte| byte.is_ascii_uppercase())
        {
            written.insert(token.span.start, word.value.clone());
            word.value.make_ascii_lowercase();
        }
    }
    Spelling(written)
}

/// The tokens after these unquoted words, if they start with them.
fn after_words<'a>(tokens: &'a [TokenWithSpan], words: &str) -> Option<&'a [TokenWithSpan]> {
    words.split(' ').try_fold(tokens, |tokens, wanted| match tokens.split_first()? {
        (TokenWithSpan { token: Token::Word(word), .. }, rest)
            if word.value == wanted && word.quote_style.is_none() =>
        {
            Some(rest)
        }
        _ => None,
    })
}

/// Carries a frame's `EXCLUDE` past the parser as its window's first partition key, in a form that no query can write.
fn move_exclusions(tokens: &mut Vec<TokenWithSpan>) {
    let (mut open, mut at) = (Vec::new(), 0);
    while at < tokens.len() {
        let ends_window = |words: &&str| {
            after_words(&tokens[at..], words).is_some_and(|it| it.first().is_some_and(|it| it.token == Token::RParen))
        };
        match (&tokens[at].token, open.last(), EXCLUSIONS.iter().map(|(words, _)| *words).find(ends_window)) {
            (Token::LParen, ..) => open.push(at + 1),
            (Token::RParen, ..) => drop(open.pop()),
            (_, Some(&start), Some(words)) => {
                let is_clause = |at: usize| {
                    ["partition", "order", "rows", "range", "groups"]
                        .iter()
                        .any(|it| after_words(&tokens[at..], it).is_some())
                };
                let start = if is_clause(start) { start } else { at.min(start + 1) };
                let mut key = vec![
                    Token::make_keyword("PARTITION"),
                    Token::make_keyword("BY"),
                    Token::Placeholder(words.to_owned()),
                ];
                let replaced = after_words(&tokens[start..], "partition by").map_or(0, |_| 2);
                key.extend((replaced > 0).then_some(Token::Comma));
                tokens.drain(at..at + words.split(' ').count());
                at += key.len() - replaced;
                tokens.splice(start..start + replaced, key.into_iter().map(TokenWithSpan::wrap));
                continue;
            }
            _ => {}
        }
        at += 1;
    }
}

/// The `EXCLUDE` that a window's partition key stands for, if it does.
pub fn exclusion(key: &ast::Expr) -> Option<Exclusion> {
    let ast::Expr::Value(ast::ValueWithSpan { value: ast::Value::Placeholder(written), .. }) = key else { return None };
    EXCLUSIONS.iter().find(|(words, _)| words == written).map(|(_, exclusion)| *exclusion)
}

fn syntax(error: impl Into<ParserError>) -> Error {
    match error.into() {
        ParserError::RecursionLimitExceeded => too_large(format_args!("nests at most {NESTING_MAX} deep")),
        ParserError::TokenizerError(message) | ParserError::ParserError(message) => {
            const SHOWN_MAX: usize = 240;
            let mut message = message.replace("found: EOF", "found the end of the query");
            if message.len() > SHOWN_MAX {
                let (start, end) = (
                    message.floor_char_boundary(SHOWN_MAX / 2),
                    message.ceil_char_boundary(message.len() - SHOWN_MAX / 2),
                );
                message.replace_range(start..end, "…");
            }
            Error::refused(format!("syntax error: {message}")).with_state(SqlState::SYNTAX_ERROR)
        }
    }
}

fn too_large(limit: std::fmt::Arguments<'_>) -> Error {
    Error::refused(format!("a query {limit}; split this one, or load its values into a cache and join that"))
}

/// Measures a query as it will be once each common table expression is copied to its uses.
#[derive(Default)]
struct Measure {
    depth: usize,
    /// The relations so far in each query that is open.
    open: Vec<usize>,
    /// The name of each common table expression, by the address of its query.
    names: HashMap<*const Query, String>,
    sizes: HashMap<String, usize>,
}

impl Measure {
    fn add(&mut self, relations: usize) -> ControlFlow<Error> {
        let Some(count) = self.open.last_mut() else { return ControlFlow::Continue(()) };
        *count += relations;
        if *count > RELATIONS_MAX {
            let limit = format_args!("has at most {RELATIONS_MAX} tables and SELECTs, counting each use of a WITH");
            return ControlFlow::Break(too_large(limit));
        }
        ControlFlow::Continue(())
    }
}

impl Visitor for Measure {
    type Break = Error;

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        for table in query.with.iter().flat_map(|with| &with.cte_tables) {
            self.names.insert(&raw const *table.query, table.alias.name.value.clone());
        }
        self.open.push(0);
        let (mut body, mut operations) = (&*query.body, 0);
        while let SetExpr::SetOperation { left, .. } = body {
            (body, operations) = (left, operations + 1);
        }
        // A chain of VALUES has neither tables nor SELECTs.
        self.add(if operations > RELATIONS_MAX { operations } else { 0 })
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<Error> {
        let size = self.open.pop().unwrap_or_default().max(1);
        let Some(name) = self.names.remove(&&raw const *query) else { return self.add(size) };
        self.sizes.entry(name).and_modify(|other| *other = size.max(*other)).or_insert(size);
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &Select) -> ControlFlow<Error> {
        let refuse = || unsupported("SELECT INTO is not supported; write CREATE TABLE … AS, or INSERT");
        if select.into.is_some() { ControlFlow::Break(refuse()) } else { self.add(1) }
    }

    fn pre_visit_relation(&mut self, relation: &ObjectName) -> ControlFlow<Error> {
        let name = relation.0.last().and_then(|part| part.as_ident());
        self.add(name.and_then(|name| self.sizes.get(&name.value)).copied().unwrap_or(1))
    }

    fn pre_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.depth += 1;
        if self.depth > EXPRESSION_DEPTH_MAX {
            return ControlFlow::Break(too_large(format_args!("nests at most {EXPRESSION_DEPTH_MAX} operators deep")));
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &ast::Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}
