//! A tenant's balloon, with cloud-hypervisor's keys. ringfence's own IOMMU and frontend provide it.

use ringfence_backend::iommu::BalloonConfig;
use ringfence_policies::options::{self, OptionError, Pair};

use super::KeyValues;
use super::key::Show;

pub const KEYS: [&str; 4] = ["size", "free_page_reporting", "deflate_on_oom", "unpinned"];
/// These keys place cloud-hypervisor's balloon on its bus. Ours has no PCI function of its own.
const PLACEMENT: [&str; 4] = ["id", "iommu", "pci_segment", "pci_device_id"];

#[derive(Clone)]
pub struct BalloonSpec {
    pub config: BalloonConfig,
    pub written: KeyValues,
}

impl TryFrom<KeyValues> for BalloonSpec {
    type Error = OptionError;

    fn try_from(written: KeyValues) -> options::Result<Self> {
        written.clone().without(&PLACEMENT).refuse_other_keys(&KEYS)?;
        let config = BalloonConfig {
            size: written.read("size", Pair::size)?.unwrap_or(0),
            free_page_reporting: written.toggle("free_page_reporting", false)?,
            deflate_on_oom: written.toggle("deflate_on_oom", false)?,
            unpinned: written.toggle("unpinned", false)?,
        };
        Ok(Self { config, written })
    }
}

impl Show for BalloonSpec {
    fn show(&self) -> String {
        self.written.to_string()
    }
}
