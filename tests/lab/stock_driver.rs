//! Linux's own virtio_iommu driver.

use ringfence_lab::host::{E1000E, EDU, IGB};
use ringfence_lab::{Direction, Edu, Guest, Launch, Nic, PAGE, wait_until};

fn boot(policy: &str, strict: u8) -> Guest {
    let launch = Launch::new(policy).cmdline(&format!("iommu.strict={strict}"));
    let guest = launch.device(IGB).device(E1000E).device(EDU).boot("virtio_iommu igb e1000e edu");
    for address in [IGB, E1000E] {
        let nic = Nic::up(&guest, address);
        nic.assert_carries_data();
        nic.down();
    }
    assert_eq!(guest.status().text("policy_in_force"), Some("single-use"));
    assert_eq!(guest.status().count("host/refused"), 0);
    guest
}

fn domain_type(guest: &Guest) -> String {
    guest.sh(&format!("cat {}/iommu_group/type", guest.sysfs(EDU)))
}

#[test]
fn strict() {
    let guest = boot("single-use", 1);
    assert_eq!(domain_type(&guest), "DMA");
    let edu = Edu::of(&guest, EDU);
    let buffer = edu.map_new_page();
    assert!(edu.can_write(&buffer));
    edu.unmap(&buffer);
    assert!(!edu.can_write(&buffer));
    assert!(!edu.can_write(&edu.map(buffer.phys, PAGE, Direction::ToDevice)));
    guest.power_off();
}

#[test]
fn lazy() {
    let guest = boot("single-use", 0);
    assert_eq!(domain_type(&guest), "DMA-FQ");
    let edu = Edu::of(&guest, EDU);
    let buffer = edu.map_new_page();
    assert!(edu.can_write(&buffer));
    edu.unmap(&buffer);
    wait_until("the driver has flushed", || !edu.can_write(&buffer));
    guest.power_off();
}

#[test]
fn under_persistent_it_gets_single_use_and_status_says_why() {
    let guest = Launch::new("persistent").device(EDU).boot("virtio_iommu edu");
    let edu = Edu::of(&guest, EDU);
    assert!(edu.can_write(&edu.map_new_page()));
    let status = guest.status();
    assert_eq!(status.text("requested_policy"), Some("persistent"));
    assert_eq!(status.text("policy_in_force"), Some("single-use"));
    assert!(status.text("reason").unwrap().contains("stock virtio_iommu"));
    guest.power_off();
}
