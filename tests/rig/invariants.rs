//! What has to hold after anything that a guest, a device or the host has done.

use std::collections::BTreeSet;

use ringfence_backend::iommu::Iommu;
use ringfence_backend::iommu::status::{Dma, Trapped};
use ringfence_backend::ram::GuestRam;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::driver::PAGE;
use crate::fake_host::FakeHost;

/// On a fake host.
pub const SHADOW_AREA: std::ops::Range<u64> = 4 << 30..5 << 30;

/// The hosts hold exactly what status says, and only RAM and shadow rings. Or else all DMA has stopped.
#[track_caller]
pub fn check<'a>(iommu: &Iommu, ram: &GuestRam, hosts: impl IntoIterator<Item = &'a FakeHost>) {
    let status = std::iter::repeat_with(|| iommu.status()).find(|it| !it.busy).unwrap();
    let is_halted = status.reason.as_ref().is_some_and(|reason| reason.contains("halted"));
    let has_shadows = status.devices.iter().any(|it| it.trapped == Some(Trapped::Registers));
    let (mut bytes, mut mappings, mut reachable, mut open) = (0, 0, BTreeSet::new(), 0);
    for host in hosts {
        let state = host.state.lock();
        open += usize::from(state.gate_open);
        for (address, &(size, memory, _)) in &state.mappings {
            (bytes, mappings) = (bytes + size, mappings + 1);
            let holds = |start: u64, length| start <= memory && memory + size <= start + length;
            if ram.iter().any(|region| holds(region.as_ptr() as u64, region.len())) {
                reachable.extend((memory..memory + size).step_by(PAGE as usize));
            } else {
                let is_shadow = has_shadows && SHADOW_AREA.contains(address);
                assert!(is_shadow || is_halted, "{address:#x} maps something other than RAM");
            }
        }
    }
    if is_halted {
        assert_eq!((open, &status.policy_in_force), (0, &None), "DMA goes on");
        // A failed unmap may have removed a part.
        return assert!(status.pinned_bytes >= bytes && status.host_mappings >= mappings);
    }
    assert_eq!(
        (status.pinned_bytes, status.host_mappings),
        (bytes, mappings),
        "the account is wrong"
    );
    assert_eq!(status.reachable_bytes, reachable.len() as u64 * PAGE, "the host holds other pages");
    let with_dma =
        status.devices.iter().filter(|it| matches!(it.dma, Dma::Translated | Dma::AllRam));
    assert_eq!(open, with_dma.count(), "{:?}", status.devices);
    let reaches_all = status.devices.iter().any(|it| it.dma == Dma::AllRam);
    assert!(!reaches_all || iommu.policy().maps_all_ram(), "a device bypasses its policy");
}
