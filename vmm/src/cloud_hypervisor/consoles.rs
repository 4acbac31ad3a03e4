//! The consoles on cloud-hypervisor's command line, and who serves each.

use std::io::{self, IsTerminal};

use anyhow::Context;
use ringfence_policies::options;

use super::Config;
use super::command_line::{boots, passed_values, passed_words, value_in};
use super::vm_files::VmFiles;
use crate::console::{Outlet, SerialMode, terminal};

pub fn virtio_console(config: &Config) -> Option<String> {
    // It would compete with the serial port for the terminal.
    let is_quiet = config.machine.serial.as_deref() == Some("tty") && !config.standing_in;
    config.machine.console.clone().or(is_quiet.then(|| "off".into()))
}

/// As by default.
fn has_virtio_console_on_tty(config: &Config) -> bool {
    virtio_console(config).is_none_or(|text| value_in(&text, "tty").is_some())
}

/// A virtio console on a terminal has to have that as its controlling one.
pub fn needs_our_session(config: &Config) -> bool {
    let may_be_tty = !boots(config) || has_virtio_console_on_tty(config);
    !config.has_our_stdio && may_be_tty && io::stdout().is_terminal() && terminal::may_use_input()
}

/// Not if a client or a virtio console has cloud-hypervisor's standard input and output.
fn can_take_serial(config: &Config) -> bool {
    let has_keyboard = io::stdin().is_terminal() && terminal::may_use_input();
    let is_needed = has_virtio_console_on_tty(config) && has_keyboard
        || !passed_values(config, "--debug-console", "tty").is_empty();
    config.is_only_client() && !is_needed
}

/// Whether what the guest prints there passes through ringfence.
pub fn is_serial_heard(config: &Config) -> bool {
    match SerialMode::parse(config.machine.serial.as_deref()) {
        Ok(SerialMode::File(_)) => true,
        Ok(SerialMode::Null) => config.is_only_client(),
        Ok(SerialMode::Off) | Err(_) => false,
        Ok(_) => can_take_serial(config),
    }
}

/// Returns the operator's mode if ringfence can serve the serial port, and then has cloud-hypervisor
/// put that on its standard input and output.
pub fn take_serial(config: &mut Config) -> anyhow::Result<Option<SerialMode>> {
    if !can_take_serial(config) {
        return Ok(None);
    }
    let mode = SerialMode::parse(config.machine.serial.as_deref()).context("--serial")?;
    if mode == SerialMode::Off {
        return Ok(None);
    }
    config.machine.console = virtio_console(config).or(Some("tty".into()));
    (config.machine.serial, config.has_our_stdio) = (Some("tty".into()), true);
    Ok(Some(mode))
}

/// Gives pipes to a virtio console that has lost its terminal, and to a serial port that nobody would hear.
pub fn pipe_the_rest(config: &mut Config, files: &VmFiles) -> anyhow::Result<()> {
    let pipe = |outlet, is_serial| {
        files.add_log("".as_ref(), outlet, is_serial).map(|pipe| format!("file=\"{pipe}\""))
    };
    if config.has_our_stdio && has_virtio_console_on_tty(config) {
        let (text, pipe) = (virtio_console(config).unwrap_or_default(), pipe(Outlet::Tty, false)?);
        let parts =
            options::split(&text)?.into_iter().map(|part| if part == "tty" { &pipe } else { part });
        config.machine.console = Some(Vec::from_iter(parts).join(","));
    }
    if config.is_only_client() && config.machine.serial.as_deref().is_none_or(|mode| mode == "null")
    {
        config.machine.serial = Some(pipe(Outlet::Nowhere, true)?);
    }
    Ok(())
}

/// Each flag that names a console's file, with that file.
pub fn logs(config: &Config) -> Vec<(&'static str, String)> {
    let own = [("--serial", &config.machine.serial), ("--console", &config.machine.console)];
    let own =
        own.into_iter().filter_map(|(flag, text)| Some((flag, value_in(text.as_ref()?, "file")?)));
    let debug = passed_values(config, "--debug-console", "file");
    own.chain(debug.into_iter().map(|path| ("--debug-console", path))).collect()
}

/// In the first flag that still names the log.
pub fn replace_log(config: &mut Config, log: &str, pipe: &str) {
    let replaced = |text: &str| {
        let mut parts = options::split(text).ok()?;
        parts.retain(|part| value_in(part, "file").is_none());
        let file = format!("file=\"{pipe}\"");
        (value_in(text, "file")? == log).then(|| [&[&*file], &parts[..]].concat().join(","))
    };
    for text in [&mut config.machine.serial, &mut config.machine.console].into_iter().flatten() {
        if let Some(new) = replaced(text) {
            *text = new;
            return;
        }
    }
    let found = passed_words(config).enumerate().find_map(|(index, word)| {
        let value = word.value.filter(|_| word.flag == "--debug-console")?;
        Some((index, format!("{}{}", word.whole.to_str()?.strip_suffix(value)?, replaced(value)?)))
    });
    if let Some((index, word)) = found {
        config.passed_on[index] = word.into();
    }
}

#[test]
fn each_console_gets_a_pipe_for_its_file() {
    let mut config = Config {
        passed_on: vec!["--debug-console=iobase=0xe9,file=c".into()],
        ..Default::default()
    };
    (config.machine.serial, config.machine.console) =
        (Some("file=\"a,b\"".into()), Some("tty".into()));
    for (number, (_, log)) in logs(&config).into_iter().enumerate() {
        replace_log(&mut config, &log, &number.to_string());
    }
    assert_eq!(config.machine.serial.unwrap(), "file=\"0\"");
    assert_eq!(config.passed_on, ["--debug-console=file=\"1\",iobase=0xe9"]);
}
