//! The `ringfence` program.

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

mod cli;
mod control;
mod embedded;
mod flags;
mod limits;
mod protected;
mod slots;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    // Other crates log what a guest makes them do, without a rate limit.
    env_logger::Builder::new()
        .filter_module("ringfence", cli.log_level())
        // The carriage return is for a terminal that the guest's console has made raw.
        .format(|out, record| {
            let end = if rustix::termios::isatty(std::io::stderr()) { "\r" } else { "" };
            writeln!(out, "ringfence: {}{end}", record.args())
        })
        .init();

    cli.execute().unwrap_or_else(|error| {
        eprintln!("ringfence: {error:#}");
        ExitCode::FAILURE
    })
}
