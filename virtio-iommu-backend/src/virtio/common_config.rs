//! The registers through which a driver negotiates features and sets up queues.

use virtio_queue::{Queue, QueueT};

use super::interrupts::{CONFIG_CAUSE, Interrupts, QUEUE_CAUSE};
use super::{ActiveQueue, F_VERSION_1, Interrupt, VirtioDevice};
use crate::guest_warn;

pub const SIZE: u32 = 0x38;
const NO_VECTOR: u16 = 0xffff;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;
const NEEDS_RESET: u8 = 0x40;

struct QueueSetup {
    max_size: u16,
    size: u16,
    vector: u16,
    enabled: bool,
    /// The halves of the descriptor table's, the driver area's and the device area's addresses.
    addresses: [u32; 6],
}

impl QueueSetup {
    fn build(&self) -> Result<Queue, virtio_queue::Error> {
        let address = |low: usize| {
            let [low, high] = [low, low + 1].map(|half| u64::from(self.addresses[half]));
            vm_memory::GuestAddress(high << 32 | low)
        };
        let mut queue = Queue::new(self.max_size)?;
        queue.try_set_size(self.size)?;
        queue.try_set_desc_table_address(address(0))?;
        queue.try_set_avail_ring_address(address(2))?;
        queue.try_set_used_ring_address(address(4))?;
        queue.set_ready(true);
        Ok(queue)
    }
}

pub struct CommonConfig {
    device_feature_select: u32,
    driver_feature_select: u32,
    driver_features: u64,
    config_vector: u16,
    status: u8,
    queue_select: u16,
    queues: Vec<QueueSetup>,
    vectors: u16,
    interrupts: Interrupts,
}

impl CommonConfig {
    pub fn new(device: &dyn VirtioDevice, vectors: u16, interrupts: Interrupts) -> Self {
        let queue = |size| QueueSetup {
            max_size: size,
            size,
            vector: NO_VECTOR,
            enabled: false,
            addresses: [0; 6],
        };
        Self {
            device_feature_select: 0,
            driver_feature_select: 0,
            driver_features: 0,
            config_vector: NO_VECTOR,
            status: 0,
            queue_select: 0,
            queues: device.queue_sizes().into_iter().map(queue).collect(),
            vectors,
            interrupts,
        }
    }

    pub fn reset(&mut self, device: &dyn VirtioDevice) {
        device.reset();
        self.interrupts.forget_queues();
        *self = Self::new(device, self.vectors, self.interrupts.clone());
    }

    pub fn read(&self, device: &dyn VirtioDevice, offset: u64) -> u32 {
        let half = |features: u64, select| if select < 2 { features >> (32 * select) } else { 0 };
        match (offset, self.queues.get(usize::from(self.queue_select))) {
            (0x00, _) => self.device_feature_select,
            (0x04, _) => half(device.features(), self.device_feature_select) as u32,
            (0x08, _) => self.driver_feature_select,
            (0x0c, _) => half(self.driver_features, self.driver_feature_select) as u32,
            (0x10, _) => self.config_vector.into(),
            (0x12, _) => self.queues.len() as u32,
            (0x14, _) => self.status.into(),
            (0x16, _) | (0x1e, Some(_)) => self.queue_select.into(),
            (0x18, Some(queue)) => queue.size.into(),
            (0x1a, Some(queue)) => queue.vector.into(),
            (0x1c, Some(queue)) => queue.enabled.into(),
            (0x20..0x38, Some(queue)) => queue.addresses[(offset as usize - 0x20) / 4],
            _ => 0,
        }
    }

    pub fn write(&mut self, device: &dyn VirtioDevice, offset: u64, value: u32) {
        let vector = if value < self.vectors.into() { value as u16 } else { NO_VECTOR };
        let queue = self.queues.get_mut(usize::from(self.queue_select));
        match (offset, queue) {
            (0x00, _) => self.device_feature_select = value,
            (0x08, _) => self.driver_feature_select = value,
            (0x0c, _) if self.status & FEATURES_OK == 0 && self.driver_feature_select < 2 => {
                let shift = 32 * self.driver_feature_select;
                self.driver_features &= !(u64::from(u32::MAX) << shift);
                self.driver_features |= u64::from(value) << shift;
            }
            (0x10, _) => self.config_vector = vector,
            (0x14, _) if value as u8 == 0 => self.reset(device),
            (0x14, _) => self.add_status(device, value as u8),
            (0x16, _) => self.queue_select = value as u16,
            (0x18, Some(queue)) => queue.size = value as u16,
            (0x1a, Some(queue)) => queue.vector = vector,
            (0x1c, Some(queue)) => queue.enabled = value == 1,
            (0x20..0x38, Some(queue)) => queue.addresses[(offset as usize - 0x20) / 4] = value,
            _ => {}
        }
    }

    /// The writes that set new registers to these. The status comes last, because it starts the device.
    pub fn as_writes(&self) -> Vec<(u64, u32)> {
        let half =
            |select: u32| [(0x08, select), (0x0c, (self.driver_features >> (32 * select)) as u32)];
        let mut writes = [half(0), half(1)].concat();
        for (index, queue) in (0..).zip(&self.queues) {
            writes.extend([
                (0x16, index),
                (0x18, queue.size.into()),
                (0x1a, queue.vector.into()),
                (0x1c, queue.enabled.into()),
            ]);
            writes.extend((0x20..).step_by(4).zip(queue.addresses));
        }
        writes.extend([
            (0x00, self.device_feature_select),
            (0x08, self.driver_feature_select),
            (0x10, self.config_vector.into()),
            (0x16, self.queue_select.into()),
        ]);
        writes.extend((self.status != 0).then_some((0x14, self.status.into())));
        writes
    }

    /// Only a reset clears a status bit, so a device is activated at most once between resets.
    fn add_status(&mut self, device: &dyn VirtioDevice, mut bits: u8) {
        if self.driver_features & !device.features() != 0 || self.driver_features & F_VERSION_1 == 0
        {
            bits &= !FEATURES_OK;
        }
        let starting = bits & !self.status & DRIVER_OK != 0;
        self.status |= bits;
        if let Some(Err(error)) = starting.then(|| self.activate(device)) {
            guest_warn!("virtio device {} cannot start: {error}", device.device_id());
            self.status |= NEEDS_RESET;
            self.config_interrupt().signal();
        }
    }

    fn config_interrupt(&self) -> Interrupt {
        self.interrupts.of(self.config_vector, CONFIG_CAUSE)
    }

    fn activate(&self, device: &dyn VirtioDevice) -> Result<(), Box<dyn std::error::Error>> {
        if self.status & FEATURES_OK == 0 {
            return Err("its driver did not agree on features".into());
        }
        let mut queues = Vec::new();
        for setup in &self.queues {
            let queue = setup.enabled.then(|| setup.build()).transpose()?;
            let interrupt = self.interrupts.of(setup.vector, QUEUE_CAUSE);
            queues.push(queue.map(|queue| ActiveQueue { queue, interrupt }));
        }
        device.set_config_interrupt(self.config_interrupt());
        Ok(device.activate(self.driver_features, queues)?)
    }
}
