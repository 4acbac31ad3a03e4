//! A virtio device as a PCI function with a BAR of memory, and one of ports for kicks.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use vmm_sys_util::eventfd::EventFd;

use super::VirtioDevice;
use super::common_config::{self, CommonConfig};
use super::interrupts::Interrupts;
use crate::pci::registers::{CAP_MSIX, CAP_VENDOR, INTERRUPT_PIN, copy_overlap};
use crate::pci::{Bar, ConfigSpace, Irq, PciFunction};

// A page of the BAR for each structure.
const COMMON: u64 = 0x0000;
const ISR: u64 = 0x1000;
const DEVICE: u64 = 0x2000;
const NOTIFY: u64 = 0x3000;
const MSIX_TABLE: u32 = 0x4000;
const MSIX_PENDING: u32 = 0x5000;
const BAR_SIZE: u64 = 0x8000;
const PAGE: u64 = 0x1000;

const NOTIFY_STRIDE: u32 = 4;
/// KVM serves a port without emulating the instruction. Every queue has the same one.
const PORT_BAR: u8 = 2;
const PORTS: u32 = 16;
const MAX_VECTORS: usize = 256;

pub struct VirtioPci {
    device: Arc<dyn VirtioDevice>,
    power_on_config: ConfigSpace,
    config: Mutex<ConfigSpace>,
    /// The capability through which config space reaches the BAR.
    window: u16,
    common: Mutex<CommonConfig>,
    vectors: u16,
    interrupts: Interrupts,
}

/// A `virtio_pci_cap` without its id and link.
fn structure(kind: u8, bar: u8, offset: u64, length: u32, extra: &[u8]) -> Vec<u8> {
    let head = [16 + extra.len() as u8, kind, bar, 0, 0, 0];
    [&head[..], &(offset as u32).to_le_bytes(), &length.to_le_bytes(), extra].concat()
}

impl VirtioPci {
    pub fn new(device: Arc<dyn VirtioDevice>) -> Self {
        let vectors = (device.queue_sizes().len() + 1).min(MAX_VECTORS) as u16;
        let mut config = ConfigSpace::new(0x1af4, 0x1040 + device.device_id(), device.class());
        config.define(INTERRUPT_PIN, &[1], &[]);
        config.define_bar(BAR_SIZE);
        config.define_port_bar(PORT_BAR, PORTS);
        for body in [
            structure(1, 0, COMMON, common_config::SIZE, &[]),
            // A driver takes the first of these two that it can use.
            structure(2, PORT_BAR, 0, PORTS, &[0; 4]),
            structure(2, 0, NOTIFY, PAGE as u32, &NOTIFY_STRIDE.to_le_bytes()),
            structure(3, 0, ISR, 1, &[]),
            structure(4, 0, DEVICE, device.config().len() as u32, &[]),
        ] {
            config.add_capability(CAP_VENDOR, &body, &[]);
        }
        let writable = [&[0, 0, 0xff, 0, 0, 0][..], &[0xff; 12]].concat();
        let window = config.add_capability(CAP_VENDOR, &structure(5, 0, 0, 0, &[0; 4]), &writable);
        let places = [MSIX_TABLE, MSIX_PENDING].map(u32::to_le_bytes).concat();
        let msix = [&(vectors - 1).to_le_bytes()[..], &places].concat();
        config.add_capability(CAP_MSIX, &msix, &[0, 0xc0]);

        let interrupts = Interrupts::default();
        Self {
            common: Mutex::new(CommonConfig::new(&*device, vectors, interrupts.clone())),
            config: Mutex::new(config.clone()),
            power_on_config: config,
            device,
            window,
            vectors,
            interrupts,
        }
    }

    /// The BAR, offset and length that the window is aimed at, if `offset` is its data register.
    fn window_target(&self, offset: u16) -> Option<(u8, u64, usize)> {
        let mut fields = [0; 12];
        self.config.lock().read(self.window + 4, &mut fields);
        let [bar, _, _, _, a, b, c, d, length, ..] = fields;
        (offset == self.window + 16 && matches!(length, 1 | 2 | 4))
            .then(|| (bar, u32::from_le_bytes([a, b, c, d]).into(), length.into()))
    }
}

impl PciFunction for VirtioPci {
    fn read_config(&self, offset: u16, data: &mut [u8]) {
        self.config.lock().read(offset, data);
        if let Some((bar, at, length)) = self.window_target(offset) {
            let length = length.min(data.len());
            self.read_bar(bar, at, &mut data[..length]);
        }
    }

    fn write_config(&self, offset: u16, data: &[u8]) {
        self.config.lock().write(offset, data);
        if let Some((bar, at, length)) = self.window_target(offset) {
            self.write_bar(bar, at, &data[..length.min(data.len())]);
        }
    }

    fn bars(&self) -> Vec<Bar> {
        let bar = |(index, size)| Bar { index, size, direct: None };
        [(0, BAR_SIZE), (PORT_BAR, PORTS.into())].map(bar).into()
    }

    fn read_bar(&self, bar: u8, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let within = offset % PAGE;
        match (bar, offset - within) {
            (0, COMMON) => {
                let common = self.common.lock();
                for (at, word) in (within..).step_by(4).zip(data.chunks_mut(4)) {
                    copy_overlap(word, 0, &common.read(&*self.device, at).to_le_bytes(), 0);
                }
            }
            (0, ISR) if within == 0 => copy_overlap(data, 0, &[self.interrupts.take_causes()], 0),
            (0, DEVICE) => copy_overlap(data, within as u16, &self.device.config(), 0),
            _ => {}
        }
    }

    fn write_bar(&self, bar: u8, offset: u64, data: &[u8]) {
        let within = offset % PAGE;
        match (bar, offset - within) {
            (PORT_BAR, 0) => data
                .first_chunk()
                .into_iter()
                .for_each(|it| self.device.notify(u16::from_le_bytes(*it))),
            (0, NOTIFY) => self.device.notify(within as u16 / NOTIFY_STRIDE as u16),
            (0, COMMON) => {
                let mut common = self.common.lock();
                for (at, word) in (within..).step_by(4).zip(data.chunks(4)) {
                    let mut value = [0; 4];
                    copy_overlap(&mut value, 0, word, 0);
                    common.write(&*self.device, at, u32::from_le_bytes(value));
                }
            }
            (0, DEVICE) => self.device.write_config(within, data),
            _ => {}
        }
    }

    fn irq_count(&self, irq: Irq) -> u32 {
        match irq {
            Irq::Intx => 1,
            Irq::Msi => 0,
            Irq::MsiX => self.vectors.into(),
        }
    }

    fn connect_irqs(&self, irq: Irq, first: u32, triggers: Vec<EventFd>) -> io::Result<()> {
        self.interrupts.connect(irq, self.irq_count(irq), first, triggers)
    }

    fn disconnect_irqs(&self, irq: Irq) {
        self.interrupts.disconnect(irq);
    }

    fn unmask_intx(&self, on: Option<&EventFd>) -> io::Result<()> {
        self.interrupts.unmask_pin(on)
    }

    fn state_as_writes(&self) -> Vec<(u64, u32)> {
        self.common
            .lock()
            .as_writes()
            .into_iter()
            .map(|(offset, word)| (COMMON + offset, word))
            .collect()
    }

    fn reset(&self) {
        self.common.lock().reset(&*self.device);
        self.device.power_on();
        [Irq::Intx, Irq::MsiX].into_iter().for_each(|irq| self.disconnect_irqs(irq));
        *self.config.lock() = self.power_on_config.clone();
    }
}
