//! Opening a kernel, an initramfs or a firmware.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, ensure};

use crate::config::Flag;

pub fn open_boot_file(flag: Flag, path: &Path) -> anyhow::Result<File> {
    let unreadable = || format!("cannot read {} (check the path)", path.display());
    let open = || {
        // Opening a pipe would wait for its writer.
        let is_file = path.metadata().with_context(unreadable)?.is_file();
        ensure!(is_file, "{} is not a regular file; give one", path.display());
        File::open(path).with_context(unreadable)
    };
    open().context(flag)
}
