//! Reads the statements that are about the session. All others are the engine's.

mod copy;
mod tokens;

use wasmgrid_model::{Error, Result, SqlState};

pub use self::copy::{Copy, Source};
pub use self::tokens::statements;
use self::tokens::{Token, Tokens};
use crate::limits::COMMAND_BYTES_MAX;
use crate::unsupported;

/// A statement that the session runs itself.
#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Empty,
    /// With its tag, and whether it is read-only if it says.
    Begin(&'static str, Option<bool>),
    End {
        commit: bool,
        chain: bool,
    },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// `SET`, where no value is the default.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    /// Here and below, no name is `ALL`.
    Reset(Option<String>),
    Show(Option<String>),
    Deallocate(Option<String>),
    Close(Option<String>),
    DiscardAll,
    /// It has nothing to do here, and gives this tag.
    Nothing(&'static str),
    /// A `SELECT` of only these, each under a name.
    Calls(Vec<(String, Call)>),
    Copy(Box<Copy>),
}

/// A function that acts on the session.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Get(Argument),
    Set {
        name: Argument,
        value: Argument,
        is_local: bool,
    },
    /// `pg_advisory_unlock_all`, which pools send. There are no such locks to free.
    Unlock,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Argument {
    Text(String),
    /// Counted from 0.
    Parameter(u8),
}

impl Command {
    /// Reads one statement, or gives `None` if it is the engine's.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let mut tokens = Tokens(text);
        let word = match tokens.next() {
            None => return Ok(Some(Self::Empty)),
            Some(Token::Word(word)) => word,
            Some(_) => return Ok(None),
        };
        let Some((_, read)) = READERS.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(word)) else {
            return Ok(None);
        };
        if text.len() > COMMAND_BYTES_MAX && !word.eq_ignore_ascii_case("select") {
            let message = format!("a {} statement has at most {} KiB", word.to_uppercase(), COMMAND_BYTES_MAX >> 10);
            return Err(Error::refused(message).with_state(SqlState::PROGRAM_LIMIT_EXCEEDED));
        }
        read(&mut tokens)?.map(|command| tokens.expect_end().map(|()| command)).transpose()
    }

    /// How many parameters it uses.
    pub fn parameters(&self) -> usize {
        let Self::Calls(calls) = self else { return 0 };
        let count = |argument: &Argument| if let Argument::Parameter(at) = argument { usize::from(*at) + 1 } else { 0 };
        let of_call = |(_, call): &(_, Call)| match call {
            Call::Get(name) => count(name),
            Call::Set { name, value, .. } => count(name).max(count(value)),
            Call::Unlock => 0,
        };
        calls.iter().map(of_call).max().unwrap_or(0)
    }

    /// Whether a failed transaction takes it.
    pub fn ends_failure(&self) -> bool {
        matches!(self, Self::End { .. } | Self::RollbackTo(_) | Self::Empty)
    }
}

/// Whether a statement begins with `SELECT`, and so changes no row.
pub fn is_select(text: &str) -> bool {
    Tokens(text).eat("select")
}

