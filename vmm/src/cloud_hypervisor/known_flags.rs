//! cloud-hypervisor's words, from a tenant file or from a VMM that someone else configures, sorted
//! into the flags that ringfence checks and those that it passes on.

use std::ffi::OsString;

use anyhow::{anyhow, ensure};
use clap::{CommandFactory, Parser};

use crate::flags::MachineFlags;

#[derive(Default, Parser)]
#[command(no_binary_name = true, disable_help_flag = true)]
pub struct KnownFlags {
    #[command(flatten)]
    pub machine: MachineFlags,
    #[arg(long, num_args = 1..)]
    pub device: Vec<String>,
    #[arg(long)]
    pub api_socket: Option<String>,
    #[arg(skip)]
    pub others: Vec<OsString>,
}

/// `name` in `--name` and `--name=value`.
pub fn long_name(argument: &OsString) -> Option<&str> {
    let name =
        argument.as_encoded_bytes().strip_prefix(b"--")?.split(|byte| *byte == b'=').next()?;
    std::str::from_utf8(name).ok()
}

/// The flags that `is_wanted` picks and then the others, each with its values.
pub fn split_flags(
    words: &[OsString],
    is_wanted: impl Fn(&OsString) -> bool,
) -> [Vec<OsString>; 2] {
    let (mut sorted, mut side, mut is_cmdline) = ([Vec::new(), Vec::new()], 0, false);
    for word in words {
        if !is_cmdline && word.as_encoded_bytes().starts_with(b"-") {
            side = usize::from(!is_wanted(word));
        }
        is_cmdline = !is_cmdline && word == "--cmdline";
        sorted[side].push(word.clone());
    }
    sorted
}

impl KnownFlags {
    pub fn of(words: &[OsString]) -> anyhow::Result<Self> {
        let command = Self::command();
        let [known, others] = split_flags(words, |flag| {
            command
                .get_arguments()
                .any(|it| it.get_long().is_some() && it.get_long() == long_name(flag))
        });
        let known = Self::try_parse_from(known).map_err(|error| {
            anyhow!(
                "{}",
                error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        })?;
        Ok(Self { others, ..known })
    }

    /// Returns the other flags.
    pub fn add_to(
        self,
        machine: &mut MachineFlags,
        devices: &mut Vec<String>,
        api_socket: &mut Option<String>,
    ) -> anyhow::Result<Vec<OsString>> {
        fn add<T>(flag: &str, own: &mut Option<T>, more: Option<T>) -> anyhow::Result<()> {
            ensure!(own.is_none() || more.is_none(), "{flag} is also set elsewhere; keep one");
            *own = own.take().or(more);
            Ok(())
        }
        let MachineFlags {
            kernel,
            initramfs,
            cmdline,
            cpus,
            memory,
            balloon,
            serial,
            console,
            disk,
        } = self.machine;
        add("--kernel", &mut machine.kernel, kernel)?;
        add("--initramfs", &mut machine.initramfs, initramfs)?;
        add("--cmdline", &mut machine.cmdline, cmdline)?;
        add("--cpus", &mut machine.cpus, cpus)?;
        add("--memory", &mut machine.memory, memory)?;
        add("--balloon", &mut machine.balloon, balloon)?;
        add("--serial", &mut machine.serial, serial)?;
        add("--console", &mut machine.console, console)?;
        add("--api-socket", api_socket, self.api_socket)?;
        machine.disk.extend(disk);
        devices.extend(self.device);
        Ok(self.others)
    }
}
