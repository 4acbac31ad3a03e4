//! Every kind of device that the lab has, under its own driver.

use ringfence_lab::host::*;
use ringfence_lab::{Disk, Guest, Launch, Nic, wait_until};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Nic,
    /// Its driver keeps buffers mapped while it is closed.
    NicThatKeeps,
    Disk,
}

type Device = (&'static str, &'static str, Kind);

/// docs/guests.md has this table. CI takes the first five.
const DEVICES: [Device; 11] = [
    (E1000, "e1000", Kind::Nic),
    (AHCI, "ahci sd_mod", Kind::Disk),
    (XHCI, "xhci_pci usb_storage", Kind::Disk),
    (PCNET, "pcnet32", Kind::Nic),
    (MEGARAID, "megaraid_sas sd_mod", Kind::Disk),
    (NVME, "nvme", Kind::Disk),
    (RTL8139, "8139cp", Kind::Nic),
    (VMXNET3, "vmxnet3", Kind::NicThatKeeps),
    (VIRTIO_NET, "virtio_net", Kind::NicThatKeeps),
    (IGB, "igb", Kind::Nic),
    (E1000E, "e1000e", Kind::Nic),
];

fn drivers<'a>(devices: impl IntoIterator<Item = &'a Device>) -> String {
    devices.into_iter().map(|(_, drivers, _)| format!(" {drivers}")).collect()
}

fn assert_all_carry_data(guest: &Guest, devices: &[Device]) {
    for (address, _, kind) in devices {
        if *kind == Kind::Disk {
            Disk::of(guest, address).assert_carries_data();
        } else {
            let nic = Nic::up(guest, address);
            nic.assert_carries_data();
            nic.drop_address();
        }
    }
}

/// Starts under the default, takes these policies live, and drains back to the default.
fn carry_data(devices: &[Device], launch: Launch, policies: &[&str]) -> Guest {
    let launch = devices.iter().fold(launch, |launch, (address, ..)| launch.device(address));
    let launch = launch.set("--initramfs", "/lab/devices.cpio").cmdline("ipv6.disable=1");
    let guest = launch.boot(&format!("ringfence{}", drivers(devices)));
    // All NICs are on one link, and each is to answer for itself alone.
    guest.sh("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore");
    assert_all_carry_data(&guest, devices);
    assert!(guest.forecast("software").contains("profile"));

    for policy in policies {
        assert_eq!(guest.switch_to(policy), 0, "{policy}");
        assert_all_carry_data(&guest, devices);
        // Receive rings that are filled anew have nothing of the last policy.
        guest.sh("for nic in /sys/class/net/e*; do ip link set ${nic##*/} down; ip link set ${nic##*/} up; done");
        assert_all_carry_data(&guest, devices);
    }

    let keepers = drivers(devices.iter().filter(|(.., kind)| *kind == Kind::NicThatKeeps));
    if !keepers.is_empty() {
        wait_until("they are in the way", || guest.forecast("bounce").contains("holds DMA memory"));
        guest.sh(&format!("rmmod{keepers}"));
    }
    guest.switch_to("bounce");
    guest.sh(&format!("modprobe -a{}", drivers(devices)));
    assert_all_carry_data(&guest, devices);
    let status = guest.status();
    assert_eq!(["host/refused", "guest/failures"].map(|path| status.count(path)), [0; 2]);
    guest
}

mod long {
    use super::*;

    #[test]
    fn narrow_nics_and_disks_in_and_outside_the_table_move_checked_data_through_switches() {
        carry_data(&DEVICES[..5], Launch::by_default(), &["persistent"]).power_off();
    }

    #[test]
    fn every_device_moves_checked_data_under_every_policy_with_ram_above_4_gib() {
        let launch = Launch::by_default().set("--memory", "size=3328M");
        let guest =
            carry_data(&DEVICES, launch, &["single-use", "shared", "persistent", "direct-map"]);
        assert_eq!(guest.number(&format!("cat {}/dma_mask_bits", guest.sysfs(E1000))), 32);
        // Linux uses this zone first.
        guest.sh(
            "grep -q '^100000000-.* : System RAM' /proc/iomem && grep -q Normal /proc/buddyinfo",
        );
        guest.power_off();
    }
}
