//! `[limits]` bind a tenant under every policy.

use std::time::Duration;

use ringfence_backend::iommu::status::{Direction, Dma, Fault};
use ringfence_backend::iommu::{IommuConfig, Outcome, wire};
use ringfence_policies::{Limits, OnFault, PinLimiter};
use ringfence_rig::driver::{BOTH, Driver, ENDPOINTS, PAGE};

#[test]
fn they_outlast_a_switch_to_a_policy_without_keys() {
    let mut limits = Limits::default();
    for (key, value) in
        [("max_pinned", "64K"), ("on_fault", "quarantine"), ("policies", "single-use,direct-map")]
    {
        limits.set(key, &[value.into()]).unwrap();
    }
    let policy = "single-use,max_pinned=8K".parse().unwrap();
    let driver = Driver::configured(IommuConfig { policy, limits, ..Default::default() });
    let host = driver.plug(ENDPOINTS[0], 64);
    driver.start(false);
    driver.attach(1, ENDPOINTS[0]);
    let switch = |policy: &str| driver.iommu.switch(policy.parse().unwrap(), Duration::ZERO);
    for (policy, cause) in
        [("shared", "[limits] does not allow shared"), ("direct-map", "[limits] is 64K")]
    {
        assert!(matches!(switch(policy), Outcome::Refused { reason } if reason.contains(cause)));
    }
    assert_eq!(driver.iommu.status().pin_limit_by, Some(PinLimiter::Policy));

    assert!(matches!(switch("single-use"), Outcome::Done { .. }));
    let map = |pages| driver.map(1, 0, pages * PAGE, 0, BOTH);
    assert_eq!([map(17), map(16)], [wire::S_NOMEM, wire::S_OK]);
    let fault = Fault { device: ENDPOINTS[0].to_string(), address: 0, direction: Direction::Read };
    assert_eq!(driver.iommu.report_fault(fault), Some(OnFault::Quarantine));
    let status = driver.iommu.status();
    assert_eq!((status.devices[0].dma, host.translate(0)), (Dma::Quarantined, None));
    assert_eq!(
        (status.pin_limit_by, status.limits_hit["max_pinned"]),
        (Some(PinLimiter::Limits), 1)
    );
}
