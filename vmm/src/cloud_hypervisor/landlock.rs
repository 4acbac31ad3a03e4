//! Turning cloud-hypervisor's own Landlock on. Rules of ours would cost it its file capabilities.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde_json::{Value, json};

use super::vm_config::items;
use crate::sandbox::Files;

/// No VM has its disks or sockets in these.
const SYSTEM: [&str; 9] = ["bin", "boot", "etc", "lib", "lib64", "proc", "sbin", "sys", "usr"];

pub fn rule_flag(path: &Path, access: &str) -> String {
    format!("--landlock-rules=path=\"{}\",access={access}", path.display())
}

/// For a VM whose files are not all known yet: it reads anything, and writes to all but the system.
#[derive(Clone)]
pub struct Rules(Vec<(PathBuf, &'static str)>);

impl Rules {
    /// Call it before ringfence confines itself, after which it cannot list the root.
    pub fn new() -> io::Result<Self> {
        let mut rules = Vec::new();
        for entry in fs::read_dir("/")? {
            let entry = entry?;
            // Not a link, which may lead into the system.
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

    /// Without `may_open_more`, it gets only the files that its flags name.
    pub fn flags(&self, may_open_more: bool) -> Vec<String> {
        let rules = self.0.iter().filter(|_| may_open_more);
        rules.map(|(path, access)| rule_flag(path, access)).chain(["--landlock".into()]).collect()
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
