//! What the virtio specification requires of the device.

use ringfence_backend::iommu::wire::{self, S_INVAL, S_NOENT, S_OK, S_RANGE};
use zerocopy::IntoBytes;

use ringfence_rig::driver::{BOTH, Driver, ENDPOINTS, PAGE, RAM, attached};

#[test]
fn the_seven_examples_of_unmap() {
    // In pages: the mappings, the last page to unmap from 0, the status, and how many pages stay.
    for (mappings, last, status, left) in [
        (&[][..], 4, S_OK, 0),
        (&[(0, 9)], 9, S_OK, 0),
        (&[(0, 4), (5, 9)], 9, S_OK, 0),
        (&[(0, 9)], 4, S_RANGE, 10),
        (&[(0, 4), (5, 9)], 4, S_OK, 5),
        (&[(0, 4)], 9, S_OK, 0),
        (&[(0, 4), (10, 14)], 14, S_OK, 0),
    ] {
        let driver = attached();
        for (first, last) in mappings {
            assert_eq!(driver.map(1, first * PAGE, (last - first + 1) * PAGE, 0, BOTH), S_OK);
        }
        let found = (driver.unmap(1, 0, (last + 1) * PAGE), driver.hosts[0].bytes());
        assert_eq!(found, (status, left * PAGE), "{mappings:?} {last}");
    }
}

#[test]
fn each_mistake_has_its_status_and_changes_nothing() {
    let (driver, endpoint) = (attached(), ENDPOINTS[0]);
    let attach =
        wire::Attach { head: wire::T_ATTACH.into(), domain: 2, endpoint, ..Default::default() };
    assert_eq!(driver.map(1, PAGE, PAGE, 0, BOTH), S_OK);
    for (mistake, found, status) in [
        ("attach: no endpoint", driver.attach(1, 7), S_NOENT),
        ("attach: reserved bits", driver.send(wire::Attach { reserved: 1, ..attach }), S_INVAL),
        ("attach: unknown flag", driver.send(wire::Attach { flags: 2, ..attach }), S_INVAL),
        ("attach: cut short", driver.exchange(&attach.as_bytes()[..8], 4)[0], S_INVAL),
        ("detach: no endpoint", driver.detach(1, 7), S_NOENT),
        ("detach: wrong domain", driver.detach(2, endpoint), S_INVAL),
        ("map: no domain", driver.map(2, 0, PAGE, 0, BOTH), S_NOENT),
        ("map: unaligned start", driver.map(1, 1, PAGE - 1, 0, BOTH), S_RANGE),
        ("map: unaligned end", driver.map(1, 0, 100, 0, BOTH), S_RANGE),
        ("map: unaligned target", driver.map(1, 0, PAGE, 1, BOTH), S_RANGE),
        ("map: overlap", driver.map(1, 0, 2 * PAGE, 0, BOTH), S_INVAL),
        ("map: unknown flag", driver.map(1, 0, PAGE, 0, 4), S_INVAL),
        ("map: backwards", driver.map(1, 4 * PAGE, 0u64.wrapping_sub(PAGE), 0, BOTH), S_INVAL),
        ("map: past RAM", driver.map(1, 2 * PAGE, 2 * PAGE, RAM - PAGE, BOTH), S_RANGE),
        ("map: target wraps", driver.map(1, 2 * PAGE, 2 * PAGE, !(PAGE - 1), BOTH), S_RANGE),
        ("unmap: no domain", driver.unmap(2, 0, PAGE), S_NOENT),
    ] {
        assert_eq!(found, status, "{mistake}");
    }
    assert_eq!(driver.hosts[0].translate(PAGE), driver.expected(0, BOTH));
    assert_eq!(driver.hosts[0].bytes(), PAGE);
}

#[test]
fn an_unknown_request_or_one_without_room_for_a_status_is_not_answered() {
    let driver = Driver::default();
    assert!(driver.exchange(&[0x7f; 64], 4).is_empty());
    let attach =
        wire::Attach { head: wire::T_ATTACH.into(), endpoint: ENDPOINTS[0], ..Default::default() };
    assert!(driver.exchange(attach.as_bytes(), 3).is_empty());
    assert_eq!(driver.iommu.status().devices[0].domain, None);
}