type Reader = fn(&mut Tokens<'_>) -> Result<Option<Command>>;

/// Each is given what follows its keyword.
const READERS: [(&str, Reader); 20] = [
    ("select", |tokens| Ok(calls(tokens))),
    ("begin", |tokens| Ok(Some(Command::Begin("BEGIN", modes(past_noise(tokens))?)))),
    ("commit", |tokens| end(past_noise(tokens), true)),
    ("end", |tokens| end(past_noise(tokens), true)),
    ("abort", |tokens| end(past_noise(tokens), false)),
    ("rollback", |tokens| match past_noise(tokens).eat("to") {
        true => Ok(Some(Command::RollbackTo(savepoint(tokens)?))),
        false => end(tokens, false),
    }),
    ("start", |tokens| {
        tokens.expect("transaction")?;
        Ok(Some(Command::Begin("START TRANSACTION", modes(tokens)?)))
    }),
    ("savepoint", |tokens| Ok(Some(Command::Savepoint(tokens.name()?)))),
    ("release", |tokens| Ok(Some(Command::Release(savepoint(tokens)?)))),
    ("set", |tokens| set(tokens).map(Some)),
    ("reset", |tokens| Ok(Some(Command::Reset(all_or(tokens, setting)?)))),
    ("show", |tokens| match tokens.clone().eat("tables") {
        true => Ok(None),
        false => Ok(Some(Command::Show(all_or(tokens, setting)?))),
    }),
    ("deallocate", |tokens| {
        tokens.eat("prepare");
        Ok(Some(Command::Deallocate(all_or(tokens, |tokens| tokens.name())?)))
    }),
    ("close", |tokens| Ok(Some(Command::Close(all_or(tokens, |tokens| tokens.name())?)))),
    ("discard", |tokens| discard(tokens).map(Some)),
    ("unlisten", |tokens| {
        if !tokens.eat_symbol(b'*') {
            tokens.name()?;
        }
        Ok(Some(Command::Nothing("UNLISTEN")))
    }),
    ("copy", |tokens| Ok(Some(Command::Copy(Box::new(Copy::parse(tokens)?))))),
    ("listen", |_| Err(unsupported("LISTEN", "follow a table with `wasmgrid watch`"))),
    ("declare", |_| Err(unsupported("DECLARE", "have the driver fetch the rows in parts, or stream them"))),
    ("prepare", |_| Err(unsupported("PREPARE", "use the driver's prepared statements"))),
];

fn past_noise<'t, 'a>(tokens: &'t mut Tokens<'a>) -> &'t mut Tokens<'a> {
    let _ = tokens.eat("work") || tokens.eat("transaction");
    tokens
}

fn end(tokens: &mut Tokens<'_>, commit: bool) -> Result<Option<Command>> {
    if tokens.eat("prepared") {
        return Err(unsupported("a prepared transaction", "use plain COMMIT and ROLLBACK"));
    }
    Ok(Some(Command::End { commit, chain: !tokens.eat("and no chain") && tokens.eat("and chain") }))
}

/// Whether a transaction's modes make it read-only, if they say. Every isolation level gives serializable.
fn modes(tokens: &mut Tokens<'_>) -> Result<Option<bool>> {
    let mut read_only = None;
    while tokens.peek().is_some() {
        if tokens.eat("isolation level") {
            if !ISOLATION_LEVELS.iter().any(|level| tokens.eat(level)) {
                return Err(tokens.expected("an isolation level"));
            }
        } else if tokens.eat("read only") {
            read_only = Some(true);
        } else if tokens.eat("read write") {
            read_only = Some(false);
        } else if !tokens.eat("deferrable") && !tokens.eat("not deferrable") {
            return Err(tokens.expected("ISOLATION LEVEL, READ ONLY or READ WRITE"));
        }
        tokens.eat_symbol(b',');
    }
    Ok(read_only)
}

pub const ISOLATION_LEVELS: [&str; 4] = ["serializable", "repeatable read", "read committed", "read uncommitted"];

fn savepoint(tokens: &mut Tokens<'_>) -> Result<String> {
    let mut ahead = tokens.clone();
    if ahead.eat("savepoint") && ahead.peek().is_some() {
        *tokens = ahead;
    }
    tokens.name()
}

fn all_or(tokens: &mut Tokens<'_>, name: fn(&mut Tokens<'_>) -> Result<String>) -> Result<Option<String>> {
    if tokens.eat("all") { Ok(None) } else { name(tokens).map(Some) }
}

/// The settings whose names are also written in words of their own.
const SPELT: [(&str, &str); 6] = [
    ("time zone", "timezone"),
    ("transaction isolation level", "transaction_isolation"),
    ("session authorization", "session_authorization"),
    ("schema", "search_path"),
    ("names", "client_encoding"),
    ("role", "role"),
];

