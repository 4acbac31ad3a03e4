//! Kinds of fault that other virtio-iommu devices have had.

use ringfence_backend::iommu::wire::{self, S_DEVERR, S_NOENT, S_NOMEM, S_OK, S_RANGE};
use ringfence_backend::pci::PciFunction;
use ringfence_backend::virtio::VirtioDevice;
use zerocopy::{FromBytes, IntoBytes};

use ringfence_rig::driver::{BOTH, Driver, ENDPOINTS, PAGE, READ, REGION, attached};
use ringfence_rig::fake_host::{END, MSI_HOLE};

#[test]
fn a_narrow_host_and_its_holes_are_advertised_and_kept_to() {
    let driver = Driver::default();
    let (config, _) = wire::Config::read_from_prefix(&driver.iommu.config()).unwrap();
    assert_eq!(({ config.input_range.end }, { config.page_size_mask }), (END - 1, 0x4020_1000));
    let probe =
        wire::Probe { head: wire::T_PROBE.into(), endpoint: ENDPOINTS[0], reserved: [0; 8] };
    let reply = driver.exchange(probe.as_bytes(), config.probe_size as usize + wire::TAIL_SIZE);
    let (hole, rest) = wire::ReservedMemory::read_from_prefix(&reply).unwrap();
    assert_eq!(({ hole.start }, { hole.end }), (MSI_HOLE, MSI_HOLE + 0xf_ffff));
    assert!(rest.iter().all(|byte| *byte == 0));

    driver.attach(1, ENDPOINTS[0]);
    for (first, status) in
        [(MSI_HOLE - PAGE, S_RANGE), (END - PAGE, S_RANGE), (END - 2 * PAGE, S_OK)]
    {
        assert_eq!(driver.map(1, first, 2 * PAGE, 0, BOTH), status);
    }
}

#[test]
fn a_map_that_the_host_refuses_at_any_step_changes_nothing() {
    // Two host maps, in each of two containers.
    for (host, step) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        for (errno, status) in
            [(libc::ENOSPC, S_NOMEM), (libc::ENOMEM, S_NOMEM), (libc::EIO, S_DEVERR)]
        {
            let driver = attached();
            driver.attach(1, ENDPOINTS[1]);
            driver.hosts[host].state.lock().fail_map = Some((step, errno));
            assert_eq!(driver.map(1, 0, 2 * PAGE, REGION - PAGE, BOTH), status);
            assert_eq!(driver.hosts[0].bytes() + driver.hosts[1].bytes(), 0);
            assert_eq!(driver.iommu.status().pinned_bytes, 0);
            assert_eq!(driver.map(1, 0, 2 * PAGE, REGION - PAGE, BOTH), S_OK);
        }
    }
}

#[test]
fn an_attach_elsewhere_takes_the_old_mappings_out_of_the_host() {
    let driver = attached();
    driver.attach(1, ENDPOINTS[1]);
    driver.map(1, 0, PAGE, 0, BOTH);
    assert_eq!(driver.attach(2, ENDPOINTS[0]), S_OK);
    assert_eq!([driver.hosts[0].bytes(), driver.hosts[1].bytes()], [0, PAGE]);
}

#[test]
fn an_attach_that_the_host_refuses_leaves_the_endpoint_where_it_was() {
    let driver = attached();
    driver.attach(2, ENDPOINTS[1]);
    driver.map(1, 0, PAGE, 0, BOTH);
    driver.map(2, 0, 2 * PAGE, REGION - PAGE, BOTH);
    driver.hosts[0].state.lock().fail_map = Some((1, libc::ENOMEM));
    assert_eq!(driver.attach(2, ENDPOINTS[0]), S_NOMEM);
    assert_eq!(
        (driver.hosts[0].translate(0), driver.hosts[0].bytes()),
        (driver.expected(0, BOTH), PAGE)
    );
}

#[test]
fn an_unmap_over_mappings_and_gaps_takes_them_all_in_one_ioctl() {
    let driver = attached();
    for page in [1, 2, 5, 9] {
        driver.map(1, page * PAGE, PAGE, 0, BOTH);
    }
    assert_eq!(driver.unmap(1, 0, u64::MAX), S_OK);
    assert_eq!((driver.hosts[0].bytes(), driver.iommu.status().host.unmap_ioctls), (0, 1));
}

#[test]
fn a_reset_stops_the_device_before_its_mappings_go() {
    for reset in [|driver: &Driver| driver.start(false), |driver: &Driver| driver.pci.reset()] {
        let driver = attached();
        driver.map(1, 0, PAGE, 0, BOTH);
        reset(&driver);
        let state = driver.hosts[0].state.lock();
        assert!(state.mappings.is_empty() && !state.unmapped_while_running && !state.gate_open);
    }
}

#[test]
fn nothing_of_an_unplugged_endpoint_is_left_for_the_next_at_its_address() {
    let driver = attached();
    driver.map(1, 0, PAGE, 0, BOTH);
    driver.iommu.remove_endpoint(ENDPOINTS[0]).unwrap();
    assert_eq!((driver.hosts[0].bytes(), driver.attach(1, ENDPOINTS[0])), (0, S_NOENT));

    let next = driver.plug(ENDPOINTS[0], 8);
    assert_eq!(driver.map(1, PAGE, PAGE, 0, BOTH), S_NOENT);
    assert_eq!((driver.attach(1, ENDPOINTS[0]), next.bytes()), (S_OK, 0));
    assert_eq!(driver.iommu.status().pinned_bytes, 0);
}

#[test]
fn a_read_only_map_is_read_only_in_the_host() {
    let driver = attached();
    driver.map(1, 0, PAGE, PAGE, READ);
    assert_eq!(driver.hosts[0].translate(0), driver.expected(PAGE, READ));
}

#[test]
fn a_failed_unmap_is_never_reported_as_done_and_halts_dma_until_a_reset() {
    let driver = attached();
    driver.map(1, 0, PAGE, 0, BOTH);
    driver.hosts[0].state.lock().fail_unmaps = true;
    assert_eq!(driver.unmap(1, 0, PAGE), S_DEVERR);
    assert_eq!((driver.hosts[0].translate(0), driver.iommu.status().policy_in_force), (None, None));
    assert_eq!(driver.map(1, PAGE, PAGE, 0, BOTH), S_DEVERR);

    driver.hosts[0].state.lock().fail_unmaps = false;
    driver.start(false);
    assert_eq!((driver.attach(1, ENDPOINTS[0]), driver.hosts[0].bytes()), (S_OK, 0));
}
