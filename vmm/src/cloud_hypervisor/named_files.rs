//! The disks and logs on cloud-hypervisor's command line. They are opened before the sandbox closes.

use std::path::{Path, PathBuf};

use anyhow::Context;

use super::disks::Disk;
use super::vm_files::VmFiles;
use super::{Config, command_line};
use crate::console_log::ConsoleLog;

pub struct NamedFiles {
    /// One for each `--disk`.
    disks: Vec<Option<Disk>>,
    logs: Vec<(String, ConsoleLog)>,
}

impl NamedFiles {
    pub fn open(config: &Config, own_files: &[PathBuf]) -> anyhow::Result<Self> {
        let disks =
            config.machine.disk.iter().map(|text| Disk::open(&command_line::to_json(text)?));
        let disks = disks.collect::<anyhow::Result<_>>().context("--disk")?;
        let mut files = Self { disks, logs: Vec::new() };
        for (flag, path) in command_line::logs(config) {
            let log = ConsoleLog::open(path.as_ref(), own_files).context(flag);
            // The files are empty, so no harm is done if they stay.
            let undo = |_: &_| files.made().iter().for_each(|path| _ = std::fs::remove_file(path));
            files.logs.push((path, log.inspect_err(undo)?));
        }
        Ok(files)
    }

    /// The logs that were not there before.
    pub fn made(&self) -> Vec<PathBuf> {
        self.logs.iter().filter(|(_, log)| log.is_new).map(|(path, _)| path.into()).collect()
    }

    /// Changes the flags to what cloud-hypervisor is to get.
    pub(super) fn hand_over(self, config: &mut Config, folder: &Path) -> anyhow::Result<VmFiles> {
        for (text, disk) in config.machine.disk.iter_mut().zip(&self.disks) {
            if disk.as_ref().is_some_and(|disk| disk.needs_type) {
                text.push_str(",image_type=raw");
            }
        }
        let files = VmFiles::new(folder, self.disks.into_iter().flatten().collect());
        for (path, log) in self.logs {
            command_line::replace_log(config, &path, &files.add_log(path.as_ref(), log)?);
        }
        Ok(files)
    }
}
