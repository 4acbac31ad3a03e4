//! A frontend without a guest: it sends batches to a real backend through a real virtqueue.

use std::sync::Arc;

use ringfence_backend::host_iommu::{DmaGate, HostIommu};
use ringfence_backend::iommu::{Endpoint, Iommu, IommuConfig, wire};
use ringfence_backend::pci::PciFunction;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::{VirtioDevice, VirtioPci};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

pub const RAM: u64 = 16 << 20;
const DESCRIPTORS: u64 = 0;
const AVAILABLE: u64 = 0x100;
const USED: u64 = 0x200;
const REPLY: u64 = 0x400;
const REQUEST: u64 = 0x800;

pub struct Lane {
    pci: VirtioPci,
    ram: GuestRam,
    turn: u16,
    status: u64,
}

impl Lane {
    /// With the device in domain 0.
    pub fn new(host: Box<dyn HostIommu>, device: Arc<dyn DmaGate>) -> Self {
        let mut config = IommuConfig::default();
        config.policy = "single-use".parse().unwrap();
        let iommu = Arc::new(Iommu::new(config));
        let ram = GuestRam::from_ranges(&[(GuestAddress(0), RAM as usize)]).unwrap();
        ram.write_slice(&vec![0; RAM as usize], GuestAddress(0)).unwrap();
        iommu.set_ram(ram.clone()).unwrap();
        iommu.add_group(host, vec![Endpoint::new(0, "device".into(), device)]).unwrap();

        let (features, pci) = (iommu.features(), VirtioPci::new(iommu));
        let agree = [(0x0c, features), (0x08, 1), (0x0c, features >> 32), (0x14, 0xb)];
        let queue = [(0x18, 2), (0x20, DESCRIPTORS), (0x28, AVAILABLE), (0x30, USED), (0x1c, 1)];
        for (register, value) in agree.into_iter().chain(queue).chain([(0x14, 0xf)]) {
            pci.write_bar(0, register, &(value as u32).to_le_bytes());
        }
        let mut lane = Self { pci, ram, turn: 0, status: 0 };
        let hello =
            wire::Hello { r#type: wire::T_HELLO.into(), version: 1, policies: !0, flags: 0 };
        lane.send(hello.as_bytes(), size_of::<wire::Policy>());
        lane.send(wire::Attach { head: wire::T_ATTACH.into(), ..Default::default() }.as_bytes(), 0);
        lane
    }

    fn post(&mut self, request: &[u8], reply: usize) {
        const NEXT_IS_1: u64 = 0x0001_0001 << 32;
        const WRITABLE: u64 = 2 << 32;
        let room = (reply + wire::TAIL_SIZE) as u64;
        let chain = [REQUEST, request.len() as u64 | NEXT_IS_1, REPLY, room | WRITABLE];
        (self.turn, self.status) = (self.turn.wrapping_add(1), REPLY + reply as u64);
        self.ram.write_obj(chain, GuestAddress(DESCRIPTORS)).unwrap();
        self.ram.write_slice(request, GuestAddress(REQUEST)).unwrap();
        self.ram.write_obj(u8::MAX, GuestAddress(self.status)).unwrap();
        self.ram.write_obj(self.turn, GuestAddress(AVAILABLE + 2)).unwrap();
    }

    fn send(&mut self, request: &[u8], reply: usize) {
        self.post(request, reply);
        self.kick();
        self.assert_done();
    }

    pub fn post_batch(&mut self, ops: &[wire::Op]) {
        let (r#type, count) = (wire::T_BATCH.into(), ops.len() as u32);
        let head = wire::Batch { r#type, count, ..Default::default() };
        self.post(&[head.as_bytes(), ops.as_bytes()].concat(), size_of::<wire::BatchReply>());
    }

    /// All that the host does for an exit.
    pub fn kick(&self) {
        self.pci.write_bar(2, 0, &[0, 0]);
    }

    pub fn assert_done(&self) {
        assert_eq!(self.ram.read_obj::<u8>(GuestAddress(self.status)).unwrap(), wire::S_OK);
    }
}
