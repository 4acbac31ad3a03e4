//! What only the embedded engine does.

use ringfence_lab::host::{self, E1000E, EDU, EDU_PAIR, IGB};
use ringfence_lab::{Edu, Guest, Launch, MIB, Nic, wait_until};
use rustix::process::Signal;

#[test]
fn intx_and_msi_reach_both_functions_of_a_group() {
    let launch = Launch::new("persistent").device(EDU_PAIR[0]).device(EDU_PAIR[1]);
    let guest = launch.boot("ringfence edu");
    let [first, second] = EDU_PAIR.map(|address| Edu::of(&guest, address));
    for edu in [&first, &second] {
        for msi in [0, 1, 0] {
            assert_eq!(edu.run("interrupts", &[msi, 5]), 5, "msi={msi}");
        }
    }
    // The host cannot tell the two apart, and the guest is told so.
    assert_eq!(guest.number("ls /sys/kernel/iommu_groups | wc -l"), 1);
    assert!(second.can_write(&first.map_new_page()));
    guest.power_off();
}

/// Those that went to user space.
fn register_exits(guest: &Guest) -> u64 {
    host::sh(&format!("cat /sys/kernel/debug/kvm/{}-*/mmio_exits", guest.process.id()))
        .parse()
        .unwrap()
}

#[test]
fn without_an_iommu_the_data_path_never_leaves_the_kernel() {
    let guest = Launch::new("direct-map").device(&format!("{IGB},iommu=off")).boot("igb");
    assert_eq!(
        guest.sh("ls /sys/bus/virtio/devices; ls /sys/firmware/acpi/tables | grep -c VIOT; true"),
        "0"
    );
    let nic = Nic::up(&guest, IGB);
    nic.assert_carries_data();
    assert_eq!(guest.status().count("pinned_bytes"), 512 * MIB);
    assert!(guest.sh(&format!("grep {}- /proc/interrupts", nic.interface)).contains("MSIX"));

    let (exits, packets) = (register_exits(&guest), nic.packets());
    assert_ne!(exits, 0, "MSI-X set-up traps, so this counter can move");
    nic.receive(4 * MIB);
    assert!(nic.packets() > packets + 2000);
    assert_eq!(register_exits(&guest), exits);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn under_software_only_the_transmit_doorbell_leaves_the_kernel() {
        const PINGS: u64 = 1000;
        let guest = Launch::new("software").device(IGB).device(E1000E).boot("ringfence igb e1000e");
        for address in [IGB, E1000E] {
            let nic = Nic::up(&guest, address);
            let before = register_exits(&guest);
            guest.sh(&format!("ping -q -A -c {PINGS} 10.0.0.1 | grep ' 0% packet loss'"));
            let exits = register_exits(&guest) - before;
            assert!((PINGS..PINGS * 3 / 2).contains(&exits), "{address}: {exits}");
            nic.down();
        }
        guest.power_off();
    }

    #[test]
    fn the_frontend_gives_up_on_an_iommu_that_does_not_answer_and_stops_its_devices() {
        let guest = Launch::new("single-use").device(EDU).boot("ringfence edu");
        let edu = Edu::of(&guest, EDU);
        let (held, fresh) = (edu.map_new_page(), edu.alloc(1));
        assert!(edu.can_write(&held));
        // Without its ports, the IOMMU hears no kick.
        let iommu = "/sys/bus/virtio/drivers/ringfence";
        guest.sh(&format!(
            "printf '\\6' | dd of=$(echo {iommu}/virtio*/..)/config bs=1 seek=4 2>&1"
        ));
        assert_eq!(edu.try_run("map", &[fresh, 64, 2]), None);
        wait_until("it says so", || guest.has_logged("the host does not answer"));
        assert!(!edu.can_write(&held) && guest.status().count("reachable_bytes") == 0);

        guest.sh(&format!(
            "printf '\\7' | dd of=$(echo {iommu}/virtio*/..)/config bs=1 seek=4 2>&1"
        ));
        guest.excusing_dma_misuse(|| guest.unload_frontend());
        guest.sh(&format!("[ ! -e {}/driver ] && modprobe ringfence", guest.sysfs(EDU)));
        assert!(edu.can_write(&edu.map_new_page()));
        guest.power_off();
    }

    #[test]
    fn status_and_a_stop_do_not_wait_for_the_pin_at_launch() {
        let launch = Launch::new("direct-map").set("--memory", "size=3G").device(EDU);
        let mut tenant = launch.spawn();
        let status = || host::ringfence(&format!("status {}", launch.name())).1;
        wait_until("it answers while it pins", || status()["busy"] == true);
        tenant.signal(Signal::TERM);
        assert_eq!((tenant.wait(), &*tenant.output()), (Some(4), ""));
        wait_until("the device is free", || !host::is_in_use(EDU));
    }
}
