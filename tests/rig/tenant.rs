//! A tenant's whole life, a step at a time: its guest's requests, its operator's, and its host's failures.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use arbitrary::Arbitrary;
use ringfence_backend::iommu::status::{Direction, Fault};
use ringfence_backend::iommu::{Endpoint, IommuConfig, Outcome, wire};
use ringfence_backend::pci::{Irq, PciFunction, new_eventfd};
use ringfence_backend::ram::GuestRam;
use ringfence_backend::trapped::{TrappedDevice, Traps};
use ringfence_backend::virtio::VirtioDevice;
use ringfence_policies::nic::PROFILES;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use zerocopy::IntoBytes;

use crate::driver::{Driver, PAGE, REGION, wait_until};
use crate::fake_host::FakeHost;
use crate::fake_nic::FakeNic;
use crate::invariants;

pub const POLICIES: [&str; 8] = [
    "direct-map",
    "single-use,maps=doorbell",
    "shared,invalidation=deferred",
    "persistent",
    "software",
    "bounce",
    "single-use,max_pinned=64K",
    "persistent,on_fault=quarantine",
];
/// The first two are groups of their own, and the last two share one.
pub const DEVICES: usize = 4;
/// The guest's pages for map queues, grants and rings start here, past its virtqueue.
pub const FIRST_PAGE: u16 = 32;

