//! Huge pages, from the guest's mappings to the host's page tables.

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{Direction, Edu, Guest, Launch, MIB, Nic, PAGE};

const HUGE: u64 = 2 * MIB;

/// The host mappings and the pages of IOMMU page tables that this adds.
fn cost_of<T>(guest: &Guest, work: impl FnOnce() -> T) -> (T, [u64; 2]) {
    let count = || [guest.status().count("host_mappings"), host::iommu_table_pages()];
    let (before, result, after) = (count(), work(), count());
    (result, [0, 1].map(|at| after[at].saturating_sub(before[at])))
}

fn a_huge_buffer_is_one_huge_mapping(guest: &Guest, edu: &Edu) {
    // The first one makes the upper levels of the page tables.
    let map = |phys| edu.map(phys, HUGE, Direction::FromDevice);
    let [first, second] = [(); 2].map(|()| edu.alloc(HUGE / PAGE));
    let first = map(first);
    let (second, cost) = cost_of(guest, || map(second));
    assert_eq!(cost, [1, 0]);
    assert!(edu.write_lands(second.address + HUGE - 8, second.phys + HUGE - 8));
    [first, second].iter().for_each(|buffer| edu.unmap(buffer));
}

/// Whether a device that has one page of a huge page reaches another.
fn reaches_a_neighbour(guest: &Guest, edu: &Edu) -> (bool, u64) {
    let (before, phys) = (guest.status(), edu.alloc(HUGE / PAGE));
    let buffer = edu.map(phys + MIB, PAGE - 8, Direction::FromDevice);
    let exposed = guest.status().since(&before, "reachable_bytes");
    let reaches = edu.write_lands(buffer.aim_at(phys), phys);
    assert!(!edu.write_lands(buffer.aim_at(phys + HUGE), phys + HUGE - 8));
    assert!(edu.changes(buffer.phys, || {
        edu.run("zero", &[buffer.address]);
        edu.unmap(&buffer);
    }));
    (reaches, exposed)
}

#[test]
fn a_gibibyte_page_of_ram_is_one_entry_of_the_hosts_iommu() {
    let launch = Launch::new("direct-map").device(EDU);
    let tables = host::iommu_table_pages();
    let guest =
        launch.set("--memory", "size=1G,hugepages=on,hugepage_size=1G").boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    assert!(edu.can_write(&edu.map_new_page()));
    let status = guest.status();
    assert_eq!((status.count("host_mappings"), status.count("pinned_bytes")), (1, 1 << 30));
    // The two upper levels. Smaller pages would need a third.
    assert_eq!(host::iommu_table_pages() - tables, 2);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn granules_and_buffers_of_2_mib_on_a_bzimage_with_three_vcpus() {
        let pool = "/sys/kernel/mm/hugepages/hugepages-2048kB";
        let _reserved = host::change(
            &format!("echo 256 >{pool}/nr_hugepages"),
            &format!("echo 0 >{pool}/nr_hugepages"),
        );
        let guest = Launch::new("persistent,idle=1000s")
            .set("--kernel", "/boot/bzImage")
            .set("--memory", "size=512M,hugepages=on,hugepage_size=2M")
            .vcpus(3)
            .device(EDU)
            .device(IGB)
            .boot("ringfence edu igb");
        assert_eq!(guest.number("nproc"), 3);
        assert_ne!(host::sh(&format!("cat {pool}/free_hugepages")), "256");
        let edu = Edu::of(&guest, EDU);
        assert_eq!(reaches_a_neighbour(&guest, &edu), (false, PAGE));
        a_huge_buffer_is_one_huge_mapping(&guest, &edu);

        for (policy, reaches, words) in
            [("persistent", true, "exposes the whole 2M"), ("bounce", false, "hold only copies")]
        {
            guest.switch_to(&format!("{policy},granule=2M,idle=1000s"));
            let (found, [mappings, _]) = cost_of(&guest, || reaches_a_neighbour(&guest, &edu));
            assert_eq!((found, mappings), ((reaches, HUGE), 1), "{policy}");
            assert_eq!(guest.status().count("granule_bytes"), HUGE);
            assert!(host::sh(&format!("ringfence status {}", guest.name)).contains(words));
            let nic = Nic::up(&guest, IGB);
            nic.assert_carries_data();
            nic.down();
        }
        guest.power_off();
    }
}
