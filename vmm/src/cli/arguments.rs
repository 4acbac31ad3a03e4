//! Sorts a command line into our flags and cloud-hypervisor's, which clap cannot do.

use std::ffi::OsString;
use std::path::Path;

use clap::CommandFactory;

use super::Cli;
use crate::config::engine_flags::long_name;

/// Without a command, one of these shows that the caller takes us for cloud-hypervisor.
const TELLTALES: [&str; 3] = ["api-socket", "kernel", "firmware"];

#[derive(Debug, Default)]
pub struct Sorted {
    pub own: Vec<OsString>,
    /// Flags of `run` that we do not know, with their values.
    pub passed_on: Vec<OsString>,
    pub standing_in: bool,
}

fn is_global(argument: &OsString) -> bool {
    argument == "--json"
        || matches!(argument.as_encoded_bytes(), [b'-', rest @ ..] if !rest.is_empty() && rest.iter().all(|c| *c == b'v'))
}

/// The long flags of `run`.
pub fn run_flags() -> Vec<String> {
    let command = Cli::command();
    let flags = command.find_subcommand("run").into_iter().flat_map(|run| run.get_arguments());
    let flags = flags.chain(command.get_arguments());
    flags.filter_map(|flag| flag.get_long().map(String::from)).collect()
}

/// Returns the flags that `is_wanted` picks and then the others, each with its values.
/// `is_wanted` sees the word after the flag too.
fn split_flags(
    words: &[OsString],
    is_wanted: impl Fn(&OsString, &str) -> bool,
) -> [Vec<OsString>; 2] {
    let (mut sorted, mut side, mut is_cmdline) = ([Vec::new(), Vec::new()], 0, false);
    for (index, word) in words.iter().enumerate() {
        if !is_cmdline && word.as_encoded_bytes().starts_with(b"-") {
            let next = words.get(index + 1).and_then(|it| it.to_str());
            side = usize::from(!is_wanted(word, next.unwrap_or_default()));
        }
        is_cmdline = !is_cmdline && word == "--cmdline";
        sorted[side].push(word.clone());
    }
    sorted
}

pub fn sort(arguments: Vec<OsString>) -> Sorted {
    let Some((program, rest)) = arguments.split_first() else { return Sorted::default() };
    let command = rest.iter().position(|argument| !is_global(argument));
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let standing_in = name.starts_with("cloud-hypervisor")
        || command.is_some_and(|at| long_name(&rest[at]).is_some())
            && rest.iter().filter_map(long_name).any(|name| TELLTALES.contains(&name));

    let (own, flags) = match command {
        _ if standing_in => {
            (["ringfence", "run", "--engine=cloud-hypervisor"].map(Into::into).into(), rest)
        }
        Some(at) if rest[at] == "run" => (arguments[..at + 2].to_vec(), &rest[at + 1..]),
        _ => return Sorted { own: arguments, ..Default::default() },
    };
    let known = run_flags();
    let [ours, passed_on] = split_flags(flags, |flag, next| match long_name(flag) {
        // Both programs have these flags. cloud-hypervisor's take keys, and mean something else.
        Some("numa" | "restore") => {
            !flag.to_string_lossy().split_once('=').map_or(next, |(_, it)| it).contains('=')
        }
        Some(name) if name != "help" => known.iter().any(|flag| flag == name),
        _ => !standing_in,
    });
    Sorted { own: [own, ours].concat(), passed_on, standing_in }
}

#[test]
fn flags_go_to_whoever_knows_them() {
    for (line, own, passed_on) in [
        ("ringfence status t1 --json", "status t1 --json", ""),
        ("ringfence --version", "--version", ""),
        (
            "ringfence -v run --fs a b --cmdline --x --rng=c -h",
            "-v run --cmdline --x -h",
            "--fs a b --rng=c",
        ),
        (
            "ringfence run --numa auto --numa a=0 b=1 --numa=c=2",
            "run --numa auto",
            "--numa a=0 b=1 --numa=c=2",
        ),
        ("ringfence -v --api-socket s", "run --engine=cloud-hypervisor --api-socket s", "-v"),
        ("/bin/cloud-hypervisor --help", "run --engine=cloud-hypervisor", "--help"),
    ] {
        let sorted = sort(line.split(' ').map(Into::into).collect());
        let text = |words: &[OsString]| words.join(" ".as_ref()).into_string().unwrap();
        assert_eq!([text(&sorted.own[1..]), text(&sorted.passed_on)], [own, passed_on]);
    }
}
