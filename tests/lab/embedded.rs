//! What only the embedded engine does.

use ringfence_lab::host::{self, EDU_PAIR, IGB};
use ringfence_lab::{Edu, Launch, MIB, Nic};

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

    let counter = format!("cat /sys/kernel/debug/kvm/{}-*/mmio_exits", guest.process.id());
    let (exits, packets) = (host::sh(&counter), nic.packets());
    assert_ne!(exits, "0", "MSI-X set-up traps, so this counter can move");
    nic.receive(4 * MIB);
    assert!(nic.packets() > packets + 2000);
    assert_eq!(host::sh(&counter), exits);
    guest.power_off();
}
