//! Files' access control lists.

use std::path::Path;
use std::process::Command;

use super::account::{is_tenants_group, is_tenants_user};
use super::run_tool;

/// One that is for a tenant's user, or with `None` for all of them.
pub struct Entry {
    pub user: Option<u32>,
    pub may_write: bool,
}

/// `options` are those of setfacl.
pub fn change(path: &Path, options: &[String]) -> anyhow::Result<()> {
    run_tool(Command::new("setfacl").args(options).arg("--").arg(path)).map(drop)
}

pub fn of_tenants(path: &Path) -> anyhow::Result<Vec<Entry>> {
    if rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0]).is_err() {
        return Ok(Vec::new());
    }
    let listed = run_tool(
        Command::new("getfacl")
            .args(["--access", "--omit-header", "--numeric", "--no-effective", "--"])
            .arg(path),
    )?;
    let entry = |line: &str| {
        let [kind, id, rights] = Vec::from_iter(line.split(':'))[..] else { return None };
        let (id, may_write) = (id.parse().ok()?, rights.contains('w'));
        match kind {
            "user" => is_tenants_user(id).then_some(Entry { user: Some(id), may_write }),
            _ => is_tenants_group(id).then_some(Entry { user: None, may_write }),
        }
    };
    Ok(listed.lines().filter_map(entry).collect())
}
