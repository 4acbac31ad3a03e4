//! A guest's driver: it sets the device up through its BAR and sends requests on a real queue.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use ringfence_backend::host_iommu::Access;
use ringfence_backend::iommu::{Endpoint, Iommu, IommuConfig, wire};
use ringfence_backend::pci::PciFunction;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::{VirtioDevice, VirtioPci};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::fake_host::FakeHost;

pub const PAGE: u64 = 4096;
/// Two regions that touch, so that one mapping can span both.
pub const REGION: u64 = 1 << 20;
pub const RAM: u64 = 2 * REGION;
pub const READ: u32 = wire::MAP_F_READ;
pub const BOTH: u32 = wire::MAP_F_READ | wire::MAP_F_WRITE;
pub const ENDPOINTS: [u32; 2] = [0x80, 0x88];

pub const UNANSWERED: u8 = u8::MAX;

const WRITABLE: u64 = 2 << 32;

const QUEUE_SIZE: u16 = 128;
pub const DESCRIPTORS: u64 = 0x1000;
pub const AVAILABLE: u64 = 0x2000;
const USED: u64 = 0x3000;
const REPLY: u64 = 0x4000;
const REQUEST: u64 = 0x8000;
/// The descriptors, both rings and the one buffer of the event queue.
const EVENTS: [u64; 4] = [0x7000, 0x7100, 0x7200, 0x7300];

#[track_caller]
pub fn wait_until(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "the device never got there");
        std::thread::yield_now();
    }
}

pub struct Driver {
    pub iommu: Arc<Iommu>,
    pub pci: VirtioPci,
    pub ram: GuestRam,
    /// Of each endpoint.
    pub hosts: Vec<FakeHost>,
}

impl Default for Driver {
    fn default() -> Self {
        Self::with("single-use", 65_535)
    }
}

impl Driver {
    pub fn with(policy: &str, max_mappings: u32) -> Self {
        let mut driver = Self::without_endpoints(policy);
        driver.hosts = ENDPOINTS.map(|id| driver.plug(id, max_mappings)).into();
        driver.start(false);
        driver
    }

    pub fn without_endpoints(policy: &str) -> Self {
        Self::configured(IommuConfig { policy: policy.parse().unwrap(), ..Default::default() })
    }

    pub fn configured(config: IommuConfig) -> Self {
        let config = IommuConfig { stock_driver: Some(Default::default()), ..config };
        let iommu = Arc::new(Iommu::new(config));
        let regions = [0, REGION].map(|start| (GuestAddress(start), REGION as usize));
        let (ram, pci) = (GuestRam::from_ranges(&regions).unwrap(), VirtioPci::new(iommu.clone()));
        iommu.set_ram(ram.clone()).unwrap();
        Self { iommu, pci, ram, hosts: Vec::new() }
    }

    pub fn plug(&self, id: u32, max_mappings: u32) -> FakeHost {
        self.plug_into(id, FakeHost::new(max_mappings))
    }

    pub fn plug_into(&self, id: u32, host: FakeHost) -> FakeHost {
        let endpoint = Endpoint::new(id, id.to_string(), Arc::new(host.clone()));
        self.iommu.add_group(host.container(), vec![endpoint]).unwrap();
        host
    }

    /// Resets the device first.
    pub fn start(&self, extension: bool) {
        self.ram.write_slice(&[0; 2 * PAGE as usize], GuestAddress(AVAILABLE)).unwrap();
        let features = self.iommu.features() & !(u64::from(!extension) << wire::F_EXTENSION);
        for (register, value) in [
            (0x14, 0),
            (0x0c, features),
            (0x08, 1),
            (0x0c, features >> 32),
            (0x14, 0xb),
            (0x18, QUEUE_SIZE.into()),
            (0x20, DESCRIPTORS),
            (0x28, AVAILABLE),
            (0x30, USED),
            (0x1c, 1),
            (0x16, 1),
            (0x18, QUEUE_SIZE.into()),
            (0x20, EVENTS[0]),
            (0x28, EVENTS[1]),
            (0x30, EVENTS[2]),
            (0x1c, 1),
            (0x16, 0),
            (0x14, 0xf),
        ] {
            self.pci.write_bar(0, register, &(value as u32).to_le_bytes());
        }
    }

