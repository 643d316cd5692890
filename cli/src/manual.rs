//! The command line as it is described: with an example for each command, as completions and as man pages.

use crate::{args::Arguments, output};
use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use std::{fs, path::Path};

/// Each line is a command's words, a colon and an example.
fn examples(path: &str) -> impl Iterator<Item = &'static str> {
    include_str!("examples.txt").lines().filter_map(move |line| line.strip_prefix(path)?.strip_prefix(": "))
}

fn with_examples(command: Command, path: &str) -> Command {
    let lines = String::from_iter(examples(path).map(|line| format!("\n  {line}")));
    let command = if lines.is_empty() { command } else { command.after_help(format!("Examples:{lines}")) };
    command.mut_subcommands(|it| {
        let path = format!("{path} {}", it.get_name());
        with_examples(it, path.trim_start())
    })
}

pub fn command() -> Command {
    with_examples(Arguments::command(), "")
}

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "coppice", &mut script);
    output::is_read(script).map(drop)
}

pub fn pages(folder: Option<&Path>) -> Result<()> {
    if let Some(folder) = folder {
        let written = fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command(), folder));
        return written.with_context(|| format!("cannot write to {}", folder.display()));
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(command()).render(&mut page)?;
    output::is_read(page).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPENING: &str = "# The command line

Client commands use `COPPICE_URL` and `COPPICE_API_KEY`, or else the files of the local server, which `--data-dir` can name.
A command that makes something prints its id and nothing else. Hints go to stderr, and progress only to a terminal.
`--json` prints what [the REST API](api.md) returns. Sizes read `512MiB` or `2g`, and times `90s` or `2h`.
";

    /// The commands that can be run, each with its words.
    fn leaves(command: &Command, path: &str) -> Vec<(String, Command)> {
        if !command.has_subcommands() {
            return vec![(path.trim_start().into(), command.clone())];
        }
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
        shown.flat_map(|it| leaves(it, &format!("{path} {}", it.get_name()))).collect()
    }

    #[test]
    fn each_command_has_an_example_that_parses_as_that_command() {
        let mut count = 0;
        for (path, leaf) in leaves(&command(), "") {
            assert!(leaf.get_after_help().is_some(), "{path} has no example");
            for example in examples(&path) {
                let own = &example[example.find(&format!("coppice {path}")).expect(example)..];
                let own =
                    [" <", " >", " |", ")\"", " &"].iter().fold(own, |it, end| it.split(end).next().unwrap());
                command().try_get_matches_from(shlex::split(own).expect(example)).expect(example);
                count += 1;
            }
        }
        assert_eq!(count, include_str!("examples.txt").lines().count());
    }

    fn row(it: &clap::Arg) -> String {
        let defaults = it
            .get_default_values()
            .iter()
            .filter(|_| it.get_action().takes_values())
            .map(|it| format!("[default: {}]", it.display()));
        let values = it
            .get_possible_values()
            .iter()
            .map(|it| format!("`{}`", it.get_name()))
            .collect::<Vec<_>>()
            .join(", ");
        let help = Vec::from_iter(
            [values]
                .into_iter()
                .chain(it.get_help().map(ToString::to_string))
                .chain(defaults)
                .filter(|it| !it.is_empty()),
        );
        let short = it.get_short().map(|it| format!("-{it}, ")).unwrap_or_default();
        if help.is_empty() {
            String::new()
        } else {
            format!("| `{short}{it}` | {} |\n", help.join(". ").replace(". [", " ["))
        }
    }

    #[test]
    fn the_reference_has_every_command() {
        let (mut whole, mut page) = (command(), OPENING.to_owned());
        whole.build();
        let create = whole.find_subcommand("create").unwrap().clone();
        for (path, mut leaf) in leaves(&whole, "") {
            let shares = path != "create" && leaf.get_arguments().any(|it| it.get_id() == "on_expiry");
            let is_shared =
                |it: &clap::Arg| shares && create.get_arguments().any(|other| other.get_id() == it.get_id());
            let own = leaf.get_arguments().filter(|it| {
                !it.is_hide_set()
                    && !is_shared(it)
                    && !["help", "data_dir", "json"].contains(&it.get_id().as_str())
            });
            let rows = String::from_iter(own.map(row));
            let usage = leaf.render_usage().to_string().replace("Usage: ", "").replace("\n       ", "\n");
            let notes = [
                (shares, " It also takes the flags of [`create`](#create)."),
                (leaf.get_arguments().any(|it| it.get_id() == "json"), " It takes `--json`."),
            ];
            let notes = String::from_iter(notes.into_iter().filter(|it| it.0).map(|it| it.1));
            let examples = String::from_iter(examples(&path).map(|it| format!("{it}\n")));
            page += &format!(
                "\n## {path}\n\n{}.{notes}\n\n```\n{usage}\n\n{examples}```\n",
                leaf.get_about().unwrap()
            );
            if !rows.is_empty() {
                page += &format!("\n| | |\n|---|---|\n{rows}");
            }
        }
        coppice_tests::assert_generated("cli.md", &page);
    }
}
