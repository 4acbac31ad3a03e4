//! A guest that suspends or hibernates.

use ringfence_backend::iommu::wire;
use ringfence_rig::driver::{BOTH, Driver, ENDPOINTS, PAGE, READ, op};
use zerocopy::{FromBytes, IntoBytes};

/// The domain's number of mappings, and those that are listed.
fn list(driver: &Driver, domain: u32, from_address: u64) -> (u32, Vec<wire::Op>) {
    let request = wire::Sleep { r#type: wire::T_SLEEP.into(), domain, from_address };
    let room = size_of::<wire::SleepReply>() + wire::SLEEP_OPS * size_of::<wire::Op>();
    let reply = driver.exchange(request.as_bytes(), room + wire::TAIL_SIZE);
    assert_eq!(reply[room], wire::S_OK);
    let (head, rest) = wire::SleepReply::read_from_prefix(&reply).unwrap();
    let (ops, _) = <[wire::Op]>::ref_from_prefix_with_elems(rest, head.count as usize).unwrap();
    (head.mappings, ops.into())
}

fn greeted(driver: &Driver) {
    driver.start(true);
    driver.hello(!0, wire::HELLO_F_SWITCH);
    driver.attach(1, ENDPOINTS[0]);
}

#[test]
fn what_the_host_lists_gives_a_woken_guest_its_buffers_again_and_not_all_ram() {
    const COUNT: u64 = wire::SLEEP_OPS as u64 + 2;
    let driver = Driver::with("direct-map", 1024);
    greeted(&driver);
    driver.batch(1, &[op(wire::OP_MAP_RAM, 1 << 32, 0, 0)]);
    for page in 0..COUNT {
        driver.map(1, 2 * page * PAGE, 2 * PAGE, page * PAGE, if page == 0 { READ } else { BOTH });
    }
    let (room, first) = list(&driver, 1, 0);
    let rest = list(&driver, 1, first.last().unwrap().address + 1).1;
    assert!(u64::from(room) >= COUNT && rest.len() == 2);
    assert!(list(&driver, 1, u64::MAX).1.is_empty() && list(&driver, 7, 0).1.is_empty());

    greeted(&driver);
    assert_eq!(driver.batch(1, &[first, rest].concat()), (wire::S_OK, COUNT as u32));
    assert_eq!(driver.hosts[0].bytes(), 2 * COUNT * PAGE);
    assert_eq!(driver.hosts[0].translate(PAGE), driver.expected(PAGE, READ));
}

#[test]
fn a_sleeping_guest_is_not_one_without_a_frontend() {
    let driver = Driver::with("persistent", 64);
    greeted(&driver);
    list(&driver, 1, 0);
    driver.start(true);
    assert_eq!(driver.iommu.status().reason.as_deref(), Some("the guest is asleep"));
    assert!(driver.iommu.forecast(&"bounce".parse().unwrap()).is_err());
    driver.hello(!0, 0);
    assert_eq!(driver.iommu.status().reason, None);
}
