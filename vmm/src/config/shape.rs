//! What a machine's description means for its protection: its size, its slots, and who else may
//! have its RAM pinned.

use anyhow::{Context, bail};
use ringfence_backend::iommu::{BalloonConfig, Iommu};

use super::{Author, EngineName, MemorySpec, TenantSpec, flag};

const FOREIGN_DMA: &str = "a device that ringfence does not protect may have all RAM pinned";
const SERVER_MAY_PIN: &str = "a vhost-user server has the guest's RAM, and may have pinned it for hardware; if it drives none, launch with --balloon size=0,unpinned=on";
/// The request queues of `ringfence serve`, which cannot know how many vCPUs its guest has.
const DEFAULT_SERVED_VCPUS: u16 = 8;

/// What the IOMMU has to know of a machine before its guest runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sizing {
    pub vcpus: u16,
    /// `None` if the guest has no balloon, or has cloud-hypervisor's own.
    pub balloon: Option<BalloonConfig>,
    /// The most RAM that may be added.
    pub hotplug_bytes: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Shape {
    pub sizing: Sizing,
    /// This is 0 under `ringfence serve`, where the size is known only once the VMM connects.
    pub memory_bytes: u64,
    /// The slots that disks and cloud-hypervisor's own devices name.
    pub used_slots: Vec<u8>,
    /// The kernel's command line and the OEM strings, where the tenant may name its policy.
    pub words: String,
    /// Whether a vhost-user server has the RAM. A shared folder's does not count: it drives no hardware.
    pub has_server: bool,
    /// Whether a device that ringfence does not protect may have all RAM pinned.
    has_foreign_dma: bool,
    /// Why the machine's RAM cannot be shared with ringfence.
    obstacle: Option<&'static str>,
}

/// `parts` are the machine's RAM and then its zones.
fn obstacle(spec: &TenantSpec, parts: &[MemorySpec]) -> Option<&'static str> {
    let anywhere = |holds: fn(&MemorySpec) -> bool| parts.iter().any(holds);
    if anywhere(|it| it.has_virtio_mem) && anywhere(|it| it.hotplug_size.is_some()) {
        Some("virtio-mem cannot tell us which RAM is plugged; use hotplug_method=acpi")
    } else if spec.engine_flags.has("--balloon") || spec.engine_flags.has("--pvmemcontrol") {
        Some(
            "cloud-hypervisor's own balloon or pvmemcontrol would replace pages that the device still has mapped; remove it",
        )
    } else if anywhere(|it| it.mergeable) {
        Some("mergeable memory cannot be shared with us; turn it off")
    } else if anywhere(|it| it.has_file && !it.shared) {
        Some("a private copy of a file cannot be shared with us; make that memory zone shared")
    } else {
        None
    }
}

impl Shape {
    pub fn of(spec: &TenantSpec) -> anyhow::Result<Self> {
        let balloon = spec.balloon.as_ref().map(|balloon| balloon.config);
        if spec.engine_name() == EngineName::External {
            let vcpus = spec.vcpus.unwrap_or(DEFAULT_SERVED_VCPUS);
            let sizing = Sizing { vcpus, balloon, hotplug_bytes: spec.hotplug_size.unwrap_or(0) };
            return Ok(Self { sizing, ..Self::default() });
        }
        let (flags, cpus) = (&spec.engine_flags, spec.cpus.clone().unwrap_or_default());
        let zones = flags.values("--memory-zone").map(|zone| zone.clone().try_into());
        let parts = [Ok(spec.memory.clone().unwrap_or_default())].into_iter().chain(zones);
        let parts: Vec<MemorySpec> =
            parts.collect::<Result<_, _>>().context("--memory-zone").context(flag::ENGINE_FLAGS)?;
        let sum =
            |size: fn(&MemorySpec) -> u64| parts.iter().map(size).fold(0, u64::saturating_add);
        let other_slots = spec.passed_values().filter_map(|(_, keys)| keys.slot().ok()?);
        let oem_strings = flags.values("--platform").flat_map(|keys| keys.list("oem_strings"));
        let mut shape = Self {
            sizing: Sizing {
                vcpus: cpus.boot.max(cpus.max) as u16,
                balloon,
                hotplug_bytes: sum(|part| part.hotplug_size.unwrap_or(0)),
            },
            memory_bytes: sum(|part| part.size),
            used_slots: spec.disks.iter().filter_map(|disk| disk.slot).chain(other_slots).collect(),
            words: Vec::from_iter(oem_strings.chain(spec.cmdline.as_deref())).join(" "),
            has_server: flags.has("--generic-vhost-user")
                || spec.disks.iter().any(|disk| disk.vhost_user)
                || spec.net.iter().any(|net| net.is_on("vhost_user")),
            has_foreign_dma: ["--device", "--vdpa", "--user-device"].iter().any(|it| flags.has(it)),
            obstacle: obstacle(spec, &parts),
        };
        let has_huge_pages = parts.iter().any(|part| part.hugepages);
        if spec.engine_name() == EngineName::CloudHypervisor
            && !shape.needs_our_balloon(spec, has_huge_pages)
        {
            shape.sizing.balloon = None;
        }
        Ok(shape)
    }

    /// cloud-hypervisor's own balloon needs no frontend, but it frees pages whoever has them pinned
    /// or reserved. So it stays only for a VM in which nobody can.
    fn needs_our_balloon(&self, spec: &TenantSpec, has_huge_pages: bool) -> bool {
        let may_get_a_device = !spec.devices.is_empty() || spec.api_socket.is_some();
        (spec.boots_a_guest() || spec.author == Author::ApiClient)
            && self.can_share_memory()
            && (may_get_a_device || self.has_foreign_dma || self.has_server || has_huge_pages)
    }

    /// Keeps memory from going back to the host while another party may have it pinned.
    /// Call it before that party gets the RAM.
    pub fn guard_memory(&self, iommu: &Iommu) {
        if self.has_foreign_dma {
            iommu.keep_all_memory(FOREIGN_DMA);
        }
        if self.has_server {
            iommu.doubt_memory(Some(SERVER_MAY_PIN));
        }
    }

    pub fn can_share_memory(&self) -> bool {
        self.obstacle.is_none()
    }

    /// Refuses a VM of another process that cannot have a protected device.
    pub fn check_takes_devices(&self) -> anyhow::Result<()> {
        match self.obstacle {
            Some(obstacle) => bail!("this VM cannot have an assigned device: {obstacle}"),
            None => Ok(()),
        }
    }
}
