//! A guest that abuses its queue of maps.

use ringfence_backend::iommu::wire;
use ringfence_policies::nic::PROFILES;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use ringfence_rig::driver::{PAGE, RAM};
use ringfence_rig::fake_nic::Rig;

const QUEUE: u64 = 0x20000;

#[test]
fn nothing_is_mapped_beyond_the_credit_or_the_queue() {
    let rig = Rig::new("single-use,maps=doorbell,max_pinned=256K", PROFILES[0]);
    assert_eq!(rig.send(wire::OP_MAP_QUEUE, 0, 1, RAM), wire::S_INVAL);
    assert_eq!(rig.send(wire::OP_MAP_QUEUE, 0, 1, QUEUE), wire::S_OK);
    let (ram, doorbell) = (&rig.driver.ram, PROFILES[0].queues[0].doorbell());
    let credit: u32 = ram.read_obj(GuestAddress(QUEUE + 68)).unwrap();
    assert_eq!(credit, 16);
    let queue = |slot: u64, pages, produced: u32| {
        let op = wire::Op { r#type: wire::OP_MAP, access: 1, pages, ..Default::default() };
        ram.write_slice(op.as_bytes(), GuestAddress(QUEUE + 128 + 24 * slot)).unwrap();
        ram.write_obj(produced, GuestAddress(QUEUE)).unwrap();
        rig.write(doorbell, produced);
        assert_eq!(rig.register(doorbell), u64::from(produced));
        (rig.host.bytes() / PAGE, rig.driver.iommu.status().host.refused)
    };
    assert_eq!(queue(0, credit + 1, 1), (0, 2));
    assert_eq!(queue(1, 1, 130), (0, 3));
    assert_eq!(queue(2, credit, 131), (16, 3));
    // The rest of the 64 pages is not all there for other maps: some of it is new credit.
    assert_eq!(rig.send(wire::OP_MAP, 1 << 20, 48, 0), wire::S_NOMEM);
    assert_eq!(rig.send(wire::OP_MAP_QUEUE, 0, 0, 0), wire::S_OK);
    assert_eq!(rig.send(wire::OP_MAP, 1 << 20, 48, 0), wire::S_OK);
}
