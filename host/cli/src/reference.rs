//! Keeps `docs/cli.md` in step with the commands.

use std::fmt::Write;

use clap::{Arg, Command, CommandFactory};

use crate::Cli;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cli.md");
const MARK: &str =
    "<!-- The rest is made from the commands' help, by `UPDATE_DOCS=1 cargo test -p wasmgrid reference`. -->\n";

/// The commands that do something, each with the words that call it.
fn leaves<'a>(command: &'a Command, words: &str) -> Vec<(String, &'a Command)> {
    if !command.has_subcommands() {
        return vec![(words.trim().to_owned(), command)];
    }
    let shown = command.get_subcommands().filter(|sub| sub.get_name() != "help" && !sub.is_hide_set());
    shown.flat_map(|sub| leaves(sub, &format!("{words} {}", sub.get_name()))).collect()
}

fn examples(command: &Command) -> Option<String> {
    let help = command.get_after_help()?.to_string();
    let lines = help.split_once("Examples:\n")?.1.lines().take_while(|line| !line.is_empty());
    Some(lines.map(|line| format!("{}\n", line.strip_prefix("  ").unwrap_or(line))).collect())
}

fn row(arg: &Arg) -> String {
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let values: Vec<_> = arg.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
        help.extend((!values.is_empty()).then(|| format!(": {}", values.join(", "))));
        help.extend(arg.get_default_values().iter().map(|value| format!(" [default: {}]", value.display())));
    }
    help.extend(arg.get_env().map(|name| format!(" [or `{}`]", name.display())));
    format!("| `{arg}` | {} |\n", help.replace('|', "\\|"))
}

fn section(words: &str, command: &Command) -> Result<String, std::fmt::Error> {
    let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
    let mut text = format!("\n### {words}\n\n{}.\n", about.trim_end_matches('.'));
    let own =
        command.get_arguments().filter(|arg| !arg.is_global_set() && !arg.is_hide_set() && arg.get_id() != "help");
    let rows: String = own.map(row).collect();
    if !rows.is_empty() {
        write!(text, "\n| Argument | Meaning |\n| --- | --- |\n{rows}")?;
    }
    write!(text, "\n```sh\n{}```\n", examples(command).unwrap_or_default())?;
    Ok(text)
}

fn built() -> Command {
    let mut command = Cli::command();
    command.build();
    command
}

#[test]
fn the_page_says_what_the_help_says() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (written, made) = page.split_once(MARK).expect("the page has its mark");
    let wanted: String = leaves(&built(), "").iter().map(|(words, command)| section(words, command).unwrap()).collect();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(PAGE, format!("{written}{MARK}{wanted}")).unwrap();
    }
    assert!(made == wanted, "docs/cli.md is stale; run `UPDATE_DOCS=1 cargo test -p wasmgrid reference`");
}

#[test]
fn every_command_has_an_example_whose_flags_exist() {
    for (words, command) in leaves(&built(), "") {
        let examples = examples(command).unwrap_or_default().replace("\\\n", "");
        let calls: Vec<&str> =
            examples.lines().filter_map(|line| Some(line.split_once(&format!("wasmgrid {words}"))?.1)).collect();
        assert!(!calls.is_empty(), "`{words}` has no example");
        for flag in calls.iter().flat_map(|call| call.split_whitespace()).filter_map(|word| word.strip_prefix("--")) {
            assert!(command.get_arguments().any(|arg| arg.get_long() == Some(flag)), "`{words}` has no --{flag}");
        }
    }
}
