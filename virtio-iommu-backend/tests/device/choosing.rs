//! Under `maps=auto`, doorbells are trapped while they save exits.

use std::mem::offset_of;

use ringfence_backend::iommu::status::Trapped;
use ringfence_backend::iommu::wire::{self, MAP_F_READ, MAP_F_WRITE};
use ringfence_policies::nic::{Profile, Role};
use ringfence_rig::driver::{PAGE, op};
use ringfence_rig::fake_nic::{DOMAIN, Rig};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

const QUEUE: u64 = 0x20000;
const IGB: u16 = 0x10c9;
const E1000E: u16 = 0x10d3;

struct Guest(Rig, &'static Profile);

impl Guest {
    fn start(policy: &str, nic: u16) -> Self {
        let profile = Profile::find(0x8086, nic).unwrap();
        let rig = Rig::new(policy, profile);
        let queue = op(wire::OP_MAP_QUEUE, 0, 1, QUEUE);
        assert_eq!(rig.driver.batch(DOMAIN, &[queue]), (wire::S_OK, 1));
        Self(rig, profile)
    }

    fn add(&self, offset: usize, more: u32) -> u32 {
        let (ram, place) = (&self.0.driver.ram, GuestAddress(QUEUE + offset as u64));
        let sum = ram.read_obj::<u32>(place).unwrap().wrapping_add(more);
        ram.write_obj(sum, place).unwrap();
        sum
    }

    fn allowed(&self) -> u32 {
        self.add(offset_of!(wire::MapQueue, access), 0)
    }

    fn trapped(&self) -> Option<Trapped> {
        self.0.driver.iommu.status().devices[0].trapped
    }

    fn ring(&self, role: Role) {
        self.0.write(self.1.queues.iter().find(|it| it.role == role).unwrap().doorbell(), 1);
    }

    /// A map for the device to write, which the host will fail to pin.
    fn queue_a_failing_map(&self) {
        let map = wire::Op { access: MAP_F_WRITE as u8, ..op(wire::OP_MAP, PAGE, 1, 0) };
        let slot = GuestAddress(QUEUE + size_of::<wire::MapQueue>() as u64);
        self.0.driver.ram.write_slice(map.as_bytes(), slot).unwrap();
        self.add(offset_of!(wire::MapQueue, produced), 1);
        self.0.host.state.lock().fails_for_good = true;
        self.0.host.state.lock().fail_call = Some(0);
    }

    /// Each round has a doorbell for so many buffers, which exit unless they may wait for it.
    fn carry(&self, role: Role, rounds: u32, buffers: u32) {
        let index = usize::from(role == Role::Receive);
        for _ in 0..rounds {
            self.add(offset_of!(wire::MapQueue, wanted) + 4 * index, buffers);
            if self.allowed() & 1 << index == 0 {
                (0..buffers).for_each(|_| _ = self.0.driver.batch(DOMAIN, &[]));
            }
            self.ring(role);
        }
    }
}

#[test]
fn each_direction_follows_its_load() {
    let guest = Guest::start("shared,invalidation=deferred", IGB);
    assert_eq!((guest.allowed(), guest.trapped()), (0, None));
    guest.carry(Role::Transmit, 300, 16);
    assert_eq!((guest.allowed(), guest.trapped()), (MAP_F_READ, Some(Trapped::Doorbells)));
    guest.carry(Role::Receive, 600, 8);
    assert_eq!(guest.allowed(), MAP_F_READ | MAP_F_WRITE);
    guest.carry(Role::Transmit, 700, 0);
    assert_eq!((guest.allowed(), guest.trapped()), (MAP_F_WRITE, Some(Trapped::ReceiveDoorbells)));

    let doorbells = guest.0.driver.iommu.status().host.doorbells;
    guest.ring(Role::Transmit);
    assert_eq!(guest.0.driver.iommu.status().host.doorbells, doorbells);
}

#[test]
fn persistent_traps_and_holds_credit_only_once_its_cache_misses() {
    let guest = Guest::start("persistent", E1000E);
    guest.carry(Role::Transmit, 700, 0);
    assert_eq!((guest.trapped(), guest.add(offset_of!(wire::MapQueue, credit), 0)), (None, 0));
    guest.carry(Role::Transmit, 300, 16);
    assert_eq!((guest.allowed(), guest.trapped()), (MAP_F_READ, Some(Trapped::Doorbells)));
    assert!(guest.add(offset_of!(wire::MapQueue, credit), 0) > 0);
    assert_eq!(guest.0.send(wire::OP_MAP_QUEUE, 0, 0, 0), wire::S_OK);
    assert_eq!(guest.trapped(), None);
}

#[test]
fn an_explicit_choice_stands() {
    let guest = Guest::start("single-use,maps=doorbell", IGB);
    guest.carry(Role::Receive, 700, 0);
    assert_eq!(guest.allowed(), MAP_F_READ | MAP_F_WRITE);
}

#[test]
fn another_device_changes_nothing_and_the_policys_traps_are_back_when_the_queues_go() {
    let guest = Guest::start("shared,invalidation=deferred", IGB);
    guest.0.driver.plug(0x98, 8);
    assert_eq!(guest.trapped(), None);
    assert_eq!(guest.0.send(wire::OP_MAP_QUEUE, 0, 0, 0), wire::S_OK);
    assert_eq!(guest.trapped(), Some(Trapped::ReceiveDoorbells));
}

#[test]
fn a_doorbell_stays_trapped_until_the_maps_that_wait_for_it_are_in_place() {
    let guest = Guest::start("shared,invalidation=deferred", E1000E);
    guest.queue_a_failing_map();
    guest.carry(Role::Receive, 700, 0);
    assert_eq!((guest.trapped(), guest.0.host.bytes()), (Some(Trapped::ReceiveDoorbells), 0));
    guest.0.host.state.lock().fail_call = None;
    guest.carry(Role::Receive, 100, 0);
    assert_eq!((guest.trapped(), guest.0.host.bytes()), (None, PAGE));
}

#[test]
fn a_map_that_fails_just_after_its_doorbell_was_let_go_gets_it_back() {
    let guest = Guest::start("shared,invalidation=deferred", E1000E);
    guest.carry(Role::Receive, 700, 0);
    assert_eq!(guest.trapped(), None);
    guest.queue_a_failing_map();
    guest.0.driver.batch(DOMAIN, &[]);
    guest.0.host.state.lock().fail_call = None;
    guest.ring(Role::Receive);
    assert_eq!(guest.0.host.bytes(), PAGE);
}

#[test]
fn a_driver_that_cannot_follow_the_traps_gets_no_queue() {
    let rig = Rig::new("shared,invalidation=deferred", Profile::find(0x8086, IGB).unwrap());
    let queue = wire::Op { access: 0, ..op(wire::OP_MAP_QUEUE, 0, 1, QUEUE) };
    assert_eq!(rig.driver.batch(DOMAIN, &[queue]), (wire::S_UNSUPP, 0));
}
