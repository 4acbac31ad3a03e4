//! Requests that the guest posts without a kick.

use ringfence_backend::iommu::wire::S_OK;

use ringfence_rig::driver::{BOTH, Driver, ENDPOINTS, PAGE, wait_until};

fn attached(policy: &str) -> Driver {
    let driver = Driver::with(policy, 100);
    driver.iommu.start_poller().unwrap();
    assert_eq!(driver.attach(1, ENDPOINTS[0]), S_OK);
    driver
}

fn map_and_unmap(driver: &Driver) {
    assert_eq!((driver.map(1, 0, PAGE, 0, BOTH), driver.hosts[0].bytes()), (S_OK, PAGE));
    assert_eq!((driver.unmap(1, 0, PAGE), driver.hosts[0].bytes()), (S_OK, 0));
}

#[test]
fn a_busy_queue_needs_no_kick_and_an_idle_one_asks_for_them_again() {
    let driver = attached("single-use,poll=200ms");
    wait_until(|| {
        let exits = driver.iommu.status().host.exits;
        map_and_unmap(&driver);
        driver.iommu.status().host.exits == exits
    });
    wait_until(|| driver.must_kick());
    map_and_unmap(&driver);
}

#[test]
fn without_the_key_every_request_is_a_kick() {
    let driver = attached("single-use");
    (0..100).for_each(|_| map_and_unmap(&driver));
    assert_eq!(driver.iommu.status().host.exits, 201);
}

#[test]
fn no_request_is_lost_while_the_poller_goes_to_sleep() {
    let driver = attached("single-use,poll=10us");
    for pause in 0..3000 {
        map_and_unmap(&driver);
        (0..pause % 1000).for_each(|_| std::hint::spin_loop());
    }
}
