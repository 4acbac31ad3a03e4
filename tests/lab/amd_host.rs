//! A host with AMD's IOMMU, whose addresses run to the end of 64 bits.

#[test]
fn nothing_stays_mapped_at_the_top_of_the_addresses() {
    crate::bare_metal::run_group("amd");
}

/// The emulator that this host needs can deadlock a Linux guest while it boots.
mod long {
    use ringfence_lab::host::{self, EDU};
    use ringfence_lab::{Edu, Launch};

    use crate::any_engine;

    #[test]
    fn the_fault_matrix() {
        any_engine::fault_matrix::real_dma_does_what_the_manual_says();
    }

    #[test]
    fn switches() {
        any_engine::switching::pairs::each_policy_follows_another_under_traffic();
    }

    #[test]
    fn fault_reports() {
        any_engine::faults::faults_are_unknown_without_the_reader_and_then_logged_or_acted_on();
    }

    #[test]
    fn a_reboot_leaves_nothing_mapped() {
        for (policy, driver) in
            [("single-use,allocator=kmalloc", "ringfence"), ("single-use", "virtio_iommu")]
        {
            let modules = format!("{driver} edu");
            let guest = Launch::new(policy).cmdline("iommu.forcedac=1").device(EDU).boot(&modules);
            let edu = Edu::of(&guest, EDU);
            edu.run("mask", &[64]);
            let phys = edu.alloc(1);
            // Unsigned, because the stock driver's addresses start at the top.
            let mapped =
                guest.sh(&edu.line("map", &[phys, 4096, 2])).parse::<i64>().unwrap() as u64;
            assert!(mapped >= 1 << 40 && edu.write_lands(mapped, phys), "{mapped:#x}");
            guest.process.send("reboot -f");
            guest.log_in("");
            assert_eq!((guest.status().count("host_mappings"), host::pinned_kib()), (0, 0));
            guest.sh(&format!("modprobe -a {modules}"));
            assert!(!Edu::of(&guest, EDU).write_lands(mapped, phys));
            guest.power_off();
        }
    }
}
