//! What a machine's devices need of KVM. A fuzzer has its own.
#![allow(unsafe_code)]

use std::io;

use kvm_bindings::{KvmIrqRouting, kvm_irq_routing_entry, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, VmFd};
use ringfence_backend::pci::Shortcut;
use vmm_sys_util::eventfd::EventFd;

pub trait Hypervisor: Send + Sync {
    /// # Safety
    /// The memory must stay mapped until the slot is deleted, which a size of zero does.
    unsafe fn set_slot(&self, slot: kvm_userspace_memory_region) -> io::Result<()>;
    /// Replaces all of them.
    fn set_routes(&self, routes: &[kvm_irq_routing_entry]) -> io::Result<()>;
    /// `trigger` raises the line. With `acknowledged`, it stays up until the guest has served it.
    fn watch(&self, trigger: &EventFd, acknowledged: Option<&EventFd>, line: u32)
    -> io::Result<()>;
    fn unwatch(&self, trigger: &EventFd, line: u32) -> io::Result<()>;
    /// Turns a shortcut on or off for the BAR at this address.
    fn set_shortcut(&self, bar: u64, shortcut: &Shortcut, is_on: bool) -> io::Result<()>;
}

impl Hypervisor for VmFd {
    unsafe fn set_slot(&self, slot: kvm_userspace_memory_region) -> io::Result<()> {
        // SAFETY: the caller keeps the memory, and KVM refuses overlaps.
        Ok(unsafe { self.set_user_memory_region(slot) }?)
    }

    fn set_routes(&self, routes: &[kvm_irq_routing_entry]) -> io::Result<()> {
        Ok(self.set_gsi_routing(&KvmIrqRouting::from_entries(routes).map_err(io::Error::other)?)?)
    }

    fn watch(
        &self,
        trigger: &EventFd,
        acknowledged: Option<&EventFd>,
        line: u32,
    ) -> io::Result<()> {
        Ok(match acknowledged {
            Some(acknowledged) => self.register_irqfd_with_resample(trigger, acknowledged, line),
            None => self.register_irqfd(trigger, line),
        }?)
    }

    fn unwatch(&self, trigger: &EventFd, line: u32) -> io::Result<()> {
        Ok(self.unregister_irqfd(trigger, line)?)
    }

    fn set_shortcut(&self, bar: u64, shortcut: &Shortcut, is_on: bool) -> io::Result<()> {
        let address = IoEventAddress::Mmio(bar + shortcut.offset());
        Ok(match (shortcut, is_on) {
            (Shortcut::Deferred { .. }, true) => self.register_coalesced_mmio(address, 4),
            (Shortcut::Deferred { .. }, false) => self.unregister_coalesced_mmio(address, 4),
            (Shortcut::Forwarded { value, event, .. }, true) => {
                self.register_ioevent(event, &address, *value)
            }
            (Shortcut::Forwarded { value, event, .. }, false) => {
                self.unregister_ioevent(event, &address, *value)
            }
        }?)
    }
}
