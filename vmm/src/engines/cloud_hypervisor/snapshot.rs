//! Snapshots name a VM's logs, never the pipes that stand in for them, which go with the tenant.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;

use super::vm_files::VmFiles;

pub const CONFIG: &str = "config.json";

pub fn folder_in(url: &Value) -> anyhow::Result<&Path> {
    let folder = url.as_str().and_then(|url| url.strip_prefix("file://"));
    folder.map(Path::new).context("a snapshot's URL must start with file://")
}

/// The `VmConfig` of the snapshot at this URL.
pub fn read_config(url: &Value) -> anyhow::Result<Value> {
    let path = folder_in(url)?.join(CONFIG);
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Puts the logs' names into a snapshot that was just made.
pub fn name_logs(url: &Value, files: &VmFiles) -> anyhow::Result<()> {
    let mut vm = read_config(url)?;
    files.name_logs(&mut vm);
    fs::write(folder_in(url)?.join(CONFIG), vm.to_string()).context("cannot complete the snapshot")
}

/// Links to a snapshot's files, beside another configuration. They go when this is dropped.
pub struct StandIn(Vec<PathBuf>);

impl StandIn {
    pub fn new(url: &Value, vm: &Value, folder: &Path) -> anyhow::Result<Self> {
        let mut made = Self(vec![folder.join(CONFIG)]);
        fs::write(&made.0[0], vm.to_string())?;
        for entry in fs::read_dir(std::path::absolute(folder_in(url)?)?)? {
            let entry = entry?;
            if entry.file_name() != CONFIG {
                let link = folder.join(entry.file_name());
                symlink(entry.path(), &link)?;
                made.0.push(link);
            }
        }
        Ok(made)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // The folder goes in the end, with whatever is left in it.
        self.0.iter().for_each(|path| _ = fs::remove_file(path));
    }
}
