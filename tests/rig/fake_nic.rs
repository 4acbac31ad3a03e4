//! A NIC whose registers hold what was written, behind the trap of a policy.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use ringfence_backend::iommu::{Endpoint, wire};
use ringfence_backend::pci::{Bar, Irq, PciFunction};
use ringfence_backend::trapped::{TrappedDevice, Traps};
use ringfence_policies::nic::Profile;
use vmm_sys_util::eventfd::EventFd;

use crate::driver::{Driver, op};
use crate::fake_host::{FakeHost, count_call};

pub const ENDPOINT: u32 = 0x90;
pub const DOMAIN: u32 = 7;

#[derive(Default)]
pub struct FakeNic {
    pub registers: Mutex<BTreeMap<u64, u32>>,
    pub triggers: Mutex<Vec<EventFd>>,
    /// Connections of its interrupts that succeed before one fails.
    pub fail_connect: Mutex<Option<u32>>,
}

impl PciFunction for FakeNic {
    fn read_config(&self, _offset: u16, data: &mut [u8]) {
        data.fill(0);
    }

    fn write_config(&self, _offset: u16, _data: &[u8]) {}

    fn bars(&self) -> Vec<Bar> {
        Vec::new()
    }

    fn read_bar(&self, _bar: u8, offset: u64, data: &mut [u8]) {
        let value = self.registers.lock().get(&offset).copied().unwrap_or(0);
        data.iter_mut().zip(u64::from(value).to_le_bytes()).for_each(|(to, from)| *to = from);
    }

    fn write_bar(&self, _bar: u8, offset: u64, data: &[u8]) {
        let value = data.iter().rev().fold(0u32, |value, byte| value << 8 | u32::from(*byte));
        self.registers.lock().insert(offset, value);
    }

    fn irq_count(&self, _irq: Irq) -> u32 {
        1
    }

    fn connect_irqs(&self, _irq: Irq, _first: u32, triggers: Vec<EventFd>) -> io::Result<()> {
        count_call(&mut self.fail_connect.lock())?;
        *self.triggers.lock() = triggers;
        Ok(())
    }

    fn disconnect_irqs(&self, _irq: Irq) {}

    fn reset(&self) {
        self.registers.lock().clear();
    }
}

/// A frontend that has attached such a NIC.
pub struct Rig {
    pub driver: Driver,
    pub host: FakeHost,
    pub nic: Arc<FakeNic>,
    pub trapped: Arc<TrappedDevice>,
}

impl Rig {
    pub fn new(policy: &str, profile: &'static Profile) -> Self {
        let (driver, host) = (Driver::without_endpoints(policy), FakeHost::new(1024));
        let nic = Arc::new(FakeNic::default());
        let trapped =
            TrappedDevice::new(&driver.iommu, ENDPOINT, nic.clone(), profile, Traps::Changeable);
        let trapped = Arc::new(trapped);
        let mut endpoint = Endpoint::new(ENDPOINT, "nic".into(), Arc::new(host.clone()));
        endpoint.trapped = Some(trapped.clone());
        driver.iommu.add_group(host.container(), vec![endpoint]).unwrap();

        driver.start(true);
        driver.hello(!0, wire::HELLO_F_SWITCH);
        assert_eq!(driver.attach(DOMAIN, ENDPOINT), wire::S_OK);
        Self { driver, host, nic, trapped }
    }

    /// Returns the status.
    pub fn send(&self, r#type: u8, address: u64, pages: u32, phys: u64) -> u8 {
        self.driver.batch(DOMAIN, &[op(r#type, address, pages, phys)]).0
    }

    pub fn write(&self, register: u32, value: u32) {
        self.trapped.write_bar(0, register.into(), &value.to_le_bytes());
    }

    /// The NIC's own value.
    pub fn register(&self, offset: u32) -> u64 {
        self.nic.registers.lock().get(&offset.into()).copied().unwrap_or(0).into()
    }
}
