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

/// Gives a user these rights, or with `None` removes its entry.
pub fn set(path: &Path, user: u32, rights: Option<&str>) -> anyhow::Result<()> {
    let modify = |who, rights: &str| match who {
        Who::User(id) => format!("--modify=user:{id}:{rights}"),
        Who::Group(id) => {
            format!("--modify=group:{}:{rights}", id.map_or(String::new(), |id| id.to_string()))
        }
    };
    // The mask is made anew, which must not bring back what a chmod has taken away.
    let masked = entries(path)?
        .into_iter()
        .filter(|it| it.rights != it.effective)
        .map(|it| modify(it.who, &it.effective));
    let change =
        rights.map_or(format!("--remove=user:{user}"), |rights| modify(Who::User(user), rights));
    run_tool(Command::new("setfacl").args(masked).arg(change).arg("--").arg(path)).map(drop)
}
