//! One message-signalled interrupt, on its way from an eventfd to KVM.

use std::io;
use std::sync::Arc;

use ringfence_backend::guest_warn;
use ringfence_backend::pci::new_eventfd;
use vmm_sys_util::eventfd::EventFd;

use crate::engines::embedded::vm::{Message, Vm};

/// While it is masked KVM does not watch the eventfd, whose count is then the pending bit.
pub struct Vector {
    vm: Arc<Vm>,
    trigger: EventFd,
    /// KVM has 4,096 lines, so a vector gets one only when it is first unmasked.
    line: Option<u32>,
    unmasked: bool,
}

pub fn triggers(vectors: &[Vector]) -> io::Result<Vec<EventFd>> {
    vectors.iter().map(|vector| vector.trigger.try_clone()).collect()
}

impl Vector {
    pub fn several(vm: &Arc<Vm>, count: u16) -> io::Result<Vec<Self>> {
        let new = |_| {
            let trigger = new_eventfd()?;
            Ok(Self { vm: vm.clone(), trigger, line: None, unmasked: false })
        };
        (0..count).map(new).collect()
    }

    pub fn is_pending(&self) -> bool {
        !self.unmasked && self.trigger.read().is_ok() && self.trigger.write(1).is_ok()
    }

    /// `None` masks it.
    pub fn set(&mut self, message: Option<Message>) {
        if let Err(error) = self.try_set(message) {
            guest_warn!("KVM cannot route the guest's interrupt {message:x?}: {error}");
        }
    }

    fn try_set(&mut self, message: Option<Message>) -> io::Result<()> {
        self.line = self.line.or_else(|| message.map(|_| self.vm.new_line()));
        let Some(line) = self.line else { return Ok(()) };
        if let Some(message) = message {
            self.vm.route(line, message)?;
        }
        match (self.unmasked, message.is_some()) {
            (false, true) => {
                // KVM would deliver it, but leave the count to look pending for ever.
                let pending = self.trigger.read().is_ok();
                let watched = self.vm.hypervisor.watch(&self.trigger, None, line);
                if pending {
                    self.trigger.write(1)?;
                }
                watched?;
            }
            (true, false) => self.vm.hypervisor.unwatch(&self.trigger, line)?,
            _ => {}
        }
        self.unmasked = message.is_some();
        Ok(())
    }
}
