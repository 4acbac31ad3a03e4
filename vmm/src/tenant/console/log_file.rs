//! The file of `--serial file=`, on either engine. It only grows, until its oldest lines have to go.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ringfence_backend::guest_warn;
use rustix::fs::{OFlags, fcntl_setfl, fgetxattr};
use rustix::process::{getegid, geteuid};

use crate::confine::sandbox::folder_of;
use crate::host::disk::{Format, SECTOR, is_same_file};
use crate::process::{file_lock, heirlooms};

const MAX_SIZE: u64 = 64 << 20;
/// What stays of a full log.
const KEPT: u64 = MAX_SIZE / 4 * 3;
const PIECE: usize = 64 << 10;

pub struct ConsoleLog {
    file: File,
    /// Whether opening it made it.
    pub is_new: bool,
    /// The mode that it gets with its first byte, so that a refused launch changes nothing.
    private_mode: Option<u32>,
}

/// Console text seldom has a NUL, and seldom fills whole sectors.
fn looks_like_a_disk(file: &File, size: u64) -> io::Result<bool> {
    let mut head = vec![0; size.min(PIECE as u64) as usize];
    file.read_exact_at(&mut head, 0)?;
    Ok(size.is_multiple_of(SECTOR) && head.contains(&0) || Format::of(file, size)? != Format::Raw)
}

/// A group other than ours, or an ACL, was given to the file on purpose.
fn private_mode(file: &File, metadata: &Metadata) -> u32 {
    let has_acl = fgetxattr(file, "system.posix_acl_access", &mut [0u8; 0]).is_ok();
    metadata.mode() & if has_acl || metadata.gid() != getegid().as_raw() { 0o770 } else { 0o700 }
}

fn check_kind(path: &Path, own_files: &[PathBuf]) -> anyhow::Result<()> {
    let Ok(metadata) = path.metadata() else {
        ensure!(folder_of(path).is_dir(), "there is no such folder; make it");
        return Ok(());
    };
    ensure!(!metadata.file_type().is_block_device(), "it is a disk; name another file");
    ensure!(!metadata.is_dir(), "it is a folder; name a file in it");
    ensure!(
        !own_files.iter().any(|own| is_same_file(&metadata, own)),
        "the tenant has it for another purpose; name another file"
    );
    let is_disk = metadata.is_file() && looks_like_a_disk(&File::open(path)?, metadata.len())?;
    ensure!(!is_disk, "it is no log; name another file");
    Ok(())
}

impl ConsoleLog {
    /// `own_files` are the tenant's others, none of which it may be. This changes nothing.
    pub fn check(path: &Path, own_files: &[PathBuf]) -> anyhow::Result<()> {
        check_kind(path, own_files).with_context(|| format!("cannot log to {}", path.display()))
    }

    pub fn open(path: &Path, own_files: &[PathBuf]) -> anyhow::Result<Self> {
        Self::check(path, own_files)?;
        Self::claim(path).with_context(|| format!("cannot log to {}", path.display()))
    }

    fn claim(path: &Path) -> anyhow::Result<Self> {
        let existing = path.metadata().ok();
        // A pipe or a terminal is only written to.
        let (is_new, is_regular) = (existing.is_none(), existing.is_none_or(|it| it.is_file()));
        let open =
            || File::options().read(is_regular).append(true).create(is_new).mode(0o600).open(path);
        let file = heirlooms::take_or_open(&heirlooms::name_of(path), open)?;
        if !is_regular {
            return Ok(Self { file, is_new, private_mode: None });
        }
        match file_lock::for_writing(&file) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("it is in use, as a disk or as another tenant's log; name another file")
            }
            locked => locked?,
        }
        let metadata = file.metadata()?;
        let is_ours = geteuid().is_root() || metadata.uid() == geteuid().as_raw();
        ensure!(
            is_ours || metadata.mode() & 0o004 == 0,
            "anyone can read it; run `chmod o=` on it"
        );
        let mode = Some(private_mode(&file, &metadata));
        let private_mode = mode.filter(|mode| is_ours && *mode != metadata.mode() & 0o777);
        Ok(Self { file, is_new, private_mode })
    }

    /// Moves the newest lines to the front. They also stay where they are until that is done.
    fn drop_oldest(&self, size: u64) -> io::Result<()> {
        let (mut piece, mut start) = (vec![0; PIECE], size - KEPT);
        self.file.read_exact_at(&mut piece, start)?;
        start += piece.iter().position(|byte| *byte == b'\n').map_or(0, |end| end as u64 + 1);
        fcntl_setfl(&self.file, OFlags::empty())?;
        let moved = (start..size).step_by(PIECE).try_for_each(|from| {
            let piece = &mut piece[..(size - from).min(PIECE as u64) as usize];
            self.file.read_exact_at(piece, from)?;
            self.file.write_all_at(piece, from - start)
        });
        fcntl_setfl(&self.file, OFlags::APPEND)?;
        moved.and_then(|()| self.file.set_len(size - start))
    }

    fn try_append(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Some(mode) = self.private_mode {
            self.file.set_permissions(Permissions::from_mode(mode))?;
            self.private_mode = None;
        }
        // The size is read each time, because the operator may empty the file.
        let size = self.file.metadata()?.len();
        if size > KEPT && size + bytes.len() as u64 > MAX_SIZE {
            self.drop_oldest(size)?;
        }
        self.file.write_all(bytes)
    }

    pub fn append(&mut self, bytes: &[u8]) {
        if let Err(error) = self.try_append(bytes) {
            guest_warn!("the console's log loses output: {error}");
        }
    }
}

#[test]
fn a_full_log_keeps_its_newest_whole_lines() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = |number: u64| format!("{number:099}\n");
    let count = MAX_SIZE / 100;
    std::fs::write(&file, (0..count).map(line).collect::<String>()).unwrap();
    let mut log = ConsoleLog::open(file.path(), &[]).unwrap();
    (count..count + 2).for_each(|number| log.append(line(number).as_bytes()));

    let text = std::fs::read_to_string(&file).unwrap();
    let first = text[..99].parse().unwrap();
    assert!((KEPT - 100..KEPT + 300).contains(&(text.len() as u64)), "{}", text.len());
    assert!(text == (first..count + 2).map(line).collect::<String>());

    file.as_file().set_len(0).unwrap();
    log.append(b"again");
    assert_eq!(std::fs::read(&file).unwrap(), b"again");
}
