//! What the operator and the engine do beside the guest's requests.

use ringfence_backend::iommu::events::Event;
use ringfence_backend::iommu::status::{Direction, Dma, Fault};
use ringfence_backend::iommu::wire;
use ringfence_backend::pci::PciFunction;
use ringfence_policies::OnFault;
use ringfence_policies::nic::PROFILES;
use ringfence_rig::driver::{BOTH, Driver, ENDPOINTS, PAGE, RAM, REGION, op, wait_until};
use ringfence_rig::rings::running;
use vm_memory::GuestAddress;

#[test]
fn status_events_and_faults_do_not_wait_for_a_pin() {
    let driver = Driver::with("single-use,on_fault=quarantine", 64);
    let (iommu, host) = (&driver.iommu, &driver.hosts[0]);
    iommu.set_hears_faults(true);
    driver.attach(1, ENDPOINTS[0]);
    std::thread::scope(|scope| {
        let pinning = host.pinning.lock();
        let guest = scope.spawn(|| driver.map(1, 0, PAGE, 0, BOTH));
        wait_until(|| iommu.status().busy);
        let (device, direction) = (ENDPOINTS[0].to_string(), Direction::Read);
        let action = iommu.report_fault(Fault { device, address: 0, direction });
        assert_eq!((action, host.state.lock().gate_open), (Some(OnFault::Quarantine), false));
        assert!(matches!(iommu.events_after(0).last().unwrap().event, Event::Quarantine { .. }));
        assert_eq!((iommu.upkeep(), iommu.policy().name()), (None, "single-use"));
        let status = iommu.status();
        assert_eq!((status.devices[0].dma, status.faults), (Dma::Quarantined, Some(1)));
        assert_eq!(status.reachable_bytes, RAM, "the pin may be of anything");
        drop(pinning);
        assert_eq!(guest.join().unwrap(), wire::S_OK);
    });
    assert_eq!((iommu.status().reachable_bytes, host.translate(0)), (PAGE, None));
}

#[test]
fn a_quarantine_takes_the_mappings_away_until_it_is_lifted() {
    let driver = Driver::with("single-use,on_fault=quarantine", 64);
    let (iommu, host) = (&driver.iommu, &driver.hosts[0]);
    iommu.set_hears_faults(true);
    driver.attach(1, ENDPOINTS[0]);
    driver.map(1, 0, PAGE, 0, BOTH);
    iommu.report_fault(Fault {
        device: ENDPOINTS[0].to_string(),
        address: 0,
        direction: Direction::Read,
    });
    iommu.enforce_quarantine();
    driver.map(1, PAGE, PAGE, PAGE, BOTH);
    assert_eq!((host.bytes(), iommu.status().pinned_bytes), (0, 0));
    iommu.go_back(iommu.policy(), std::time::Duration::from_secs(60));
    assert_eq!(host.bytes(), 0, "the end of a trial is no operator's word");
    iommu.switch(iommu.policy(), std::time::Duration::from_secs(60));
    assert_eq!(host.translate(0), driver.expected(0, BOTH));
}

fn with_half_its_ram(policy: &str) -> Driver {
    let driver = Driver::with(policy, 64);
    let half = driver.ram.remove_region(GuestAddress(REGION), REGION).unwrap().0;
    driver.iommu.set_ram(half).unwrap();
    driver
}

#[test]
fn added_ram_does_not_interrupt_a_device_that_reaches_all_ram() {
    let driver = with_half_its_ram("direct-map");
    let before = driver.iommu.status().host.unmap_ioctls;
    driver.iommu.set_ram(driver.ram.clone()).unwrap();
    assert_eq!(driver.iommu.status().host.unmap_ioctls, before);
    assert_eq!(driver.hosts[0].translate(REGION), driver.expected(REGION, BOTH));
}

#[test]
fn a_frontends_window_gets_added_ram_only_if_it_names_the_pages() {
    let driver = with_half_its_ram("direct-map");
    driver.start(true);
    driver.hello(!0, 0);
    driver.attach(1, ENDPOINTS[0]);
    driver.iommu.set_ram(driver.ram.clone()).unwrap();
    let slice = op(wire::OP_MAP_RAM, 2 << 32, u32::MAX, REGION - PAGE);
    assert_eq!(driver.batch(1, &[op(wire::OP_MAP_RAM, 1 << 32, 0, 0), slice]), (wire::S_OK, 2));
    assert_eq!(driver.hosts[0].bytes(), REGION + (PAGE + REGION));
}

#[test]
fn the_notice_of_a_stopped_queue_waits_for_a_buffer() {
    let rig = running(PROFILES[0]);
    let doorbell = PROFILES[0].queues[1].doorbell();
    rig.trapped.write_bar(0, doorbell.into(), &u32::MAX.to_le_bytes());
    assert!(!rig.driver.iommu.status().devices[0].stopped_queues.is_empty());
    let event = rig.driver.offer_event_buffer();
    assert_eq!({ event().flags }, 0);
    rig.driver.iommu.upkeep();
    assert_eq!({ event().flags }, wire::FAULT_F_STOPPED);
}

#[test]
fn a_stock_driver_that_cannot_run_the_policy_attaches_and_gets_no_dma() {
    let driver = Driver::with("bounce", 64);
    assert_eq!(driver.attach(1, ENDPOINTS[0]), wire::S_OK);
    assert_eq!(driver.map(1, 0, PAGE, 0, BOTH), wire::S_UNSUPP);
    assert_eq!(driver.iommu.status().devices[0].dma, Dma::Blocked);
    assert!(!driver.hosts[0].state.lock().gate_open);

    driver.iommu.switch("single-use".parse().unwrap(), std::time::Duration::from_secs(60));
    assert_eq!(driver.map(1, 0, PAGE, 0, BOTH), wire::S_OK);
    assert_eq!(driver.hosts[0].translate(0), driver.expected(0, BOTH));
}

#[test]
fn a_trial_goes_back_to_a_default_that_the_guest_has_to_fall_back_from() {
    let (driver, patience) =
        (Driver::configured(Default::default()), std::time::Duration::from_secs(60));
    driver.plug(ENDPOINTS[0], 64);
    driver.start(false);
    driver.attach(1, ENDPOINTS[0]);
    let requested = driver.iommu.policy();
    driver.iommu.switch("single-use,max_pinned=1G".parse().unwrap(), patience);
    assert_eq!(driver.iommu.policy().name(), "single-use");
    driver.iommu.go_back(requested, patience);
    let status = driver.iommu.status();
    assert_eq!(
        (&*status.requested_policy, status.policy_in_force.as_deref()),
        ("bounce", Some("single-use"))
    );
}

#[test]
fn the_guest_knows_a_device_by_the_address_that_its_vmm_gave_it() {
    let (driver, elsewhere) = (Driver::default(), 5 << 3);
    driver.iommu.place(ENDPOINTS[0], ENDPOINTS[1]);
    driver.iommu.place(ENDPOINTS[1], elsewhere);
    assert_eq!(driver.attach(1, ENDPOINTS[0]), wire::S_NOENT);
    assert_eq!(driver.attach(1, elsewhere), wire::S_OK);
    driver.map(1, 0, PAGE, 0, BOTH);
    assert_eq!(driver.hosts.iter().map(|it| it.bytes()).collect::<Vec<_>>(), [0, PAGE]);
    let devices = driver.iommu.status().devices.into_iter().map(|it| it.guest_address);
    assert_eq!(Vec::from_iter(devices), ["0000:00:11.0", "0000:00:05.0"]);
}