/// Addresses count pages. Those in RAM count from [`FIRST_PAGE`].
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Op {
    pub kind: u8,
    pub access: u8,
    pub address: u8,
    pub pages: u8,
    pub phys: u16,
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Step {
    // The host and the operator.
    Plug { device: u8 },
    Unplug { device: u8 },
    SetRam { is_whole: bool },
    Offer { policy: u8 },
    Fault { device: u8 },
    Reboot,
    FailCall { device: u8, successes: u8, for_good: bool },
    FailInterrupts { device: u8, successes: u8 },
    // The guest.
    Start { extension: bool },
    Hello { policies: u8, can_switch: bool },
    Attach { domain: bool, device: u8, bypass: bool },
    Detach { domain: bool, device: u8 },
    Batch { domain: bool, ops: Vec<Op> },
    Bypass(bool),
    Switch { step: u8, value: u8 },
    Counters { cpu: u16, phys: u32 },
    QueueMap { queue: u8, op: Op },
    Write { page: u8, word: u8, value: u64 },
    Register { device: u8, offset: u16, value: u32 },
    Holdings { device: u8, lasting: u32, wider: u64, dropped: u64 },
    GiveBack { page: u16, pages: u8 },
    NameDriver { device: u8, name: Vec<u8>, copied: u32, in_place: u32 },
}

pub struct Device {
    pub host: FakeHost,
    pub nic: Arc<FakeNic>,
    trapped: Option<Arc<TrappedDevice>>,
}

pub struct Tenant {
    pub driver: Driver,
    pub devices: [Device; DEVICES],
    ram: GuestRam,
    switch: Option<JoinHandle<Outcome>>,
}

fn index(device: u8) -> usize {
    usize::from(device) % DEVICES
}

fn id(device: u8) -> u32 {
    0x80 + index(device) as u32
}

pub fn phys(page: u16) -> u64 {
    u64::from(FIRST_PAGE + page % 512) * PAGE
}

impl Op {
    fn encode(self) -> wire::Op {
        let (address, pages) = (u64::from(self.address) * PAGE, self.pages.into());
        wire::Op {
            r#type: self.kind % 8,
            access: self.access % 5,
            reserved: 0,
            pages,
            address,
            phys: phys(self.phys),
        }
    }
}

impl Tenant {
    /// The tenant has no devices yet.
    pub fn new(policy: u8) -> Self {
        let policy = POLICIES[usize::from(policy) % POLICIES.len()].parse().unwrap();
        let balloon = Some(Default::default());
        let driver = Driver::configured(IommuConfig { policy, balloon, ..Default::default() });
        driver.iommu.set_hears_faults(true);
        let devices = [(); DEVICES].map(|()| Device {
            host: FakeHost::new(64),
            nic: Arc::default(),
            trapped: None,
        });
        Self { ram: driver.ram.clone(), driver, devices, switch: None }
    }

    fn plug(&mut self, device: u8) {
        let members = if index(device) < 2 { vec![device] } else { vec![2, 3] };
        let (iommu, plugged) = (&self.driver.iommu, self.driver.iommu.status().devices);
        if members
            .iter()
            .any(|member| plugged.iter().any(|it| it.host_address == id(*member).to_string()))
        {
            return;
        }
        let container = self.devices[index(members[0])].host.container();
        let endpoint = |member: u8| {
            let (device, id) = (&mut self.devices[index(member)], id(member));
            let trapped =
                TrappedDevice::new(iommu, id, device.nic.clone(), PROFILES[0], Traps::Changeable);
            // As a guest would, whatever the host says to it.
            let _ = trapped.connect_irqs(Irq::MsiX, 0, vec![new_eventfd().unwrap()]);
            device.trapped = Some(Arc::new(trapped));
            let mut endpoint = Endpoint::new(id, id.to_string(), Arc::new(device.host.clone()));
            endpoint.trapped = device.trapped.clone();
            endpoint
        };
        let _ = iommu.add_group(container, members.into_iter().map(endpoint).collect());
    }

    fn offer(&mut self, policy: u8) {
        let (iommu, policy) =
            (self.driver.iommu.clone(), POLICIES[usize::from(policy) % POLICIES.len()]);
        if self.switch.is_none() {
            let switch = thread::spawn(move || {
                iommu.switch(policy.parse().unwrap(), Duration::from_secs(3600))
            });
            wait_until(|| switch.is_finished() || self.driver.offered() != 0);
            self.switch = Some(switch);
        }
    }

    fn queue_map(&self, queue: u64, op: Op) {
        let ram = &self.driver.ram;
        let produced: u32 = ram.read_obj(GuestAddress(queue)).unwrap();
        let slot = size_of::<wire::MapQueue>()
            + produced as usize % wire::MAP_QUEUE_OPS * size_of::<wire::Op>();
        ram.write_slice(op.encode().as_bytes(), GuestAddress(queue + slot as u64)).unwrap();
        ram.write_obj(produced.wrapping_add(1), GuestAddress(queue)).unwrap();
    }

    /// A page that loses its contents has been replaced, so no host may have it pinned afterwards.
    fn give_back(&self, first: u64, pages: u8) {
        let ram = &self.driver.ram;
        let last_words = (1..=u64::from(pages)).map(|page| GuestAddress(first + page * PAGE - 8));
        let marked: Vec<_> = last_words.filter(|at| ram.write_obj(u64::MAX, *at).is_ok()).collect();
        self.driver.give_back(0, &[(first, pages.into())]);
        for at in marked.into_iter().filter(|at| ram.read_obj::<u64>(*at).unwrap() == 0) {
            let memory = ram.get_host_address(at).unwrap() as u64;
            assert!(!self.devices.iter().any(|it| it.host.pins(memory)), "{at:x?} was replaced");
        }
    }

    /// Whatever is refused, the invariants have to hold.
    fn apply(&mut self, step: &Step) {
        let driver = &self.driver;
        match *step {
            Step::Plug { device } => self.plug(device),
            Step::Unplug { device } => _ = driver.iommu.remove_endpoint(id(device)),
            Step::SetRam { is_whole } => {
                let half = || driver.ram.remove_region(GuestAddress(REGION), REGION).unwrap().0;
                self.ram = if is_whole { driver.ram.clone() } else { half() };
                let _ = driver.iommu.set_ram(self.ram.clone());
            }
            Step::Offer { policy } => self.offer(policy),
            Step::Fault { device } => {
                driver.iommu.report_fault(Fault {
                    device: id(device).to_string(),
                    address: 0,
                    direction: Direction::Read,
                });
                driver.iommu.enforce_quarantine();
            }
            Step::Reboot => {
                self.devices.iter().flat_map(|it| &it.trapped).for_each(|it| it.reset());
                driver.pci.reset();
            }
            Step::FailCall { device, successes, for_good } => {
                let mut host = self.devices[index(device)].host.state.lock();
                (host.fail_call, host.fails_for_good) = (Some(successes.into()), for_good);
            }
            Step::FailInterrupts { device, successes } => {
                *self.devices[index(device)].nic.fail_connect.lock() = Some(successes.into());
            }
            Step::Start { extension } => driver.start(extension),
            Step::Hello { policies, can_switch } => {
                _ = driver.hello(policies.into(), can_switch.into())
            }
            Step::Attach { domain, device, bypass } => {
                let (head, flags) = (wire::T_ATTACH.into(), bypass.into());
                driver.send(wire::Attach {
                    head,
                    domain: domain.into(),
                    endpoint: id(device),
                    flags,
                    reserved: 0,
                });
            }
            Step::Detach { domain, device } => _ = driver.detach(domain.into(), id(device)),
            Step::Batch { domain, ref ops } => {
                driver.batch(domain.into(), &Vec::from_iter(ops.iter().copied().map(Op::encode)));
            }
            Step::Bypass(bypass) => {
                driver.iommu.write_config(
                    std::mem::offset_of!(wire::Config, bypass) as u64,
                    &[bypass.into()],
                );
            }
            Step::Switch { step, value } => {
                _ = driver.step_switch(driver.offered(), u32::from(step % 7), value.into())
            }
            Step::Counters { cpu, phys } => {
                let (r#type, size) = (wire::T_COUNTERS.into(), size_of::<wire::Counters>() as u32);
                driver.send(wire::ShareCounters {
                    r#type,
                    cpu: cpu.into(),
                    phys: phys.into(),
                    size,
                    reserved: 0,
                });
            }
            Step::Holdings { device, lasting, wider, dropped } => {
                _ = driver.report(id(device), lasting, wider, dropped)
            }
            Step::NameDriver { device, ref name, copied, in_place } => {
                _ = driver.name_driver(id(device), name, copied, in_place)
            }
            Step::GiveBack { page, pages } => self.give_back(phys(page), pages),
            Step::QueueMap { queue, op } => self.queue_map(phys(queue.into()), op),
            Step::Write { page, word, value } => {
                driver
                    .ram
                    .write_obj(value, GuestAddress(phys(page.into()) + 8 * u64::from(word)))
                    .unwrap();
            }
            Step::Register { device, offset, value } => {
                let trapped = self.devices[index(device)].trapped.iter();
                trapped.for_each(|it| it.write_bar(0, offset.into(), &value.to_le_bytes()));
            }
        }
    }

    /// Returns the outcome of a switch that it ended.
    pub fn take(&mut self, step: &Step) -> Option<Outcome> {
        self.apply(step);
        let ended =
            self.switch.take_if(|_| self.driver.offered() == 0).map(|it| it.join().unwrap());
        invariants::check(&self.driver.iommu, &self.ram, self.devices.iter().map(|it| &it.host));
        ended
    }

    /// With a sound host, a reboot makes it work again, and its end leaves nothing behind.
    pub fn assert_recovers(mut self) {
        for device in &self.devices {
            (device.host.state.lock().fail_call, *device.nic.fail_connect.lock()) = (None, None);
        }
        for step in [
            Step::Reboot,
            Step::Plug { device: 0 },
            Step::Start { extension: true },
            Step::Hello { policies: !0, can_switch: true },
            Step::Attach { domain: false, device: 0, bypass: false },
        ] {
            self.take(&step);
        }
        let status = self.driver.iommu.status();
        assert_eq!(status.policy_in_force, Some(status.requested_policy), "{:?}", status.reason);
        assert!(self.devices[0].host.state.lock().gate_open);
        (0..DEVICES as u8).for_each(|device| _ = self.take(&Step::Unplug { device }));
        assert_eq!(self.driver.iommu.status().pinned_bytes, 0);
    }
}

pub fn check(policy: u8, steps: &[Step]) {
    let mut tenant = Tenant::new(policy);
    steps.iter().for_each(|step| _ = tenant.take(step));
    tenant.assert_recovers();
}
