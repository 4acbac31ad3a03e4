//! Whether a tenant's user could make a path lead somewhere else.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::account::{is_distrusted, tenants_in};
use super::acl::{self, Who};

/// Linux follows no more links than this either.
const MOST_LINKS: u32 = 40;

/// The part of a path that tenants can change.
pub struct Weakness {
    pub part: PathBuf,
    /// `None` if several can.
    pub user: Option<u32>,
}

fn writers(part: &Path, metadata: &Metadata) -> anyhow::Result<Option<Weakness>> {
    let entries = acl::entries(part)?;
    // If the file has an ACL, the group's bits are the ACL's mask.
    let group = (entries.is_empty() && metadata.mode() & 0o020 != 0).then_some(Who::Group(None));
    let listed = entries.iter().filter(|it| it.effective.contains('w')).map(|it| it.who);
    let mut users =
        Vec::from_iter(listed.chain(group).chain([Who::User(metadata.uid())]).flat_map(|who| {
            match who {
                Who::User(uid) => Vec::from_iter(is_distrusted(uid).then_some(Some(uid))),
                Who::Group(gid) => tenants_in(gid.unwrap_or(metadata.gid())),
            }
        }));
    users.extend((metadata.mode() & 0o002 != 0).then_some(None));
    users.dedup();
    Ok(users
        .first()
        .map(|first| Weakness { part: part.into(), user: first.filter(|_| users.len() == 1) }))
}

fn find(path: &Path, links_left: u32) -> anyhow::Result<Option<Weakness>> {
    let Some(folder) = path.parent() else { return Ok(None) };
    if let Some(weakness) = find(folder, links_left)? {
        return Ok(Some(weakness));
    }
    let Ok(of_folder) = folder.metadata() else { return Ok(None) };
    let entry = path.symlink_metadata().ok();
    // In a folder such as /tmp, only its owner can replace an entry. But anyone could have made a second name.
    let is_held = |it: &Metadata| !is_distrusted(it.uid()) && (it.is_dir() || it.nlink() == 1);
    let is_sticky = of_folder.mode() & libc::S_ISVTX != 0 && !is_distrusted(of_folder.uid());
    if let Some(weakness) =
        writers(folder, &of_folder)?.filter(|_| !(is_sticky && entry.as_ref().is_none_or(is_held)))
    {
        return Ok(Some(weakness));
    }
    if entry.is_none_or(|it| !it.is_symlink()) {
        return Ok(None);
    }
    ensure!(links_left > 0, "it has too many links");
    find(&folder.join(fs::read_link(path)?), links_left - 1)
}

/// Only for where it leads, and not for what that holds.
pub fn weakness_of(path: &Path) -> anyhow::Result<Option<Weakness>> {
    find(&std::path::absolute(path)?, MOST_LINKS)
        .with_context(|| format!("cannot check who can replace {}", path.display()))
}

pub fn refusal(path: &Path, Weakness { part, .. }: &Weakness) -> String {
    format!(
        "a tenant's user could replace {}, because it can write {}; give that to root, and let nobody else write it",
        path.display(),
        part.display()
    )
}

/// Checks that no other user can change a file that root is about to read.
pub fn check_safe_for_root(path: &Path) -> anyhow::Result<()> {
    let of_file = || path.metadata().ok().map_or(Ok(None), |metadata| writers(path, &metadata));
    match weakness_of(path)?.map_or_else(of_file, |it| Ok(Some(it)))? {
        Some(weakness) => bail!(refusal(path, &weakness)),
        None => Ok(()),
    }
}

#[test]
fn a_folder_that_anyone_can_write_is_found_behind_a_link_too() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let root = tempfile::tempdir().unwrap();
    let [folder, file, link] =
        ["folder", "folder/t1.toml", "link"].map(|name| root.path().join(name));
    fs::create_dir(&folder).unwrap();
    fs::write(&file, "").unwrap();
    symlink("folder/t1.toml", &link).unwrap();
    for (of_folder, of_file, is_safe) in
        [(0o755, 0o644, true), (0o777, 0o644, false), (0o1777, 0o644, true), (0o755, 0o666, false)]
    {
        fs::set_permissions(&folder, PermissionsExt::from_mode(of_folder)).unwrap();
        fs::set_permissions(&file, PermissionsExt::from_mode(of_file)).unwrap();
        assert_eq!(check_safe_for_root(&link).is_ok(), is_safe, "{of_folder:o} {of_file:o}");
    }
}
