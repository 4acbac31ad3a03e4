//! `ringfence host probe`, and the choice of the kernel's interface.

use ringfence_lab::Launch;
use ringfence_lab::host::{self, EDU, NVME, NVME_IMAGE};
use serde_json::Value;

#[test]
fn a_user_measures_the_iommu_and_the_disk_stays_as_it_was() {
    let checksum = || host::sh(&format!("dd if={NVME_IMAGE} bs=1M iflag=direct | md5sum"));
    let before = checksum();
    host::sh(&format!("ringfence device bind --owner nobody {NVME}"));
    let probe = |more: &str| {
        host::sh(&format!(
            "prlimit --memlock=$((40 << 20)) setpriv --reuid=nobody --regid=nogroup --clear-groups \
             ringfence host probe {NVME} --pages 32 --reads 16 {more}"
        ))
    };
    let report: Value = serde_json::from_str(&probe("--json")).unwrap();
    let [small, huge, gigantic] = [0, 1, 2].map(|at| &report["page_sizes"][at]);
    // The memlock limit has room for 16 huge pages, and for no gigantic one.
    for (page, last) in [(small, 32), (huge, 16)] {
        assert!(page["costs"]["map_ns"].as_u64() > Some(0), "{report}");
        let points = page["iotlb"]["points"].as_array().unwrap();
        assert_eq!(points.last().unwrap()["pages"], last, "{report}");
    }
    assert!(gigantic["reason"].as_str().unwrap().contains("ulimit -l"), "{report}");
    assert!(probe("").contains("Of 4K pages, the IOTLB"));
    assert_eq!(checksum(), before);
}

#[test]
fn a_tenant_gets_the_interface_that_it_asks_for_or_the_reason() {
    let launch = |backend| Launch::new("persistent").set("--host-iommu", backend).device(EDU);
    for (asked, got) in [("auto", host::preferred_iommu()), ("type1", "type1")] {
        let launch = launch(asked);
        let _tenant = launch.spawn();
        let status = || host::ringfence(&format!("status {}", launch.name())).1;
        ringfence_lab::wait_until("it answers", || status()["devices"].is_array());
        assert_eq!(status()["devices"][0]["host_iommu"], got);

        let mut second = launch.set("--name", "second").set("--host-iommu", "iommufd").spawn();
        assert_ne!(second.wait(), Some(0));
        let cause = if host::preferred_iommu() == "type1" { "has no iommufd" } else { "in use" };
        assert!(second.errors().contains(cause), "{}", second.errors());
    }
}
