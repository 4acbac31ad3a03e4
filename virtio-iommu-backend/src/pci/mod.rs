//! PCI functions as an engine sees them. The split is VFIO's: the function has config space,
//! BAR contents and interrupt eventfds; the engine decodes BARs and emulates MSI and MSI-X tables.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::sync::Arc;

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

mod config_space;
pub mod registers;

pub use config_space::ConfigSpace;

#[derive(Clone, Debug)]
pub struct Bar {
    pub index: u8,
    pub size: u64,
    /// The parts that the guest reaches without an exit. The rest is trapped.
    pub direct: Option<DirectRanges>,
}

#[derive(Clone, Debug)]
pub struct DirectRanges {
    pub file: Arc<File>,
    /// Where the BAR starts in the file.
    pub offset: u64,
    /// Whole pages, as offsets into the BAR.
    pub ranges: Vec<Range<u64>>,
}

/// The kinds of interrupt, in VFIO's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Irq {
    Intx,
    Msi,
    MsiX,
}

/// A trapped 32-bit register of BAR 0, whose writes need not leave the host's kernel.
#[derive(Clone)]
pub enum Shortcut {
    /// A few writes may wait in the engine's backlog, but not past the guest's next exit.
    Deferred { offset: u32 },
    /// For a write of this value it is enough to signal `event`.
    Forwarded { offset: u32, value: u32, event: Arc<EventFd> },
}

impl Shortcut {
    pub fn offset(&self) -> u64 {
        let (Self::Deferred { offset } | Self::Forwarded { offset, .. }) = self;
        (*offset).into()
    }
}

/// A call back into the engine.
pub type Hook = Arc<dyn Fn() + Send + Sync>;

/// Passes the engine's deferred writes to `write_bar`, and then lets up to so many more wait.
pub type DeliverBacklog = Arc<dyn Fn(u32) + Send + Sync>;

/// A function lasts as long as its tenant, and goes through these steps at each boot of the guest:
///
/// 1. The engine puts it on the bus, with `bars`, `shortcuts`, `watch_bars` and `use_backlog`.
/// 2. The guest runs. Its accesses and its changes of interrupts come from any thread, in any order.
/// 3. The vCPUs stop, and then the engine calls `reset`: first for assigned devices, then for the rest.
///
/// Dropping a function ends its life, at any step. An assigned device then stops its DMA.
/// Offsets and sizes come from the guest. An access that makes no sense is dropped, or reads ones.
pub trait PciFunction: Send + Sync {
    fn read_config(&self, offset: u16, data: &mut [u8]);
    fn write_config(&self, offset: u16, data: &[u8]);

    fn bars(&self) -> Vec<Bar>;
    /// An engine is free to ignore them.
    fn shortcuts(&self) -> Vec<Shortcut> {
        Vec::new()
    }
    /// `watcher` is called whenever the direct ranges of `bars`, or the shortcuts, have changed.
    fn watch_bars(&self, _watcher: Hook) {}
    fn use_backlog(&self, _deliver: DeliverBacklog) {}
    fn read_bar(&self, bar: u8, offset: u64, data: &mut [u8]);
    fn write_bar(&self, bar: u8, offset: u64, data: &[u8]);
    /// An eventfd at whose signal the host's kernel writes this value to BAR 0.
    fn write_on_signal(&self, _offset: u32, _value: u32) -> io::Result<EventFd> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn irq_count(&self, irq: Irq) -> u32;
    /// Whether each vector costs the host one of its own, so that only those in use may be connected.
    fn has_scarce_vectors(&self) -> bool {
        false
    }
    /// Makes `irq` the kind in use, and signals `triggers` for its vectors from `first` on.
    fn connect_irqs(&self, irq: Irq, first: u32, triggers: Vec<EventFd>) -> io::Result<()>;
    fn disconnect_irqs(&self, irq: Irq);
    /// INTx masks itself when it fires. This unmasks it now, or whenever `on` is signalled.
    fn unmask_intx(&self, _on: Option<&EventFd>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The words that a driver would write to BAR 0, with their offsets, to bring a new function of
    /// this kind to where this one is. An assigned device has none, because its driver parks it.
    fn state_as_writes(&self) -> Vec<(u64, u32)> {
        Vec::new()
    }

    /// Puts the function as it is at power-on. Assigned devices go first, so that DMA stops before its mappings go.
    fn reset(&self);
}

#[allow(unsafe_code)]
pub fn into_eventfd(file: impl IntoRawFd) -> EventFd {
    // SAFETY: the descriptor is open, and its only owner gives it up.
    unsafe { EventFd::from_raw_fd(file.into_raw_fd()) }
}

pub fn new_eventfd() -> io::Result<EventFd> {
    EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)
}

/// Only a full counter fails, and then an interrupt is pending already.
pub fn signal(trigger: &EventFd) {
    let _ = trigger.write(1);
}

/// Adds to or replaces a function's interrupt eventfds, of which it has at most `count`.
pub(crate) fn splice_triggers(
    connected: &mut Vec<EventFd>,
    count: u32,
    first: u32,
    triggers: Vec<EventFd>,
) -> io::Result<()> {
    let (first, end) = (first as usize, first as usize + triggers.len());
    if first > connected.len() || end > count as usize {
        let message = format!("vectors {first}..{end} of {count} leave a gap or do not exist");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    connected.splice(first..end.min(connected.len()), triggers);
    Ok(())
}
