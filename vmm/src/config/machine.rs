//! A machine's vCPUs and RAM. The keys that ringfence does not read stay in `written`, which
//! cloud-hypervisor gets and the embedded engine refuses.

use ringfence_policies::options::{self, OptionError, Pair};

use super::KeyValues;
use super::key::Show;

/// cloud-hypervisor's default.
const DEFAULT_MEMORY: u64 = 512 << 20;

#[derive(Clone, Debug)]
pub struct CpuSpec {
    pub boot: u32,
    pub max: u32,
    pub written: KeyValues,
}

impl TryFrom<KeyValues> for CpuSpec {
    type Error = OptionError;

    fn try_from(written: KeyValues) -> options::Result<Self> {
        let count = |key| written.read(key, |pair| pair.number(1..=u16::MAX.into()));
        let boot = count("boot")?.unwrap_or(1);
        Ok(Self { boot, max: count("max")?.unwrap_or(boot), written })
    }
}

impl Default for CpuSpec {
    fn default() -> Self {
        Self { boot: 1, max: 1, written: KeyValues::default() }
    }
}

impl Show for CpuSpec {
    fn show(&self) -> String {
        self.written.to_string()
    }
}

/// All of a guest's RAM, or one of cloud-hypervisor's memory zones.
#[derive(Clone, Debug)]
pub struct MemorySpec {
    pub size: u64,
    pub shared: bool,
    pub hugepages: bool,
    /// `None` stands for the host's default size.
    pub hugepage_size: Option<u64>,
    pub prefault: bool,
    pub thp: bool,
    pub mergeable: bool,
    pub hotplug_size: Option<u64>,
    pub has_virtio_mem: bool,
    pub has_file: bool,
    pub written: KeyValues,
}

impl TryFrom<KeyValues> for MemorySpec {
    type Error = OptionError;

    fn try_from(written: KeyValues) -> options::Result<Self> {
        let method = written.text("hotplug_method").unwrap_or_default().replace(['-', '_'], "");
        Ok(Self {
            size: written.read("size", Pair::size)?.unwrap_or(DEFAULT_MEMORY),
            shared: written.toggle("shared", false)?,
            hugepages: written.toggle("hugepages", false)?,
            hugepage_size: written.read("hugepage_size", Pair::size)?,
            prefault: written.toggle("prefault", false)?,
            thp: written.toggle("thp", true)?,
            mergeable: written.toggle("mergeable", false)?,
            hotplug_size: written.read("hotplug_size", Pair::size)?,
            has_virtio_mem: method.eq_ignore_ascii_case("virtiomem"),
            has_file: written.has("file"),
            written,
        })
    }
}

impl Default for MemorySpec {
    fn default() -> Self {
        let written = KeyValues::default().with("size", &options::format_size(DEFAULT_MEMORY));
        written.try_into().expect("the default size is valid")
    }
}

impl MemorySpec {
    /// Another process can map only RAM that is shared. Sharing a private copy of a file would
    /// write to the file, so that stays private.
    pub fn may_be_made_shared(&self) -> bool {
        self.size != 0 && !self.mergeable && !self.has_file
    }
}

impl Show for MemorySpec {
    fn show(&self) -> String {
        self.written.to_string()
    }
}
