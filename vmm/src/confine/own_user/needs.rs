//! The files that a tenant's flags name, and what it does with each.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{bail, ensure};
use ringfence_backend::vfio::{IOMMUFD_FILE, device_file, link_name};

use super::{account, trust};
use crate::config::{DeviceSpec, EngineName, KeyValues, TenantSpec};
use crate::host::disk::is_same_file;
use crate::process::TenantName;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Only root reads it.
    Nothing,
    Read,
    /// A device or a socket, which others may have too.
    Share,
    /// A disk, which no other tenant may read.
    Own,
    /// The same, and it is made if it is missing.
    Log,
}

#[derive(Default)]
pub struct Needs(pub Vec<(PathBuf, Use)>);

impl Needs {
    pub fn of(spec: &TenantSpec) -> Self {
        let mut needs = Self::of_devices(&spec.devices);
        if spec.engine_name() != EngineName::External {
            needs.add_machine(spec);
        }
        needs.0.extend(spec.file.clone().map(|file| (file, Use::Nothing)));
        needs
    }

    pub fn of_devices(devices: &[DeviceSpec]) -> Self {
        let groups = devices
            .iter()
            .filter(|it| it.is_picked())
            .filter_map(|it| link_name(it.path.join("iommu_group")))
            .map(|group| format!("/dev/vfio/{group}").into());
        let own = groups.chain(devices.iter().filter_map(|it| device_file(&it.path)));
        let common = ["/dev/vfio/vfio", IOMMUFD_FILE]
            .map(PathBuf::from)
            .into_iter()
            .filter(|_| !devices.is_empty());
        Self(own.chain(common).map(|path| (path, Use::Share)).collect())
    }

    fn add_machine(&mut self, spec: &TenantSpec) {
        let flags = &spec.engine_flags;
        self.0.push(("/dev/kvm".into(), Use::Share));
        self.0.extend((!spec.net.is_empty()).then(|| ("/dev/net/tun".into(), Use::Share)));
        self.0.extend(spec.boot_files().into_iter().map(|(_, path)| (path, Use::Read)));
        self.0.extend(flags.texts("--igvm").map(|path| (path.into(), Use::Read)));
        self.0.extend(flags.texts("--log-file").map(|path| (path.into(), Use::Log)));
        let disks = spec.disks.iter().map(|disk| ("--disk", &disk.written));
        let consoles = spec.serial.iter().chain(&spec.console).map(|mode| ("--serial", mode));
        disks
            .chain(consoles)
            .chain(spec.passed_values())
            .for_each(|(flag, it)| self.add_value(flag, it));
    }

    /// Refuses what root must not give away. It changes nothing, and reads no file.
    pub fn check(&self, tenant: &TenantName) -> anyhow::Result<()> {
        let user = account::user_of(tenant);
        for (index, (path, need)) in self.0.iter().enumerate() {
            match trust::weakness_of(path)? {
                Some(weakness) if user.is_some() && weakness.user == user => continue,
                Some(weakness) => bail!(trust::refusal(path, &weakness)),
                None => {}
            }
            let Some(metadata) =
                path.metadata().ok().filter(|_| matches!(need, Use::Own | Use::Log))
            else {
                continue;
            };
            let is_anothers =
                Some(metadata.uid()) != user && account::is_tenants_user(metadata.uid());
            ensure!(
                !is_anothers,
                "{} belongs to another tenant's user; give it to root",
                path.display()
            );
            let has_other_use = self
                .0
                .iter()
                .enumerate()
                .any(|(at, (other, _))| at != index && is_same_file(&metadata, other));
            let is_unfit =
                *need == Use::Log && (has_other_use || metadata.file_type().is_block_device());
            ensure!(
                !is_unfit,
                "cannot log to {}: it is a disk, or has another purpose; name another file",
                path.display()
            );
        }
        Ok(())
    }

    fn add_value(&mut self, flag: &str, keys: &KeyValues) {
        let only_reads = keys.is_on("readonly") || keys.is_on("discard_writes");
        for pair in keys.pairs().filter(|pair| !pair.value.is_empty()) {
            let need = match (flag, pair.key) {
                ("--disk", "path") | ("--pmem", "file") if only_reads => Use::Read,
                ("--disk", "path") | ("--pmem", "file") => Use::Own,
                ("--disk" | "--net" | "--fs" | "--user-device", "socket") | ("--vdpa", "path") => {
                    Use::Share
                }
                ("--serial" | "--console" | "--debug-console", "file") => Use::Log,
                _ => continue,
            };
            self.0.push((pair.value.into(), need));
        }
    }
}

#[test]
fn each_file_is_needed_as_its_flag_says() {
    let words = "--kernel=k --cmdline path=no --disk path=a path=b,readonly=on --serial file=log --rng src=r";
    let mut spec = TenantSpec { engine_flags: words.split(' ').collect(), ..Default::default() };
    spec.adopt_engine_flags().unwrap();
    let needs = Needs::of(&spec);
    let wanted = [
        ("/dev/kvm", Use::Share),
        ("k", Use::Read),
        ("a", Use::Own),
        ("b", Use::Read),
        ("log", Use::Log),
    ];
    assert_eq!(needs.0, wanted.map(|(path, need)| (path.into(), need)));
}
