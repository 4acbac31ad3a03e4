//! Turning cloud-hypervisor's own Landlock on. Rules of ours would cost it its file capabilities.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Value, json};

use crate::config::KeyValues;
use crate::config::vm_json::items;
use crate::confine::sandbox::Files;

/// No VM has its disks or sockets in these.
const SYSTEM: [&str; 9] = ["bin", "boot", "etc", "lib", "lib64", "proc", "sbin", "sys", "usr"];

/// A value of `--landlock-rules`.
pub fn rule(path: &Path, access: &str) -> KeyValues {
    KeyValues::default().with("path", &path.to_string_lossy()).with("access", access)
}

/// The rules for a VM whose files are not all known yet: it reads anything, and writes to all but the system.
#[derive(Clone)]
pub struct Rules(Vec<(PathBuf, &'static str)>);

impl Rules {
    /// Call it before ringfence confines itself, after which it cannot list the root.
    pub fn new() -> io::Result<Self> {
        let mut rules = Vec::new();
        for entry in fs::read_dir("/")? {
            let entry = entry?;
            // A link gets no rule, because it may lead into the system.
            if entry.file_type()?.is_dir() && SYSTEM.iter().all(|name| entry.file_name() != *name) {
                rules.push((entry.path(), "rw"));
            }
        }
        // JSON and flags can name no others.
        rules.retain(|(path, _)| path.to_str().is_some());
        rules.push(("/".into(), "r"));
        Ok(Self(rules))
    }

    /// ringfence opens each disk and log that a client names, so it needs the same.
    pub fn open_to(&self, files: &mut Files) {
        for (path, access) in &self.0 {
            if *access == "rw" { files.share(path) } else { files.read(path) }
        }
    }

    pub fn each(&self) -> impl Iterator<Item = KeyValues> {
        self.0.iter().map(|(path, access)| rule(path, access))
    }

    /// A client that has turned Landlock on itself keeps its own, narrower rules.
    pub fn add_to(&self, vm: &mut Value) {
        if vm["landlock_enable"] != true {
            let ours =
                self.0.iter().map(|(path, access)| json!({ "path": path, "access": access }));
            vm["landlock_rules"] = ours.chain(items(&vm["landlock_rules"]).to_vec()).collect();
            vm["landlock_enable"] = json!(true);
        }
    }
}
