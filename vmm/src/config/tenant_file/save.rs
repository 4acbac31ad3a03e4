//! Changing the policy in a tenant file, and no other byte of it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use ringfence_policies::Policy;
use ringfence_policies::options::same_name;
use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr};
use rustix::io::Errno;

use crate::config::toml_text::{Text, parse_toml};

/// The file's next contents.
pub fn with_policy(path: &Path, policy: &Policy) -> anyhow::Result<Vec<u8>> {
    super::load(path)?;
    replace_policy(Text::read(path)?, policy)
}

pub(in crate::config) fn replace_policy(
    mut text: Text,
    policy: &Policy,
) -> anyhow::Result<Vec<u8>> {
    let table = parse_toml(&text)?;
    let span = |name| {
        table.iter().find(|(key, _)| same_name(key.get_ref(), name)).map(|(_, it)| it.span())
    };
    let (old, version) = (span("policy"), span("version").unwrap_or_default());
    drop(table);
    match old {
        Some(value) => text.content.replace_range(value, &format!("\"{policy}\"")),
        None => {
            let newline = if text.content.contains("\r\n") { "\r\n" } else { "\n" };
            let rest = &text.content[version.end..];
            let line_end = version.end + rest.find(['\r', '\n']).unwrap_or(rest.len());
            text.content.insert_str(line_end, &format!("{newline}policy = \"{policy}\""));
        }
    }
    Ok(text.to_bytes())
}

/// The most that Linux allows for a file's attribute, and for the names of all.
const MAX_ATTRIBUTE: usize = 64 << 10;
/// These attributes vouch for the old contents.
const SEALS: [&[u8]; 2] = [b"security.ima", b"security.evm"];

fn attribute_names(file: &File) -> io::Result<Vec<Vec<u8>>> {
    let mut names = vec![0; MAX_ATTRIBUTE];
    let length = match flistxattr(file, &mut names[..]) {
        Err(Errno::OPNOTSUPP) => 0,
        length => length?,
    };
    let names = names[..length].split(|byte| *byte == 0);
    Ok(names.filter(|name| !name.is_empty() && !SEALS.contains(name)).map(Vec::from).collect())
}

/// Owner, mode, ACL and security label. A new file has an ACL of its own if its folder says so.
fn give_same_readers(old: &File, new: &File) -> io::Result<()> {
    let (metadata, names) = (old.metadata()?, attribute_names(old)?);
    fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
    for name in attribute_names(new)?.into_iter().filter(|name| !names.contains(name)) {
        fremovexattr(new, name)?;
    }
    let mut value = vec![0; MAX_ATTRIBUTE];
    for name in &names {
        let length = fgetxattr(old, &name[..], &mut value[..])?;
        fsetxattr(new, &name[..], &value[..length], XattrFlags::empty())?;
    }
    new.set_permissions(metadata.permissions())
}

/// A reader finds the old file or the new one, and whoever could read one can read the other.
pub(in crate::config) fn replace(path: &Path, contents: &[u8]) -> anyhow::Result<()> {
    let path = path.canonicalize()?;
    let (folder, old) = (path.parent().unwrap_or(&path), File::open(&path)?);
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(contents)?;
    give_same_readers(&old, new.as_file())?;
    new.as_file().sync_all()?;
    new.persist(&path)?;
    Ok(File::open(folder)?.sync_all()?)
}

pub struct Saved {
    path: PathBuf,
    before: Vec<u8>,
    after: Vec<u8>,
}

pub fn save_policy(path: &Path, policy: &Policy) -> anyhow::Result<Saved> {
    let save = || {
        let (after, before) = (with_policy(path, policy)?, fs::read(path)?);
        replace(path, &after).map(|()| Saved { path: path.into(), before, after })
    };
    save().with_context(|| format!("cannot save the policy in {}", path.display()))
}

impl Saved {
    /// Puts the file's earlier bytes back, unless somebody has changed it since.
    pub fn take_back(self) -> anyhow::Result<()> {
        let restore = || {
            anyhow::ensure!(fs::read(&self.path)? == self.after, "it has been edited meanwhile");
            replace(&self.path, &self.before)
        };
        restore().with_context(|| format!("cannot put the old policy back in {:?}", self.path))
    }
}

#[test]
fn only_the_policy_changes() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (folder.path().join("t1.toml"), folder.path().join("link.toml"));
    std::os::unix::fs::symlink(&file, &link).unwrap();
    for (before, after) in [
        (
            "\u{feff}# ours\r\nversion = 1\r\nPolicy  =  'shared' # why\r\n",
            "\u{feff}# ours\r\nversion = 1\r\nPolicy  =  \"bounce,cap=64\" # why\r\n",
        ),
        (
            "version = 1 # first\n[labels]\na = 'x'",
            "version = 1 # first\npolicy = \"bounce,cap=64\"\n[labels]\na = 'x'",
        ),
    ] {
        std::fs::write(&file, before).unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
        save_policy(&link, &"bounce,cap=64".parse().unwrap()).unwrap();
        assert_eq!(std::fs::read_to_string(&file).unwrap(), after);
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o640);
    }
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn a_file_keeps_its_acl_and_gains_none_from_its_folder() {
    use rustix::fs::{getxattr, setxattr};
    use std::os::unix::fs::PermissionsExt;

    const ACCESS: &str = "system.posix_acl_access";
    // Each entry is a tag, rights and an id: the owner, one more user, the group, the mask, others.
    let acl = |user: u32| {
        let entries = [(1, 6, !0), (2, 4, user), (4, 0, !0), (16, 4, !0), (32, 0, !0u32)];
        let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
        [2u32].into_iter().chain(words).flat_map(u32::to_le_bytes).collect::<Vec<_>>()
    };
    let readers = |path: &Path| {
        let mut value = [0; 256];
        let acl = getxattr(path, ACCESS, &mut value).ok().map(|length| value[..length].to_vec());
        (acl, path.metadata().unwrap().mode())
    };
    let folder = tempfile::tempdir().unwrap();
    let [with, without] = ["with", "without"].map(|name| folder.path().join(name));
    for path in [&with, &without] {
        std::fs::write(path, "version = 1").unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o640)).unwrap();
    }
    setxattr(&with, ACCESS, &acl(1001), XattrFlags::empty()).unwrap();
    setxattr(folder.path(), "system.posix_acl_default", &acl(1002), XattrFlags::empty()).unwrap();
    for (path, acl) in [(with, Some(acl(1001))), (without, None)] {
        save_policy(&path, &Policy::default()).unwrap();
        assert_eq!(readers(&path), (acl, libc::S_IFREG | 0o640));
    }
}