    /// Once for each start. Returns a reader of that buffer.
    pub fn offer_event_buffer(&self) -> impl Fn() -> wire::Fault {
        let descriptor = [EVENTS[3], size_of::<wire::Fault>() as u64 | WRITABLE];
        self.ram.write_obj(descriptor, GuestAddress(EVENTS[0])).unwrap();
        self.ram.write_obj(1u16, GuestAddress(EVENTS[1] + 2)).unwrap();
        || zerocopy::transmute!(self.ram.read_obj::<[u64; 3]>(GuestAddress(EVENTS[3])).unwrap())
    }

    fn load(&self, address: u64) -> u16 {
        self.ram.load(GuestAddress(address), Ordering::Acquire).unwrap()
    }

    pub fn must_kick(&self) -> bool {
        self.load(USED) == 0
    }

    /// Makes one more chain available, and returns its turn.
    fn offer(&self) -> u16 {
        let turn = self.load(AVAILABLE + 2);
        self.ram.write_obj(turn.wrapping_add(1), GuestAddress(AVAILABLE + 2)).unwrap();
        fence(Ordering::SeqCst);
        turn
    }

    pub fn ring(&self) {
        let turn = self.offer();
        if self.must_kick() {
            // Each doorbell in turn.
            let (bar, offset) = [(0, 0x3000), (2, 0)][usize::from(turn % 2)];
            self.pci.write_bar(bar, offset, &[0, 0]);
        }
    }

    /// Sends the chain that starts at descriptor 0, and returns how many bytes the device wrote.
    pub fn kick(&self) -> u32 {
        let turn = self.load(AVAILABLE + 2);
        self.ring();
        if self.iommu.policy().settings.poll.is_some() {
            wait_until(|| self.load(USED + 2) != turn);
        }
        self.ram.read_obj(GuestAddress(USED + 8 + 8 * u64::from(turn % QUEUE_SIZE))).unwrap()
    }

    /// Writes a chain at descriptor 0.
    pub fn post(&self, request: &[u8], room: usize) {
        const NEXT_IS_1: u64 = 0x0001_0001 << 32;
        let chain = [REQUEST, request.len() as u64 | NEXT_IS_1, REPLY, room as u64 | WRITABLE];
        self.ram.write_obj(chain, GuestAddress(DESCRIPTORS)).unwrap();
        self.ram.write_slice(request, GuestAddress(REQUEST)).unwrap();
    }

    /// The reply, with its tail.
    pub fn exchange(&self, request: &[u8], room: usize) -> Vec<u8> {
        self.post(request, room);
        let mut reply = vec![0; self.kick() as usize];
        self.ram.read_slice(&mut reply, GuestAddress(REPLY)).unwrap();
        reply
    }

    pub fn send(&self, request: impl IntoBytes + Immutable) -> u8 {
        self.status_of(request.as_bytes(), 0)
    }

    fn status_of(&self, request: &[u8], reply: usize) -> u8 {
        self.exchange(request, reply + wire::TAIL_SIZE).get(reply).copied().unwrap_or(UNANSWERED)
    }

    pub fn attach(&self, domain: u32, endpoint: u32) -> u8 {
        self.send(wire::Attach {
            head: wire::T_ATTACH.into(),
            domain,
            endpoint,
            ..Default::default()
        })
    }

    pub fn detach(&self, domain: u32, endpoint: u32) -> u8 {
        self.send(wire::Detach { head: wire::T_DETACH.into(), domain, endpoint, reserved: 0 })
    }

    pub fn map(&self, domain: u32, first: u64, size: u64, phys: u64, flags: u32) -> u8 {
        let (head, virt_end) = (wire::T_MAP.into(), first.wrapping_add(size - 1));
        self.send(wire::Map { head, domain, virt_start: first, virt_end, phys_start: phys, flags })
    }

    pub fn unmap(&self, domain: u32, first: u64, size: u64) -> u8 {
        let (head, virt_end) = (wire::T_UNMAP.into(), first.wrapping_add(size - 1));
        self.send(wire::Unmap { head, domain, virt_start: first, virt_end, reserved: 0 })
    }

    pub fn hello(&self, policies: u32, flags: u32) -> u8 {
        self.hello_as(wire::VERSION.into(), policies, flags)
    }