fn setting(tokens: &mut Tokens<'_>) -> Result<String> {
    if let Some((_, name)) = SPELT.iter().find(|(words, _)| tokens.eat(words)) {
        return Ok((*name).into());
    }
    let mut name = tokens.name()?;
    while tokens.eat_symbol(b'.') {
        name.push('.');
        name += &tokens.name()?;
    }
    Ok(name.to_ascii_lowercase())
}

fn set(tokens: &mut Tokens<'_>) -> Result<Command> {
    for (words, name, is_local) in [
        ("transaction", "transaction_read_only", true),
        ("session characteristics as transaction", "default_transaction_read_only", false),
    ] {
        if tokens.eat(words) {
            let set =
                |on| Command::Set { name: name.into(), value: Some(if on { "on" } else { "off" }.into()), is_local };
            return Ok(modes(tokens)?.map_or(Command::Nothing("SET"), set));
        }
    }
    if tokens.eat("constraints") {
        return Err(unsupported("SET CONSTRAINTS", "write parents before their children"));
    }
    let is_local = tokens.eat("local");
    let _ = is_local || tokens.clone().eat("session authorization") || tokens.eat("session");
    let is_spelt = SPELT.iter().any(|(words, _)| tokens.clone().eat(words));
    let name = setting(tokens)?;
    if !tokens.eat("to") && !tokens.eat_symbol(b'=') && !is_spelt {
        return Err(tokens.expected("TO or `=`"));
    }
    if tokens.eat("default") || name == "timezone" && tokens.eat("local") {
        return Ok(Command::Set { name, value: None, is_local });
    }
    if name == "timezone" && tokens.eat("interval") {
        return Err(unsupported("a time zone as an INTERVAL", "name it, or give its hours"));
    }
    Ok(Command::Set { name, value: Some(tokens.list(Tokens::value)?.join(", ")), is_local })
}

fn discard(tokens: &mut Tokens<'_>) -> Result<Command> {
    let others = [("plans", "DISCARD PLANS"), ("sequences", "DISCARD SEQUENCES"), ("temp", "DISCARD TEMP")];
    match others.into_iter().chain([("temporary", "DISCARD TEMP")]).find(|(word, _)| tokens.eat(word)) {
        Some((_, tag)) => Ok(Command::Nothing(tag)),
        None => tokens.expect("all").map(|()| Command::DiscardAll),
    }
}

/// The engine cannot change the session, so a select list with such a call is run here, if it has nothing else.
fn calls(tokens: &mut Tokens<'_>) -> Option<Command> {
    const CALLS_MAX: usize = 64;
    let mut calls = Vec::new();
    while calls.is_empty() || calls.len() < CALLS_MAX && tokens.eat_symbol(b',') {
        calls.push(call(tokens)?);
    }
    let acts = calls.iter().any(|(_, call)| !matches!(call, Call::Get(_)));
    (acts && tokens.peek().is_none()).then_some(Command::Calls(calls))
}

fn call(tokens: &mut Tokens<'_>) -> Option<(String, Call)> {
    if tokens.eat("pg_catalog") {
        tokens.expect_symbol(b'.').ok()?;
    }
    let function = ["set_config", "current_setting", "pg_advisory_unlock_all"].into_iter().find(|it| tokens.eat(it))?;
    tokens.expect_symbol(b'(').ok()?;
    let call = match function {
        "set_config" => {
            let mut next = || argument(tokens).filter(|_| tokens.eat_symbol(b','));
            let (name, value) = (next()?, next()?);
            Call::Set { name, value, is_local: tokens.value().ok()?.parse().ok()? }
        }
        "current_setting" => Call::Get(argument(tokens)?),
        _ => Call::Unlock,
    };
    tokens.expect_symbol(b')').ok()?;
    Some((if tokens.eat("as") { tokens.name().ok()? } else { function.into() }, call))
}

fn argument(tokens: &mut Tokens<'_>) -> Option<Argument> {
    match tokens.peek()? {
        Token::Parameter(number) => {
            tokens.next().and(number.parse::<u8>().ok()?.checked_sub(1)).map(Argument::Parameter)
        }
        Token::Text(_) => tokens.value().ok().map(Argument::Text),
        _ => None,
    }
}
