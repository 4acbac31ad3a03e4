//! Changing the policy in a tenant file, and no other byte of it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::Context;
use ringfence_policies::Policy;
use ringfence_policies::options::same_name;

use super::text::Text;
use super::{TenantFile, parse_toml};

/// The file's next contents.
pub fn with_policy(path: &Path, policy: &Policy) -> anyhow::Result<Vec<u8>> {
    TenantFile::load(path)?;
    replace_policy(Text::read(path)?, policy)
}

pub(super) fn replace_policy(mut text: Text, policy: &Policy) -> anyhow::Result<Vec<u8>> {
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

/// A reader finds the old file or the new one, with the same owner and mode.
pub fn save_policy(path: &Path, policy: &Policy) -> anyhow::Result<()> {
    let save = || {
        let path = path.canonicalize()?;
        let (folder, old) = (path.parent().unwrap_or(&path), path.metadata()?);
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        new.write_all(&with_policy(&path, policy)?)?;
        fchown(&new, Some(old.uid()), Some(old.gid()))?;
        new.as_file().set_permissions(old.permissions())?;
        new.as_file().sync_all()?;
        new.persist(&path)?;
        anyhow::Ok(File::open(folder)?.sync_all()?)
    };
    save().with_context(|| format!("cannot save the policy in {}", path.display()))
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
