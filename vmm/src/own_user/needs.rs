//! The files that a tenant's flags name, and what it does with each.

use std::ffi::OsString;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{bail, ensure};
use ringfence_backend::vfio::{IOMMUFD_FILE, device_file, link_name};
use ringfence_policies::options;

use super::{account, trust};
use crate::control::TenantName;
use crate::disk_file::is_same_file;
use crate::flags::{DeviceFlag, MachineFlags};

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
    pub fn of_devices(devices: &[DeviceFlag]) -> Self {
        let groups = devices
            .iter()
            .filter_map(|it| link_name(it.path.join("iommu_group")))
            .map(|group| format!("/dev/vfio/{group}").into());
        let own = groups.chain(devices.iter().filter_map(|it| device_file(&it.path)));
        let common = ["/dev/vfio/vfio", IOMMUFD_FILE]
            .map(PathBuf::from)
            .into_iter()
            .filter(|_| !devices.is_empty());
        Self(own.chain(common).map(|path| (path, Use::Share)).collect())
    }

    /// `others` are cloud-hypervisor's flags, each followed by its values.
    pub fn add_machine(&mut self, machine: &MachineFlags, others: &[OsString]) {
        self.0.push(("/dev/kvm".into(), Use::Share));
        self.0.extend(
            machine.kernel.iter().chain(&machine.initramfs).map(|path| (path.clone(), Use::Read)),
        );
        machine.disk.iter().for_each(|text| self.add_value("--disk", text));
        machine
            .serial
            .iter()
            .chain(&machine.console)
            .for_each(|text| self.add_value("--serial", text));
        let mut flag = "";
        for mut word in others.iter().filter_map(|word| word.to_str()) {
            if word.starts_with("--") {
                (flag, word) = word.split_once('=').unwrap_or((word, ""));
            }
            self.add_value(flag, word);
        }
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

    fn add_value(&mut self, flag: &str, text: &str) {
        match flag {
            _ if text.is_empty() => {}
            "--kernel" | "--initramfs" | "--firmware" | "--igvm" => {
                self.0.push((text.into(), Use::Read))
            }
            "--log-file" => self.0.push((text.into(), Use::Log)),
            _ => {}
        }
        let pairs = options::pairs(text).unwrap_or_default();
        let only_reads = pairs
            .iter()
            .any(|it| ["readonly", "discard_writes"].contains(&it.key) && it.toggle() == Ok(true));
        for pair in pairs.iter().filter(|pair| !pair.value.is_empty()) {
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
    let mut needs = Needs::default();
    needs.add_machine(&Default::default(), &Vec::from_iter(words.split(' ').map(Into::into)));
    let wanted = [
        ("/dev/kvm", Use::Share),
        ("k", Use::Read),
        ("a", Use::Own),
        ("b", Use::Read),
        ("log", Use::Log),
    ];
    assert_eq!(needs.0, wanted.map(|(path, need)| (path.into(), need)));
}
