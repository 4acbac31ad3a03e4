//! Assigned devices under a guest that does not take the usual way.

use ringfence_lab::host::{self, E1000E, IGB, NVME};
use ringfence_lab::{Disk, Guest, Launch, Nic, as_on_stock, wait_until};

/// The address of a BAR.
fn bar(guest: &Guest, device: &str, index: u32) -> String {
    guest.sh(&format!("sed -n {}p {}/resource | head -c 18", index + 1, guest.sysfs(device)))
}

fn write_config(guest: &Guest, device: &str, offset: u32, byte: u8) {
    let file = format!("{}/config", guest.sysfs(device));
    guest.sh(&format!("printf '\\{byte:o}' | dd of={file} bs=1 seek={offset} conv=notrunc 2>&1"));
}

mod long {
    use super::*;

    #[test]
    fn a_guest_outlives_a_read_of_a_device_that_is_off_and_the_host_spends_few_vectors() {
        // Of QEMU's e1000e.
        const POWER_CONTROL: u32 = 0xcc;
        const COMMAND: u32 = 4;
        as_on_stock(&Launch::by_default().device(E1000E).device(NVME), |launch| {
            let guest = launch.boot("ringfence nvme");
            // It has 1,000, and this host about 600.
            Disk::of(&guest, NVME).assert_carries_data();
            let vectors = host::sh(&format!("grep -c 'vfio-msix.*{NVME}' /proc/interrupts"));
            assert!(vectors.parse::<u32>().unwrap() <= 16, "{vectors}");

            let read_status = || guest.sh(&format!("devmem $(({} + 8))", bar(&guest, E1000E, 0)));
            write_config(&guest, E1000E, COMMAND, 2);
            for (register, off, on) in [(POWER_CONTROL, 3, 0), (COMMAND, 0, 2)] {
                write_config(&guest, E1000E, register, off);
                let value = read_status();
                // cloud-hypervisor keeps its mapping of the BAR, so the device stays on underneath.
                assert!(
                    value == "0xFFFFFFFF" || !launch.is_embedded() || guest.is_stock,
                    "{value}"
                );
                write_config(&guest, E1000E, register, on);
                assert_ne!(read_status(), "0xFFFFFFFF");
            }
            guest.sh("modprobe e1000e");
            Nic::up(&guest, E1000E).assert_carries_data();
            guest.power_off();
        });
    }

    #[test]
    fn devices_work_on_their_pins() {
        let launch = Launch::by_default().cmdline("pci=nomsi").device(IGB).device(NVME);
        as_on_stock(&launch, |launch| {
            let guest = launch.boot("ringfence igb nvme");
            assert!(!guest.try_sh("grep MSI /proc/interrupts").0);
            Nic::up(&guest, IGB).assert_carries_data();
            Disk::of(&guest, NVME).assert_carries_data();
            if !guest.is_stock {
                guest.switch_to("single-use");
                guest.resize(400);
                Nic::up(&guest, IGB).assert_carries_data();
            }
            guest.power_off();
        });
    }

    #[test]
    fn a_nic_works_after_a_rescan_by_a_guest_that_ignores_the_bridges_windows() {
        as_on_stock(&Launch::by_default().cmdline("pci=nocrs").device(IGB), |launch| {
            let guest = launch.boot("ringfence igb");
            Nic::up(&guest, IGB).assert_carries_data();
            guest.sh(&format!("echo 1 >{}/remove; echo 1 >/sys/bus/pci/rescan", guest.sysfs(IGB)));
            Nic::up(&guest, IGB).assert_carries_data();
            guest.power_off();
        });
    }

    #[test]
    fn status_names_a_driver_that_takes_physical_addresses() {
        let launch = Launch::new("direct-map").set("--initramfs", "/lab/user-drivers.cpio");
        let guest = launch.device(IGB).boot("ringfence uio_pci_generic igb");
        let reason = || guest.status().text("reason").unwrap_or_default().to_owned();
        assert_eq!(reason(), "");
        guest.bind(IGB, "uio_pci_generic");
        wait_until("status names the cause", || reason().contains("uio_pci_generic"));
        guest.bind(IGB, "igb");
        wait_until("it no longer does", || reason().is_empty());
        Nic::up(&guest, IGB).assert_carries_data();
        guest.power_off();
    }

    #[test]
    fn a_trial_says_beforehand_that_its_way_back_restarts_the_nic() {
        let guest = Launch::by_default().device(E1000E).boot("ringfence e1000e");
        let nic = Nic::up(&guest, E1000E);
        nic.have_peer_ping(true);
        let said = host::sh(&format!("ringfence policy set {} persistent --for 6s", guest.name));
        let (first, last) = (said.lines().next().unwrap(), said.lines().last().unwrap());
        assert!(first.contains("the way back is") && last.contains("with a pause of"), "{said}");
        nic.change("true");
        nic.have_peer_ping(false);
        nic.assert_carries_data();
        guest.power_off();
    }
}
