//! What makes VFIO refuse a device that is bound to it, with no more than an error number.

use std::fs;
use std::path::Path;

use super::{is_vfio_driver, link_name};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "the firmware reserves memory at {0} for its own DMA through it (an RMRR, or a unity map)"
    )]
    ReservedMemory(String),
    #[error(
        "its physical function {0} is on vfio-pci, so the kernel wants a VF token, and whoever has that function can read its traffic"
    )]
    NeedsToken(String),
}

impl Obstacle {
    pub fn of(device: &Path) -> Option<Self> {
        let regions =
            fs::read_to_string(device.join("iommu_group/reserved_regions")).unwrap_or_default();
        // Those of USB and graphics are `direct-relaxable`, and no obstacle.
        let reserved =
            regions.lines().find_map(|line| line.strip_suffix(" direct")?.split(' ').next());
        let has_vfio_parent =
            link_name(device.join("physfn/driver")).is_some_and(|it| is_vfio_driver(&it));
        let parent = link_name(device.join("physfn")).filter(|_| has_vfio_parent);
        reserved.map(|start| Self::ReservedMemory(start.into())).or(parent.map(Self::NeedsToken))
    }

    pub fn fix(&self) -> String {
        match self {
            Self::ReservedMemory(_) => "turn off the firmware's use of this slot, such as shared-memory health reports, or use a virtual function".into(),
            Self::NeedsToken(parent) => format!("run `ringfence device release {parent}`, and make its virtual functions anew"),
        }
    }
}

#[test]
fn only_a_fixed_reservation_or_a_parent_on_vfio_is_one() {
    use std::os::unix::fs::symlink;

    let root = tempfile::tempdir().unwrap();
    let (device, parent) = (root.path().join("0000:03:10.0"), root.path().join("0000:03:00.0"));
    [&device.join("iommu_group"), &parent].iter().for_each(|it| fs::create_dir_all(it).unwrap());
    let reserve = |kind: &str| {
        let regions = format!("0x7b000000 0x7b1fffff {kind}\n0xfee00000 0xfeefffff msi\n");
        fs::write(device.join("iommu_group/reserved_regions"), regions).unwrap();
        Obstacle::of(&device)
    };
    symlink(&parent, device.join("physfn")).unwrap();
    assert_eq!(reserve("direct"), Some(Obstacle::ReservedMemory("0x7b000000".into())));
    assert_eq!(reserve("direct-relaxable"), None);
    symlink("../drivers/vfio-pci", parent.join("driver")).unwrap();
    assert_eq!(Obstacle::of(&device), Some(Obstacle::NeedsToken("0000:03:00.0".into())));
}
