//! Guest kernels that are not like Debian's. `make test-guest-kernels` builds them.

use ringfence_lab::host::{EDU, IGB, NVME};
use ringfence_lab::{Disk, Edu, Guest, Launch, Nic};

use super::fault_matrix::{inside_the_guest, manuals_cells};

fn assert_carries_data_through_a_switch(guest: &Guest) {
    let (nic, disk) = (Nic::up(guest, IGB), Disk::of(guest, NVME));
    for (policy, next) in [("bounce", "persistent"), ("persistent", "bounce")] {
        let before = guest.status();
        assert_eq!(before.text("policy_in_force"), Some(policy));
        nic.assert_carries_data();
        disk.assert_carries_data();
        assert!(guest.status().since(&before, "guest/maps") > 100);
        guest.switch_to(next);
    }
}

#[test]
fn the_frontend_wins_over_a_stock_driver_that_is_built_in() {
    for launch in [Launch::by_default(), Launch::new("bounce")] {
        let guest = launch.device(IGB).device(NVME).device(EDU).boot("igb");
        guest.sh(
            "ls /sys/bus/virtio/drivers/virtio_iommu/virtio* && ! grep virtio_iommu /proc/modules",
        );
        guest.sh("modprobe nvme & modprobe edu & modprobe ringfence; wait");
        assert_carries_data_through_a_switch(&guest);
        assert_eq!(
            inside_the_guest(&Edu::with_copies(&guest, EDU), false),
            manuals_cells("bounce")[..7]
        );
        guest.power_off();
    }
}

#[test]
fn the_frontend_is_built_into_a_kernel_without_modules() {
    let launch = Launch::by_default().set("--kernel", "/lab/monolithic");
    let guest = launch.vcpus(2).device(IGB).device(NVME).boot("");
    guest.sh("[ ! -e /proc/modules ]");
    assert_carries_data_through_a_switch(&guest);
    guest.power_off();
}
