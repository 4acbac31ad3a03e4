//! Linux's own virtio_iommu driver.

use ringfence_lab::host::{self, E1000E, EDU, IGB, NVME};
use ringfence_lab::{Direction, Disk, Edu, Guest, Launch, Nic, PAGE, wait_until};

fn boot(launch: Launch, in_force: &str) -> Guest {
    let guest = launch.device(IGB).device(E1000E).device(EDU).boot("virtio_iommu igb e1000e edu");
    for address in [IGB, E1000E] {
        let nic = Nic::up(&guest, address);
        nic.assert_carries_data();
        nic.down();
    }
    assert_eq!(guest.status().text("policy_in_force"), Some(in_force));
    assert_eq!(guest.status().count("host/refused"), 0);
    guest
}

fn domain_type(guest: &Guest) -> String {
    guest.sh(&format!("cat {}/iommu_group/type", guest.sysfs(EDU)))
}

#[test]
fn by_default_it_is_strict_and_status_says_why_it_is_not_bounce() {
    let guest = boot(Launch::by_default(), "single-use");
    assert_eq!(guest.status().text("requested_policy"), Some("bounce"));
    assert!(guest.status().text("reason").unwrap().contains("stock virtio_iommu"));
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
fn it_defers_only_if_asked_to_and_then_status_says_so() {
    let launch = Launch::new("single-use").cmdline("iommu.strict=0");
    let guest = boot(launch, "single-use,invalidation=deferred");
    assert!(guest.status().text("reason").unwrap().contains("iommu.strict"));
    assert_eq!(domain_type(&guest), "DMA-FQ");
    let edu = Edu::of(&guest, EDU);
    let buffer = edu.map_new_page();
    assert!(edu.can_write(&buffer));
    edu.unmap(&buffer);
    wait_until("the driver has flushed", || !edu.can_write(&buffer));
    guest.power_off();
}

#[test]
fn under_direct_map_every_view_follows_where_it_puts_its_device() {
    let launch =
        Launch::new("direct-map").set("--memory", "size=256M").cmdline("iommu.passthrough=1");
    let guest = launch.device(EDU).boot("virtio_iommu edu");
    let check = |policy: &str| {
        let edu = Edu::of(&guest, EDU);
        let never_mapped = edu.alloc(1);
        assert_eq!(edu.write_lands(never_mapped, never_mapped), policy == "direct-map");
        assert_eq!(guest.status().text("policy_in_force"), Some(policy));
        host::await_listed(policy);
        assert_eq!(guest.process.errors().contains("single-use"), policy == "single-use");
        assert_eq!(guest.events().contains("single-use"), policy == "single-use");
    };
    check("direct-map");
    let folder = guest.sysfs(EDU);
    guest.sh(&format!("rmmod edu; echo DMA >{folder}/iommu_group/type; modprobe edu"));
    check("single-use");
    guest.power_off();
}

#[test]
fn passthrough_is_overruled_and_the_frontend_takes_over_only_what_is_idle() {
    let launch = Launch::new("persistent").cmdline("iommu=pt").device(IGB).device(NVME).device(EDU);
    let guest = launch.boot("virtio_iommu igb nvme edu");
    let (nic, disk) = (Nic::up(&guest, IGB), Disk::of(&guest, NVME));
    nic.assert_carries_data();
    let refuses = |status: &str| {
        guest.sh(
            "modprobe ringfence && dmesg | tail -n 3 | grep 'is in use, so ringfence does not'",
        );
        assert_eq!(guest.status().text("policy_in_force"), Some(status));
        guest.sh("rmmod ringfence");
    };
    guest.assert_no_kernel_warning();
    refuses("single-use");
    nic.down();
    guest.sh(&format!("exec 9<>{}", disk.path));
    refuses("single-use");
    disk.assert_carries_data();

    guest.sh("exec 9<&-; modprobe ringfence");
    assert_eq!(guest.status().text("policy_in_force"), Some("persistent"));
    Nic::up(&guest, IGB).assert_carries_data();
    Disk::of(&guest, NVME).assert_carries_data();
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn status_names_a_passthrough_that_the_command_line_cannot_prevent() {
        let guest = Launch::new("persistent").device(EDU).boot("virtio_iommu edu");
        guest.try_sh(&format!("rmmod edu; echo identity >{}/iommu_group/type", guest.sysfs(EDU)));
        let status = guest.status();
        assert!(status.text("reason").unwrap().contains("iommu=pt"), "{status:?}");
        assert_eq!(status.text("policy_in_force"), None);
    }
}
