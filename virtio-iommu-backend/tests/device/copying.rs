//! What the frontend says of its drivers, and what status makes of that.

use ringfence_backend::iommu::wire;
use ringfence_backend::pci::PciFunction;
use ringfence_policies::BufferKind::*;
use ringfence_rig::driver::{Driver, ENDPOINTS};

#[test]
fn status_has_a_drivers_row_until_the_driver_or_the_frontend_goes() {
    let driver = Driver::with("bounce", 64);
    driver.start(true);
    driver.hello(!0, 0);
    let device = || driver.iommu.status().devices[0].clone();
    assert_eq!(driver.name_driver(ENDPOINTS[0], b"cxgb4vf", 1, 2), wire::S_OK);
    let copying = device().copying.unwrap();
    assert_eq!(device().driver.unwrap(), "cxgb4vf");
    assert_eq!((copying.copied, copying.in_place), (vec![Transmit], vec![ReceiveBuffers, Other]));

    driver.name_driver(ENDPOINTS[0], b"", 0, 0);
    assert_eq!((device().driver, device().copying), (None, None));
    driver.name_driver(ENDPOINTS[0], b"igb", 1, 0);
    driver.pci.reset();
    assert_eq!(device().driver, None);
}

#[test]
fn a_hostile_report_stays_bounded_plain_text() {
    let driver = Driver::with("bounce", 64);
    driver.start(true);
    driver.hello(!0, 0);
    assert_eq!(driver.name_driver(0xdead, b"igb", 1, 0), wire::S_NOENT);
    driver.name_driver(ENDPOINTS[0], &b"\x1b[2J\n\xff".repeat(9), !0, !0);
    let device = driver.iommu.status().devices[0].clone();
    let (name, copying) = (device.driver.unwrap(), device.copying.unwrap());
    assert_eq!(name, "?[2J??".repeat(9)[..32]);
    assert_eq!((copying.reason, copying.in_place), (name.repeat(4), vec![Other]));
}

#[test]
fn a_frontend_without_the_table_gets_bounce_only_by_name() {
    let driver = Driver::with("bounce", 64);
    driver.start(true);
    driver.hello_as(2, !0, 0);
    let status = driver.iommu.status();
    assert_eq!(status.policy_in_force.unwrap(), "bounce");
    assert!(status.reason.unwrap().contains("no table of drivers"));
}
