//! Who takes part, and what each has to reach.

pub const BASELINE: &str = "no protection";
pub const SECOND_BASELINE: &str = "no protection, again";

#[derive(Clone, Copy, PartialEq)]
pub enum Vmm {
    /// With its policy.
    Ringfence(&'static str),
    Qemu,
    CloudHypervisor,
}

/// The guest's driver for its IOMMU.
#[derive(Clone, Copy, PartialEq)]
pub enum Driver {
    /// It sees no IOMMU.
    None,
    Frontend,
    StockLazy,
    StockStrict,
}

/// A multiple of the throughput of the fastest of those named.
pub type Target = (f64, &'static [&'static str]);

pub struct Contender {
    pub name: &'static str,
    pub vmm: Vmm,
    pub driver: Driver,
    pub target: Option<Target>,
}

const UNPROTECTED: &[&str] = &[BASELINE];
const LAZY_PEERS: &[&str] = &["QEMU, lazy", "cloud-hypervisor, lazy"];
const STRICT_PEERS: &[&str] = &["QEMU, strict", "cloud-hypervisor, strict"];

const fn policy(name: &'static str, policy: &'static str, target: Option<Target>) -> Contender {
    Contender { name, vmm: Vmm::Ringfence(policy), driver: Driver::Frontend, target }
}

const fn stock(name: &'static str, driver: Driver, peers: &'static [&str]) -> Contender {
    Contender { name, vmm: Vmm::Ringfence("single-use"), driver, target: Some((1.5, peers)) }
}

impl Contender {
    pub fn is_part_of_a_target(&self) -> bool {
        let mut references =
            CONTENDERS.iter().filter_map(|it| it.target).flat_map(|(_, names)| names);
        self.target.is_some()
            || self.name == SECOND_BASELINE
            || references.any(|it| *it == self.name)
    }

    /// It then needs a host CPU more than the others.
    pub fn polls(&self) -> bool {
        matches!(self.vmm, Vmm::Ringfence(policy) if policy.contains("poll="))
    }
}

const fn reference(name: &'static str, vmm: Vmm, driver: Driver) -> Contender {
    Contender { name, vmm, driver, target: None }
}

/// A guest waits longer for its turn than the default idle time, and would start each trial cold.
pub static CONTENDERS: [Contender; 20] = [
    Contender {
        target: Some((1.0, &["cloud-hypervisor, no protection"])),
        ..reference(BASELINE, Vmm::Ringfence("direct-map"), Driver::None)
    },
    reference(SECOND_BASELINE, Vmm::Ringfence("direct-map"), Driver::None),
    policy("direct-map", "direct-map", Some((0.98, UNPROTECTED))),
    policy("persistent", "persistent,idle=3600s", Some((0.98, UNPROTECTED))),
    policy("bounce", "bounce,idle=3600s", Some((0.85, UNPROTECTED))),
    policy("software", "software,idle=3600s", Some((0.6, UNPROTECTED))),
    policy("shared, deferred", "shared,invalidation=deferred", Some((0.7, UNPROTECTED))),
    policy("shared, strict", "shared", None),
    policy("single-use, deferred", "single-use,invalidation=deferred", Some((2.0, LAZY_PEERS))),
    policy("single-use, strict", "single-use", Some((2.0, STRICT_PEERS))),
    policy("shared, deferred, polled", "shared,invalidation=deferred,poll=20ms", None),
    policy("single-use, strict, polled", "single-use,poll=20ms", None),
    reference(
        "stock guest, strict, polled",
        Vmm::Ringfence("single-use,poll=20ms"),
        Driver::StockStrict,
    ),
    stock("stock guest, lazy", Driver::StockLazy, LAZY_PEERS),
    stock("stock guest, strict", Driver::StockStrict, STRICT_PEERS),
    reference(LAZY_PEERS[0], Vmm::Qemu, Driver::StockLazy),
    reference(STRICT_PEERS[0], Vmm::Qemu, Driver::StockStrict),
    reference("cloud-hypervisor, no protection", Vmm::CloudHypervisor, Driver::None),
    reference(LAZY_PEERS[1], Vmm::CloudHypervisor, Driver::StockLazy),
    reference(STRICT_PEERS[1], Vmm::CloudHypervisor, Driver::StockStrict),
];