    pub fn report(&self, endpoint: u32, lasting: u32, wider: u64, dropped: u64) -> u8 {
        let r#type = wire::T_HOLDINGS.into();
        self.send(wire::Holdings { r#type, endpoint, lasting, flags: 0, wider, dropped })
    }

    /// Names the endpoint's driver. `copied` and `in_place` are bits of the wire protocol.
    pub fn name_driver(&self, endpoint: u32, name: &[u8], copied: u32, in_place: u32) -> u8 {
        let r#type = wire::T_DRIVER.into();
        let mut report = wire::Driver { r#type, endpoint, copied, in_place, ..Default::default() };
        report.name.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
        report.reason = [report.name; 4];
        self.send(report)
    }

    /// Each range is an address and a number of pages. Returns the status, and what the host wants.
    pub fn give_back(&self, balloon_pages: u64, ranges: &[(u64, u32)]) -> (u8, wire::MemoryReply) {
        let (r#type, count) = (wire::T_MEMORY.into(), ranges.len() as u32);
        let head = wire::Memory { r#type, count, balloon_pages, ..Default::default() };
        let range = |&(phys, pages)| wire::MemoryRange { phys, pages, reserved: 0 };
        let request =
            [head.as_bytes(), Vec::from_iter(ranges.iter().map(range)).as_bytes()].concat();
        let reply = self.exchange(&request, size_of::<wire::MemoryReply>() + wire::TAIL_SIZE);
        let read = wire::MemoryReply::read_from_prefix(&reply);
        read.map_or((UNANSWERED, Default::default()), |(wish, tail)| (tail[0], wish))
    }

    pub fn hello_as(&self, version: u32, policies: u32, flags: u32) -> u8 {
        let hello = wire::Hello {
            r#type: wire::T_HELLO.into(),
            version,
            policies,
            flags,
            release: [0; 32],
        };
        self.status_of(&hello.as_bytes()[..wire::HELLO_MIN_SIZE], size_of::<wire::Policy>())
    }

    pub fn step_switch(&self, generation: u32, step: u32, value: u64) -> u8 {
        let request =
            wire::Switch { r#type: wire::T_SWITCH.into(), generation, step, reserved: 0, value };
        self.status_of(request.as_bytes(), size_of::<wire::Policy>())
    }

    /// The generation of the switch that is on offer, or 0.
    pub fn offered(&self) -> u32 {
        wire::ExtensionConfig::read_from_bytes(&self.iommu.config()[wire::CONFIG_OFFSET..])
            .unwrap()
            .offered
    }

    /// The status, and how many operations were done.
    pub fn batch(&self, domain: u32, ops: &[wire::Op]) -> (u8, u32) {
        let reply = self.exchange(&batch_of(domain, ops), 8);
        u32::read_from_prefix(&reply).map_or((UNANSWERED, 0), |(done, tail)| (tail[0], done))
    }

    /// How long the host takes over the exit for a batch, which must succeed.
    pub fn time_batch(&self, domain: u32, ops: &[wire::Op]) -> Duration {
        self.post(&batch_of(domain, ops), 8);
        self.ram.write_obj(u64::MAX, GuestAddress(REPLY)).unwrap();
        self.offer();
        let start = Instant::now();
        self.pci.write_bar(2, 0, &[0, 0]);
        let time = start.elapsed();
        assert_eq!(
            self.ram.read_obj::<[u32; 2]>(GuestAddress(REPLY)).unwrap(),
            [ops.len() as u32, 0]
        );
        time
    }

    /// What the host must hold for this guest address.
    pub fn expected(&self, phys: u64, flags: u32) -> Option<(u64, Access)> {
        let access = Access { read: flags & READ != 0, write: flags & wire::MAP_F_WRITE != 0 };
        (flags != 0)
            .then(|| (self.ram.get_host_address(GuestAddress(phys)).unwrap() as u64, access))
    }
}

fn batch_of(domain: u32, ops: &[wire::Op]) -> Vec<u8> {
    let (r#type, count) = (wire::T_BATCH.into(), ops.len() as u32);
    [wire::Batch { r#type, domain, count, reserved: 0 }.as_bytes(), ops.as_bytes()].concat()
}

pub fn op(r#type: u8, address: u64, pages: u32, phys: u64) -> wire::Op {
    wire::Op { r#type, access: READ as u8, reserved: 0, pages, address, phys }
}

/// A driver with the first endpoint in domain 1.
pub fn attached() -> Driver {
    let driver = Driver::default();
    assert_eq!(driver.attach(1, ENDPOINTS[0]), wire::S_OK);
    driver
}
