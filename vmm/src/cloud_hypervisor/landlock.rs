//! Turning cloud-hypervisor's own Landlock on. Rules of ours would cost it its file capabilities.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::vm_config::items;
use crate::host::device::names_in;

/// No VM has its disks or sockets in these.
const SYSTEM: [&str; 9] = ["bin", "boot", "etc", "lib", "lib64", "proc", "sbin", "sys", "usr"];

/// For a VM whose files are not all known yet: it reads anything, and writes to all but the system.
fn broad_rules() -> impl Iterator<Item = (PathBuf, &'static str)> {
    let others = names_in("/").into_iter().filter(|name| !SYSTEM.contains(&name.as_str()));
    let folders = others.map(|name| Path::new("/").join(name));
    // A link may lead into the system.
    let folders = folders.filter(|path| path.symlink_metadata().is_ok_and(|it| it.is_dir()));
    folders.map(|path| (path, "rw")).chain([("/".into(), "r")])
}

/// Made before ringfence confines itself, after which it cannot list the root.
#[derive(Clone)]
pub struct Rules(Vec<(PathBuf, &'static str)>);

impl Rules {
    pub fn new() -> Self {
        Self(broad_rules().collect())
    }

    /// Without `may_open_more`, it gets only the files that its flags name.
    pub fn flags(&self, may_open_more: bool) -> Vec<String> {
        let rules = self.0.iter().filter(|_| may_open_more);
        let flag = |(path, access): &(PathBuf, _)| {
            format!("--landlock-rules=path=\"{}\",access={access}", path.display())
        };
        rules.map(flag).chain(["--landlock".into()]).collect()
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
