//! The SQL shell.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;
use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{CompletionType, Config, Editor, Helper};
use wasmgrid_client::{ClusterMap, Grid};
use wasmgrid_model::lexer::split;

use super::console::Console;
use crate::export::Destination;
use crate::output::note;

const HISTORY_LINES_MAX: usize = 1000;
const WORDS: &str = "select distinct from where group by having order limit offset join left right full cross on using \
    union intersect except with recursive as and or not in exists between like is null case when then else end cast \
    over partition asc desc count sum avg min max coalesce explain analyze sys cache_groups caches calls indexes nodes \
    partition_states insert into values update set delete returning conflict truncate begin commit rollback";

/// Completes names, and keeps a statement open until its `;`.
struct Assistant {
    grid: Grid,
}

pub async fn run(mut console: Console<'_>) -> Result<()> {
    let config = Config::builder().completion_type(CompletionType::List).auto_add_history(true);
    let mut editor =
        Editor::<Assistant, FileHistory>::with_config(config.max_history_size(HISTORY_LINES_MAX)?.build())?;
    editor.set_helper(Some(Assistant { grid: console.grid().clone() }));
    let mut history = history_file();
    note(
        "End a statement with `;`. Tab completes, Ctrl-C stops a query, and Ctrl-D leaves. Try: select * from sys.caches;",
    );
    if let Some(Err(error)) = history.as_deref().filter(|file| file.exists()).map(|file| editor.load_history(file)) {
        note(format_args!("The history cannot be read: {error}"));
    }
    loop {
        // On a thread of its own, as the connections need this one to stay alive.
        let typed;
        let prompt = if console.is_in_transaction() { "sql*> " } else { "sql> " };
        (typed, editor) = tokio::task::spawn_blocking(move || (editor.readline(prompt), editor)).await?;
        let text = match typed {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            Ok(text) if is_farewell(&text) => break,
            other => other?,
        };
        if let Some(Err(error)) = history.as_deref().map(|file| save(&mut editor, file)) {
            note(format_args!("The history will not be kept: {error}"));
            history = None;
        }
        for statement in split(&text).all() {
            let started = Instant::now();
            match console.run(statement, &[], &Destination::default()).await {
                Ok(done) => note(format_args!("{} in {:.1?}", done.describe(), started.elapsed())),
                Err(error) => {
                    note(format_args!("error: {error:#}"));
                    break;
                }
            }
        }
    }
    if console.is_in_transaction() {
        note("The open transaction is rolled back.");
        console.roll_back().await;
    }
    Ok(())
}

fn history_file() -> Option<PathBuf> {
    Some(wasmgrid_local::dev::home().ok()?.join("sql_history"))
}

fn save(editor: &mut Editor<Assistant, FileHistory>, file: &Path) -> Result<()> {
    file.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    Ok(editor.append_history(file)?)
}

fn is_farewell(text: &str) -> bool {
    ["exit", "quit", "\\q"].contains(&&*text.trim().trim_end_matches(';').to_ascii_lowercase())
}

/// The caches, columns and keywords that start with `start`, as they must be typed.
fn candidates(map: &ClusterMap, start: &str) -> Vec<String> {
    let columns = map.caches.values().flat_map(|cache| cache.schema.shown()).map(|(_, column)| &*column.name);
    let names = map.caches.values().map(|cache| &*cache.name).chain(columns).chain(WORDS.split(' '));
    let fits = |name: &&str| name.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start));
    let typed = |name: &str| match name.chars().all(is_in_word) && !name.starts_with(char::is_numeric) {
        true => name.to_owned(),
        false => format!("\"{}\"", name.replace('"', "\"\"")),
    };
    // A column's name is any text, and the editor would hand its control characters to the terminal.
    let mut found: Vec<String> =
        names.filter(fits).filter(|name| !name.contains(char::is_control)).map(typed).collect();
    found.sort_unstable();
    found.dedup();
    found
}

fn is_in_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

impl Completer for Assistant {
    type Candidate = String;

    fn complete(&self, line: &str, at: usize, _: &rustyline::Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..at].trim_end_matches(is_in_word).len();
        Ok((start, candidates(&self.grid.map(), &line[start..at])))
    }
}

impl Validator for Assistant {
    fn validate(&self, context: &mut ValidationContext<'_>) -> rustyline::Result<ValidationResult> {
        let whole = split(context.input()).open.is_none() || is_farewell(context.input());
        Ok(if whole { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl Hinter for Assistant {
    type Hint = String;
}

impl Highlighter for Assistant {}

impl Helper for Assistant {}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use wasmgrid_model::{CacheDef, CacheId, ColumnDef, GroupId, Schema};

    use super::*;

    #[test]
    fn names_are_completed_as_they_must_be_typed() {
        let columns = ColumnDef::parse_list("OrderId int, \"order date\" date, \"ord\u{1b}\" text").unwrap();
        let schema = Schema::new(&columns, &["OrderId".into()], None).unwrap();
        let (id, group, name) = (CacheId(1), GroupId(1), "orders".to_owned());
        let mut map = ClusterMap::default();
        map.caches.insert(Arc::new(CacheDef::new(id, group, name, schema)));
        assert_eq!(candidates(&map, "ORD"), ["\"order date\"", "OrderId", "order", "orders"]);
    }
}
