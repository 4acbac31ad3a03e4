//! One `--disk`.

use std::path::PathBuf;

use ringfence_policies::options::{self, OptionError, Pair};

use super::KeyValues;
use super::key::Show;
use super::values::on_off;
use crate::host::disk::DiskRequest;

#[derive(Clone, Debug)]
pub struct DiskSpec {
    pub path: Option<PathBuf>,
    pub readonly: bool,
    pub direct: bool,
    /// The format that the operator has declared, in lower case.
    pub image_type: Option<String>,
    pub serial: Option<String>,
    pub sparse: bool,
    /// The guest sees sectors of 512 bytes, whatever the host's device has.
    pub has_small_sectors: bool,
    pub vhost_user: bool,
    pub socket: Option<PathBuf>,
    pub slot: Option<u8>,
    /// Whether its guest has yet to come from another process.
    pub is_awaited: bool,
    pub written: KeyValues,
}

impl TryFrom<KeyValues> for DiskSpec {
    type Error = OptionError;

    fn try_from(written: KeyValues) -> options::Result<Self> {
        let path = |key| written.read(key, |pair| pair.text().map(PathBuf::from));
        let small_sectors = |pair: &Pair| pair.choice(&[("512", true)]);
        Ok(Self {
            path: path("path")?,
            readonly: written.toggle("readonly", false)?,
            direct: written.toggle("direct", false)?,
            image_type: written
                .text("image_type")
                .map(str::to_lowercase)
                .filter(|it| it != "unknown"),
            serial: written.text("serial").map(Into::into),
            sparse: written.toggle("sparse", true)?,
            has_small_sectors: written.read("sector_size", small_sectors)?.is_some(),
            vhost_user: written.toggle("vhost_user", false)?,
            socket: path("socket")?,
            slot: written.slot()?,
            is_awaited: false,
            written,
        })
    }
}

impl DiskSpec {
    /// Takes the keys that it lacks from the disk that a saved guest had in this place.
    pub(super) fn succeed(&mut self, earlier: &Self) -> options::Result<()> {
        let lacking = earlier.written.pairs().filter(|it| !self.written.has(it.key));
        *self =
            lacking.fold(self.written.clone(), |all, it| all.with(it.key, it.value)).try_into()?;
        Ok(())
    }

    /// The settings that a running guest relies on.
    pub fn as_seen(&self) -> String {
        let (readonly, direct, sparse) =
            (on_off(self.readonly), on_off(self.direct), on_off(self.sparse));
        let sectors = if self.has_small_sectors { ",sector_size=512" } else { "" };
        format!("readonly={readonly},direct={direct},sparse={sparse}{sectors}")
    }

    /// Returns `None` for a disk that a vhost-user server has.
    pub fn file(&self) -> Option<DiskRequest> {
        let path = self.path.clone().filter(|_| !self.vhost_user)?;
        let declared_raw = self.image_type.as_deref() == Some("raw");
        Some(DiskRequest {
            path,
            readonly: self.readonly,
            declared_raw,
            is_awaited: self.is_awaited,
        })
    }
}

impl Show for DiskSpec {
    fn show(&self) -> String {
        self.written.to_string()
    }
}
