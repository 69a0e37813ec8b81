//! PostgreSQL 15's tokens and precedence, where sqlparser's differ.

use std::any::TypeId;
use std::ops::ControlFlow;

use sqlparser::ast::{self, CastKind, Expr, Ident, ObjectName, UnaryOperator, Visit, Visitor};
use sqlparser::dialect::{PostgreSqlDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

const POSTGRES: PostgreSqlDialect = PostgreSqlDialect {};

/// Between `COLLATE` and subscripts, on sqlparser's scale.
const SIGN_PRECEDENCE: u8 = 125;

/// The depth and size of an operand that is copied. See `copied`.
const COPIED_DEPTH_MAX: usize = 300;
const COPIED_NODES_MAX: usize = 25_000;

/// The grammar of our SQL. Names must reach its parser in lower case.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dialect;

type Parsed = Result<Expr, ParserError>;

macro_rules! supports {
    ($($feature:ident),+) => {$(
        fn $feature(&self) -> bool {
            true
        }
    )+};
}

impl sqlparser::dialect::Dialect for Dialect {
    /// The parser asks for this in many places.
    fn dialect(&self) -> TypeId {
        TypeId::of::<PostgreSqlDialect>()
    }

    fn is_delimited_identifier_start(&self, letter: char) -> bool {
        letter == '"'
    }

    fn is_identifier_start(&self, letter: char) -> bool {
        POSTGRES.is_identifier_start(letter)
    }

    fn is_identifier_part(&self, letter: char) -> bool {
        POSTGRES.is_identifier_part(letter)
    }

    fn is_reserved_for_identifier(&self, keyword: Keyword) -> bool {
        POSTGRES.is_reserved_for_identifier(keyword)
    }

    fn prec_value(&self, precedence: Precedence) -> u8 {
        POSTGRES.prec_value(precedence)
    }

    fn get_next_precedence(&self, parser: &Parser<'_>) -> Option<Result<u8, ParserError>> {
        match &parser.peek_token_ref().token {
            Token::Tilde
            | Token::TildeAsterisk
            | Token::ExclamationMarkTilde
            | Token::ExclamationMarkTildeAsterisk
            | Token::DoubleTilde
            | Token::DoubleTildeAsterisk
            | Token::ExclamationMarkDoubleTilde
            | Token::ExclamationMarkDoubleTildeAsterisk => Some(Ok(self.prec_value(Precedence::PgOther))),
            _ if word(parser, 0) == "operator" && parser.peek_nth_token_ref(1).token == Token::LParen => {
                Some(Ok(self.prec_value(Precedence::PgOther)))
            }
            _ if word(parser, 0) == "isnull" => Some(Ok(self.prec_value(Precedence::Is))),
            _ => POSTGRES.get_next_precedence(parser),
        }
    }

    fn parse_prefix(&self, parser: &mut Parser<'_>) -> Option<Parsed> {
        refuse_literal(parser)
            .or_else(|| subquery(parser))
            .or_else(|| prefix_operator(parser))
            .or_else(|| keyword_call(parser))
    }

    fn parse_infix(&self, parser: &mut Parser<'_>, left: &Expr, precedence: u8) -> Option<Parsed> {
        infix(parser, left, precedence).transpose()
    }

    supports!(
        allow_extract_custom,
        allow_extract_single_quotes,
        supports_array_typedef_with_brackets,
        supports_bitwise_shift_operators,
        supports_empty_projections,
        supports_explain_with_utility_options,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_insert_table_alias,
        supports_interval_options,
        supports_nested_comments,
        supports_notnull_operator,
        supports_string_escape_constant,
        supports_unicode_string_literal,
        supports_window_function_null_treatment_arg
    );
}

/// The unquoted word that is `ahead` tokens on, or nothing.
fn word<'a>(parser: &'a Parser<'_>, ahead: usize) -> &'a str {
    match &parser.peek_nth_token_ref(ahead).token {
        Token::Word(word) if word.quote_style.is_none() => &word.value,
        _ => "",
    }
}

/// Refuses `'a' 'b'` and `1_000`, whose second token sqlparser would take for an alias.
fn refuse_literal(parser: &Parser<'_>) -> Option<Parsed> {
    let (first, second) = (parser.peek_token_ref(), parser.peek_nth_token_ref(1));
    let message = match (&first.token, &second.token) {
        (Token::SingleQuotedString(_) | Token::EscapedStringLiteral(_), Token::SingleQuotedString(_)) => {
            "two strings stand side by side; join them with ||"
        }
        (Token::Number(..), Token::Word(word))
            if word.quote_style.is_none() && first.span.end == second.span.start && first.span.end.line > 0 =>
        {
            "a number runs into a word; write only its digits, or put a space"
        }
        (Token::Word(_), _) if word(parser, 0) == "select" => "a subquery needs parentheses of its own",
        (Token::Word(_), Token::LParen) if word(parser, 0) == "interval" => "INTERVAL takes no precision",
        _ => return None,
    };
    Some(Err(ParserError::ParserError(format!("{message}{}", first.span.start))))
}

fn prefix_operator(parser: &mut Parser<'_>) -> Option<Parsed> {
    let level = |precedence| sqlparser::dialect::Dialect::prec_value(&POSTGRES, precedence);
    let (op, precedence) = match parser.peek_token_ref().token {
        Token::Minus => (Some(UnaryOperator::Minus), SIGN_PRECEDENCE),
        Token::Plus => (Some(UnaryOperator::Plus), SIGN_PRECEDENCE),
        Token::Tilde => (Some(UnaryOperator::BitwiseNot), level(Precedence::PgOther)),
        Token::AtSign => (Some(UnaryOperator::PGAbs), level(Precedence::PgOther)),
        Token::PGSquareRoot => (Some(UnaryOperator::PGSquareRoot), level(Precedence::PgOther)),
        Token::PGCubeRoot => (Some(UnaryOperator::PGCubeRoot), level(Precedence::PgOther)),
        _ if word(parser, 0) == "not" => (Some(UnaryOperator::Not), level(Precedence::UnaryNot)),
        // These follow BETWEEN, whose node has no place for them.
        _ if matches!(word(parser, 0), "symmetric" | "asymmetric") => (None, level(Precedence::Between)),
        _ => return None,
    };
    let prefix = Ident::new(word(parser, 0));
    parser.advance_token();
    Some(parser.parse_subexpr(precedence).map(Box::new).map(|expr| match op {
        Some(op) => Expr::UnaryOp { op, expr },
        None => Expr::Prefixed { prefix, value: expr },
    }))
}

/// Parses the calls that have a grammar of their own. Where one fails, sqlparser would try it again as a plain call,
/// which hides the error, and takes twice as long for each level of nesting.
fn keyword_call(parser: &mut Parser<'_>) -> Option<Parsed> {
    let opens = parser.peek_nth_token_ref(1).token == Token::LParen;
    let name = word(parser, 0).to_owned();
    let parse: fn(&mut Parser<'_>, &str) -> Parsed = match name.as_str() {
        "case" => |parser, _| parser.parse_case_expr(),
        _ if !opens => return None,
        "cast" => |parser, _| parser.parse_cast_expr(CastKind::Cast),
        "try_cast" => |parser, _| parser.parse_cast_expr(CastKind::TryCast),
        "extract" => |parser, _| parser.parse_extract_expr(),
        "overlay" => |parser, _| parser.parse_overlay_expr(),
        "position" => |parser, _| position(parser),
        "substring" => |parser, _| substring(parser),
        "trim" => |parser, _| trim(parser),
        "ceil" | "floor" | "substr" | "convert" | "safe_cast" | "current_timestamp" | "current_time"
        | "current_date" | "localtime" | "localtimestamp" => {
            |parser, name| parser.parse_function(ObjectName::from(vec![Ident::new(name)]))
        }
        _ => return None,
    };
    parser.advance_token();
    Some(parse(parser, &name))
}

fn position(parser: &mut Parser<'_>) -> Parsed {
    parser.expect_token(&Token::LParen)?;
    let expr = Box::new(parser.parse_subexpr(sqlparser::dialect::Dialect::prec_value(&POSTGRES, Precedence::Between))?);
    parser.expect_keyword_is(Keyword::IN)?;
    let within = Box::new(parser.parse_expr()?);
    parser.expect_token(&Token::RParen)?;
    Ok(Expr::Position { expr, r#in: within })
}

fn substring(parser: &mut Parser<'_>) -> Parsed {
    parser.prev_token();
    parser.parse_substring()
}

/// `trim([both | leading | trailing] [letters] [from] text)` and `trim(text, letters)`.
fn trim(parser: &mut Parser<'_>) -> Parsed {
    parser.expect_token(&Token::LParen)?;
    let has_side = matches!(word(parser, 0), "both" | "leading" | "trailing");
    let trim_where = has_side.then(|| parser.parse_trim_where()).transpose()?;
    let has_from = parser.parse_keyword(Keyword::FROM);
    let first = Box::new(parser.parse_expr()?);
    let (expr, trim_what) = if !has_from && parser.parse_keyword(Keyword::FROM) {
        (Box::new(parser.parse_expr()?), Some(first))
    } else {
        (first, parser.consume_token(&Token::Comma).then(|| parser.parse_expr().map(Box::new)).transpose()?)
    };
    parser.expect_token(&Token::RParen)?;
    Ok(Expr::Trim { trim_where, trim_what, expr, trim_characters: None })
}

fn infix(parser: &mut Parser<'_>, left: &Expr, precedence: u8) -> Result<Option<Expr>, ParserError> {
    let negated = word(parser, 0) == "not";
    let next = usize::from(negated);
    let opens = |ahead: usize| parser.peek_nth_token_ref(next + ahead).token == Token::LParen;
    let may_be_in_query = word(parser, next) == "in" && opens(1) && (opens(2) || starts_query(parser, next + 2));
    Ok(Some(if parser.parse_keywords(&[Keyword::IS, Keyword::DISTINCT, Keyword::FROM]) {
        Expr::IsDistinctFrom(copied(left)?, Box::new(parser.parse_subexpr(precedence)?))
    } else if parser.parse_keywords(&[Keyword::IS, Keyword::NOT, Keyword::DISTINCT, Keyword::FROM]) {
        Expr::IsNotDistinctFrom(copied(left)?, Box::new(parser.parse_subexpr(precedence)?))
    } else if parser.parse_keyword(Keyword::COLLATE) {
        Expr::Collate { expr: copied(left)?, collation: parser.parse_object_name(false)? }
    } else if word(parser, 0) == "isnull" {
        parser.advance_token();
        Expr::IsNull(copied(left)?)
    } else if let Some(at) = quantified_operator(parser) {
        quantified(parser, copied(left)?, at)?
    } else if may_be_in_query {
        (0..next + 2).for_each(|_| parser.advance_token());
        let expr = copied(left)?;
        let test = match is_query(parser) {
            true => Expr::InSubquery { expr, subquery: parser.parse_query()?, negated },
            false => Expr::InList { expr, list: parser.parse_comma_separated(Parser::parse_expr)?, negated },
        };
        parser.expect_token(&Token::RParen)?;
        test
    } else {
        return Ok(None);
    }))
}

/// How far ahead the symbol is, if `OPERATOR(pg_catalog.=) ANY (` or its like is next. sqlparser refuses that.
fn quantified_operator(parser: &Parser<'_>) -> Option<usize> {
    let is = |ahead: usize, token: Token| parser.peek_nth_token_ref(ahead).token == token;
    (word(parser, 0) == "operator" && is(1, Token::LParen)).then_some(())?;
    let at = if word(parser, 2) == "pg_catalog" && is(3, Token::Period) { 4 } else { 2 };
    (is(at + 1, Token::RParen) && matches!(word(parser, at + 2), "any" | "some" | "all") && is(at + 3, Token::LParen))
        .then_some(at)
}

fn quantified(parser: &mut Parser<'_>, left: Box<Expr>, at: usize) -> Parsed {
    let compare_op = ast::BinaryOperator::Custom(parser.peek_nth_token_ref(at).token.to_string());
    let is_all = word(parser, at + 2) == "all";
    (0..at + 4).for_each(|_| parser.advance_token());
    let right = Box::new(parser.parse_expr()?);
    parser.expect_token(&Token::RParen)?;
    Ok(if is_all {
        Expr::AllOp { left, compare_op, right }
    } else {
        Expr::AnyOp { left, compare_op, right, is_some: false }
    })
}

/// The subqueries that sqlparser misses: `((select 1) union …)` and `(values …)`, also after `ANY`.
fn subquery(parser: &mut Parser<'_>) -> Option<Parsed> {
    if parser.peek_token_ref().token != Token::LParen && !starts_query(parser, 0) {
        return None;
    }
    let passed = (0..=parser.get_current_index()).rev().map(|at| &parser.token_at(at).token);
    let mut passed = passed.filter(|token| !matches!(token, Token::Whitespace(_)));
    let is_quantified = matches!((passed.next(), passed.next()), (Some(Token::LParen), Some(Token::Word(word)))
        if matches!(word.keyword, Keyword::ANY | Keyword::ALL | Keyword::SOME));
    if is_quantified && is_query(parser) {
        return Some(parser.parse_query().map(Expr::Subquery));
    }
    parser.consume_token(&Token::LParen).then_some(())?;
    if !is_query(parser) {
        parser.prev_token();
        return None;
    }
    Some(parser.parse_query().and_then(|query| parser.expect_token(&Token::RParen).map(|_| Expr::Subquery(query))))
}

fn starts_query(parser: &Parser<'_>, ahead: usize) -> bool {
    match word(parser, ahead) {
        "values" => parser.peek_nth_token_ref(ahead + 1).token == Token::LParen,
        word => matches!(word, "select" | "with"),
    }
}

/// Whether a query is next, and not an expression that only starts with one, as `(select 1) + 1` does.
fn is_query(parser: &mut Parser<'_>) -> bool {
    let mut open = 0;
    while parser.consume_token(&Token::LParen) {
        open += 1;
    }
    let (mut is_query, mut passed, mut depth) = (starts_query(parser, 0), open, open);
    // What follows each of the parentheses that it starts with must go on with the query, or end it.
    while is_query && open > 0 && parser.peek_token_ref().token != Token::EOF {
        parser.advance_token();
        passed += 1;
        let token = &parser.get_current_token().token;
        depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
        if depth < open {
            open = depth;
            is_query = parser.peek_token_ref().token == Token::RParen
                || matches!(word(parser, 0), "union" | "intersect" | "except" | "order" | "limit" | "offset" | "fetch");
        }
    }
    (0..passed).for_each(|_| parser.prev_token());
    is_query
}

/// sqlparser only lends a dialect the left operand. Copying recurses, so the operand is measured first.
fn copied(operand: &Expr) -> Result<Box<Expr>, ParserError> {
    match operand.visit(&mut Measure::default()) {
        ControlFlow::Continue(()) => Ok(Box::new(operand.clone())),
        ControlFlow::Break(()) => Err(ParserError::ParserError("an operand is too large; split the expression".into())),
    }
}

#[derive(Default)]
struct Measure {
    depth: usize,
    nodes: usize,
}

impl Visitor for Measure {
    type Break = ();

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<()> {
        let lefts = std::iter::successors(Some(&*query.body), |body| match body {
            ast::SetExpr::SetOperation { left, .. } => Some(left),
            _ => None,
        });
        if lefts.count() > COPIED_DEPTH_MAX { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        (self.depth, self.nodes) = (self.depth + 1, self.nodes + 1);
        let is_large = self.depth > COPIED_DEPTH_MAX || self.nodes > COPIED_NODES_MAX;
        if is_large { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}
