//! Examples, manual pages and shell completions, for each of the commands.
#![forbid(unsafe_code)]

use std::{
    io::{self, Write},
    path::PathBuf,
    process,
};

use clap::{Command, Parser, arg, value_parser};
use clap_complete::Shell;

/// How many of its subcommands' examples a command shows.
const MOST_SHOWN: usize = 4;

/// The program's arguments. Each example is a line of shell, and is shown by the commands that it calls.
/// `completions` and `manual` are answered here, and end the process.
pub fn parse<T: Parser>(examples: &[&str]) -> T {
    let mut command = command::<T>(examples);
    let name = command.get_name().to_owned();
    let matches = command.get_matches_mut();
    let written = match matches.subcommand() {
        Some(("completions", own)) => {
            let mut script = Vec::new();
            if let Some(&shell) = own.get_one::<Shell>("SHELL") {
                clap_complete::generate(shell, &mut command, &name, &mut script);
            }
            io::stdout().write_all(&script)
        }
        Some(("manual", own)) => own.get_one::<PathBuf>("DIR").map_or(Ok(()), |dir| {
            std::fs::create_dir_all(dir)
                .and_then(|()| clap_mangen::generate_to(self::command::<T>(examples), dir))
        }),
        _ => return T::from_arg_matches(&matches).unwrap_or_else(|error| error.format(&mut command).exit()),
    };
    process::exit(
        written.inspect_err(|error| eprintln!("{name}: cannot write it: {error}")).map_or(1, |()| 0),
    )
}

/// For a program's test: the examples that it would refuse, and its commands that have none.
pub fn faults<T: Parser>(examples: &[&str]) -> Vec<String> {
    fn bare(command: &Command) -> Vec<String> {
        let has_one = command.get_after_help().is_some_and(|help| help.to_string().contains("Example"));
        let own =
            (!has_one && !command.is_hide_set()).then(|| format!("{} has no example", command.get_name()));
        own.into_iter().chain(command.get_subcommands().flat_map(bare)).collect()
    }
    let name = T::command().get_name().to_owned();
    let refused = examples.iter().filter_map(|example| {
        let words = words(&name, example);
        let error = if words.is_empty() {
            Some("it calls another program".into())
        } else {
            T::try_parse_from(words).err().map(|error| error.to_string())
        };
        Some(format!("{example}: {}", error?))
    });
    refused.chain(bare(&command::<T>(examples))).collect()
}

fn command<T: Parser>(examples: &[&str]) -> Command {
    let name = T::command().get_name().to_owned();
    let completions = Command::new("completions")
        .about("Print a script that completes this command in a shell")
        .arg(arg!(<SHELL>).value_parser(value_parser!(Shell)))
        .after_help(format!("Example:\n  source <({name} completions bash)"));
    let manual = Command::new("manual")
        .about("Write a manual page for each command")
        .arg(arg!(<DIR>).value_parser(value_parser!(PathBuf)))
        .after_help(format!("Example:\n  {name} manual /usr/local/share/man/man1"));
    let calls: Vec<_> = examples.iter().map(|&example| (example, words(&name, example))).collect();
    with_examples(T::command(), &calls, 0).subcommands([completions, manual])
}

/// `command` is the word at `depth` of each call that is its own.
fn with_examples(command: Command, calls: &[(&str, Vec<&str>)], depth: usize) -> Command {
    let own: Vec<_> =
        calls.iter().filter(|(_, words)| words.get(depth) == Some(&command.get_name())).cloned().collect();
    if own.is_empty() {
        return command;
    }
    let lines: String = own.iter().take(MOST_SHOWN).map(|(example, _)| format!("\n  {example}")).collect();
    let before = command.get_after_help().map(|help| format!("{help}\n\n")).unwrap_or_default();
    let help = format!("{before}Example{}:{lines}", if own.len() > 1 { "s" } else { "" });
    command.after_help(help).mut_subcommands(|sub| with_examples(sub, &own, depth + 1))
}

/// From the program's name to the next pipe or redirection. An example has no quotes there.
fn words<'a>(program: &str, example: &'a str) -> Vec<&'a str> {
    example
        .split(' ')
        .skip_while(|word| *word != program)
        .take_while(|word| !word.starts_with(['|', '<', '>']))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Parser)]
    #[command(name = "tool")]
    enum Tool {
        #[command(after_help = "It goes.")]
        Go {
            #[arg(long)]
            far: bool,
        },
        Stay,
    }

    #[test]
    fn an_example_is_shown_by_its_own_commands() {
        let mut tool = command::<Tool>(&["yes | tool go --far >out", "tool stay"]);
        assert!(
            tool.render_help().to_string().ends_with("Examples:\n  yes | tool go --far >out\n  tool stay\n")
        );
        let go = tool.find_subcommand_mut("go").unwrap().render_help().to_string();
        assert!(go.ends_with("It goes.\n\nExample:\n  yes | tool go --far >out\n"), "{go}");
    }

    #[test]
    fn a_wrong_or_missing_example_is_a_fault() {
        assert_eq!(faults::<Tool>(&["yes | tool go --far >out", "tool stay"]), [""; 0]);
        let found = faults::<Tool>(&["tool go --near", "other stay"]);
        assert!(
            found.len() == 3 && found[0].contains("--near") && found[2] == "stay has no example",
            "{found:?}"
        );
    }
}
