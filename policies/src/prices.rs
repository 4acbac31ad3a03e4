//! What exits, flushes and copied bytes cost, in CPU cycles. Both `policy advise` and the benchmark's
//! meter use these prices; docs/benchmark.md says how.

/// An amount for each kind of event.
#[derive(Clone, Copy, Default)]
pub struct Events {
    pub exit_to_kernel: f64,
    pub exit_to_ioeventfd: f64,
    pub port_exit_to_user_space: f64,
    pub mmio_exit_to_user_space: f64,
    pub iotlb_flush: f64,
}

/// The flush of an older VT-d, from Willmann, Rixner and Cox, "Protection Strategies for Direct Access
/// to Virtualized I/O Devices", USENIX ATC 2008, table 2. We know of no published figure for AMD's IOMMU.
const IOTLB_FLUSH: f64 = 1217.0;

/// An EPYC 9755. The exits are kvm-unit-tests' `cpuid`, `mmio-wildcard-eventfd`, `portio-no-eventfd`
/// and `mmio-no-eventfd`, from Sandipan Das, "[PATCH 0/8] KVM: Add support for hardware-switched mediated
/// PMU", kvm@vger.kernel.org, 10 August 2026, `<cover.1786345201.git.sandipan.das@amd.com>`.
/// This is its cheaper column, "hw-switched". Both columns have a PMU passed through.
pub const AMD: Events = Events {
    exit_to_kernel: 2592.0,
    exit_to_ioeventfd: 3666.0,
    port_exit_to_user_space: 21_455.0,
    mmio_exit_to_user_space: 26_835.0,
    iotlb_flush: IOTLB_FLUSH,
};

/// A Sandy Bridge. The exits are the same tests, from Andy Lutomirski, "[PATCH] x86, kvm, vmx: Always use
/// LOAD_IA32_EFER if available", kvm@vger.kernel.org, 7 November 2014,
/// `<32d96cddbe65b897151b95a0e0f8326e404646f8.1415413387.git.luto@amacapital.net>`, column "After".
pub const INTEL: Events = Events {
    exit_to_kernel: 1932.0,
    exit_to_ioeventfd: 4645.0,
    port_exit_to_user_space: 7942.0,
    mmio_exit_to_user_space: 11_165.0,
    iotlb_flush: IOTLB_FLUSH,
};

/// A byte that is copied within the cache, and one from DRAM. `make bench-copies` has measured both
/// natively on an AMD EPYC (Zen 5), which stands for both machines.
pub const WARM_BYTE: f64 = 0.038;
pub const COLD_BYTE: f64 = 0.375;
