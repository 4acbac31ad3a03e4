//! Saving a guest, and what an engine gets to restore one. The devices are parked first, so a
//! snapshot has no state of theirs and none of the IOMMU.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use ringfence_backend::iommu::{Iommu, Likeness};
use ringfence_policies::options::format_size;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{Checked, DiskSpec, Labels, TenantSpec, flag};
use crate::host::disk::Stamp;

mod client;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod saving;
pub mod stream;

pub use saving::{Report, Verdict, save, watch_wake};
use stream::{Kind, Reader};

/// The two files in a snapshot's folder.
pub const TENANT_FILE: &str = "tenant.toml";
pub const GUEST_FILE: &str = "guest";

/// What cannot change under a guest.
#[derive(Deserialize, PartialEq, Serialize)]
struct Machine {
    engine: String,
    vcpus: u16,
    memory_bytes: u64,
    policy: String,
    disks: Vec<String>,
}

impl Machine {
    fn of(spec: &TenantSpec, vcpus: u16, memory_bytes: u64) -> Self {
        Self {
            engine: spec.engine_name().name().into(),
            vcpus,
            memory_bytes,
            policy: spec.policy.as_ref().map_or("none", |it| it.name()).into(),
            disks: spec.disks.iter().map(DiskSpec::as_seen).collect(),
        }
    }

    fn describe(&self) -> String {
        let Self { engine, vcpus, memory_bytes, policy, disks } = self;
        let memory = format_size(*memory_bytes);
        format!(
            "the {engine} engine, {vcpus} vCPUs, {memory} of RAM, the policy {policy} and the disks {disks:?}"
        )
    }
}

#[derive(Deserialize, Serialize)]
pub struct Manifest {
    /// The text of a tenant file that launches the same machine.
    pub tenant_file: String,
    pub labels: Labels,
    machine: Machine,
    /// Whether the tenant had a user of its own, which no tenant file can say.
    had_own_user: bool,
    /// Whether the guest has parked, and will start its devices again.
    is_parked: bool,
    devices: Vec<Likeness>,
    disks: Vec<Stamp>,
    /// What the engine needs before it can take the RAM.
    pub layout: Value,
}

/// A machine that stands still, as its engine describes it. Its disks go on when this is dropped.
pub struct Frozen {
    pub layout: Value,
    pub state: Value,
    pub disks: Vec<Stamp>,
    pub hold: Box<dyn Send>,
}

/// A snapshot whose manifest has been read.
pub struct Saved {
    path: PathBuf,
    pub manifest: Manifest,
    reader: Reader<Box<dyn Read>>,
}

fn unfit(path: &Path) -> String {
    format!("cannot restore {}", path.display())
}

impl Saved {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let open = || {
            let path = folder.join(GUEST_FILE);
            // Opening a pipe would wait for its writer.
            ensure!(
                path.metadata().with_context(|| path.display().to_string())?.is_file(),
                "it is no snapshot of ringfence"
            );
            Self::read(folder, Box::new(BufReader::new(File::open(path)?)))
        };
        open().with_context(|| unfit(folder))
    }

    fn read(path: &Path, input: Box<dyn Read>) -> anyhow::Result<Self> {
        let mut reader = Reader::new(input)?;
        Ok(Self { path: path.into(), manifest: reader.json(Kind::Manifest)?, reader })
    }

    pub fn is_parked(&self) -> bool {
        self.manifest.is_parked
    }

    /// Refuses a machine that is not the saved one. It opens no device.
    pub fn check_machine(&self, Checked { spec, shape, .. }: &Checked) -> anyhow::Result<()> {
        let (saved, wanted) =
            (&self.manifest.machine, Machine::of(spec, shape.sizing.vcpus, shape.memory_bytes));
        let unfit = unfit(&self.path);
        ensure!(
            *saved == wanted,
            "{unfit}: its guest has {}, and would get {}",
            saved.describe(),
            wanted.describe()
        );
        ensure!(
            spec.own_user || !self.manifest.had_own_user,
            "{unfit}: its tenant had a user of its own; give --own-user"
        );
        Ok(())
    }

    /// Call it once the tenant has locked its disks.
    pub fn check_disks(&self, Checked { spec, .. }: &Checked) -> anyhow::Result<()> {
        for (disk, stamp) in spec.disks.iter().zip(&self.manifest.disks) {
            let path = disk
                .path
                .as_deref()
                .context("a saved guest's disks have paths")
                .context(flag::DISK)?;
            ensure!(
                Stamp::at(path, &|| Ok(()))
                    .with_context(|| format!("cannot read {}", path.display()))?
                    == *stamp,
                "{}: {} has changed since the snapshot, and the guest would corrupt its file system; give --disk a copy from that moment, made with `cp -p`",
                unfit(&self.path),
                path.display()
            );
        }
        Ok(())
    }

    pub fn check_devices(&self, iommu: &Iommu) -> anyhow::Result<()> {
        Likeness::check_all(&self.manifest.devices, &iommu.likenesses())
            .map_err(|why| anyhow!("{}: {why}", unfit(&self.path)))
    }

    /// Gives `take` each run of the guest's RAM with its address, and returns the engine's state.
    pub fn load<T: DeserializeOwned>(
        &mut self,
        take: impl FnMut(u64, &[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<T> {
        self.reader.guest(take).with_context(|| unfit(&self.path))
    }
}
