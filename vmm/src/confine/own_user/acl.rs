//! Files' access control lists.

use std::path::Path;
use std::process::Command;

use super::run_tool;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Who {
    User(u32),
    /// `None` for the file's own.
    Group(Option<u32>),
}

/// One of those that the list's mask applies to.
pub struct Entry {
    pub who: Who,
    /// The rights before and after the mask, such as `r-x`.
    pub rights: String,
    pub effective: String,
}

fn entry(line: &str) -> Option<Entry> {
    let (entry, effective) = line.split_once("#effective:")?;
    let [kind, id, rights] = Vec::from_iter(entry.trim().split(':'))[..] else { return None };
    let who =
        if kind == "user" { Who::User(id.parse().ok()?) } else { Who::Group(id.parse().ok()) };
    Some(Entry { who, rights: rights.into(), effective: effective.into() })
}

/// None for a file without a list.
pub fn entries(path: &Path) -> anyhow::Result<Vec<Entry>> {
    if rustix::fs::getxattr(path, "system.posix_acl_access", &mut [0u8; 0]).is_err() {
        return Ok(Vec::new());
    }
    let listed = run_tool(
        Command::new("getfacl").args(["--access", "--numeric", "--all-effective", "--"]).arg(path),
    )?;
    Ok(listed.lines().filter_map(entry).collect())
}

/// Gives a user or a group these rights, or with `None` removes its entry.
pub fn set(path: &Path, who: Who, rights: Option<&str>) -> anyhow::Result<()> {
    let name = |who| match who {
        Who::User(id) => format!("user:{id}"),
        Who::Group(id) => format!("group:{}", id.map_or(String::new(), |id| id.to_string())),
    };
    let modify = |who, rights: &str| format!("--modify={}:{rights}", name(who));
    // The mask is made anew, which must not bring back what a chmod has taken away.
    let masked = entries(path)?
        .into_iter()
        .filter(|it| it.rights != it.effective)
        .map(|it| modify(it.who, &it.effective));
    let change = rights.map_or(format!("--remove={}", name(who)), |rights| modify(who, rights));
    run_tool(Command::new("setfacl").args(masked).arg(change).arg("--").arg(path)).map(drop)
}
