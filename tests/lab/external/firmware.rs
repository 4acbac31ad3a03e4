//! The first example of docs/cloud-hypervisor.md, on what `ci/lab/make-stock-image` has made.

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Guide, Nic, wait_until};

#[test]
fn a_stock_image_boots_its_own_kernel_and_status_names_the_policy_that_it_needs() {
    let guide = Guide::new(include_str!("../../../docs/cloud-hypervisor.md"))
        .replace("CLOUDHV.fd", &host::external("CLOUDHV_FIRMWARE"))
        .replace("0000:03:00.0", IGB);
    host::sh("cp /lab/external/stock.qcow2 /tmp/guide/t1.qcow2");
    let (mut tenant, guest) = guide.launch(guide.block(0));
    // Firmware and a whole distribution take longer to boot here than any one step may.
    while !guest.process.output().contains("lab guest ready") {
        assert_eq!(tenant.wait_for(std::time::Duration::from_secs(2)), None, "{}", tenant.errors());
    }
    guest.log_in("");
    guest.sh("[ -d /sys/firmware/efi ] && ! modinfo ringfence");
    wait_until("status names the choice", || {
        guest.status().text("reason").is_some_and(|it| it.contains("direct-map"))
    });
    let reach_peer =
        "ip addr replace 10.0.0.3/24 dev eth0; ip link set eth0 up; ping -c 1 -w 15 10.0.0.1";
    assert!(!guest.try_sh(reach_peer).0 && guest.status().device(IGB)["dma"] == "blocked");

    guest.sh("rmmod igb");
    guide.run(1);
    guest.sh("modprobe igb");
    Nic::named(&guest, "eth0".into(), "10.0.0.3").assert_carries_data();
    guest.operate("stop");
    assert_eq!(tenant.wait(), Some(0), "{}", tenant.errors());
}
