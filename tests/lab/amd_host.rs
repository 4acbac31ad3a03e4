//! A host with AMD's IOMMU, whose addresses run to the end of 64 bits.

#[test]
fn nothing_stays_mapped_at_the_top_of_the_addresses() {
    crate::bare_metal::run_group("amd");
}

mod long {
    use ringfence_lab::host::{self, EDU};
    use ringfence_lab::{Edu, Launch, wait_until};

    use crate::any_engine;

    #[test]
    fn the_fault_matrix() {
        any_engine::fault_matrix::real_dma_does_what_the_manual_says();
    }

    #[test]
    fn switches() {
        any_engine::switching::pairs::each_policy_follows_another_under_traffic();
    }

    /// This emulator calls every fault an interrupt's, at address 0. So the driver's line is said again, mended.
    #[test]
    fn a_fault_is_charged_once_the_emulator_is_corrected() {
        let guest = Launch::new("single-use,on_fault=quarantine").device(EDU).boot("ringfence edu");
        let edu = Edu::of(&guest, EDU);
        let (held, stray) = (edu.map_new_page(), edu.map_new_page());
        edu.unmap(&stray);
        assert!(!edu.can_write(&stray) && edu.can_write(&held));
        let last_report = || host::sh("dmesg -t | grep IO_PAGE_FAULT | tail -n 1");
        wait_until("the driver reports", || !last_report().is_empty());
        let mended = last_report().replace(
            "address=0x0 flags=0x000a",
            &format!("address={:#x} flags=0x0020", stray.address),
        );
        let _loaded = host::change("insmod /lab/edu.ko", "rmmod edu");
        wait_until("it is charged", || {
            std::fs::write("/sys/module/edu/parameters/say", format!("{mended}\n")).unwrap();
            guest.status().device(EDU)["dma"] == "quarantined"
        });
        assert!(guest.events().contains(&format!(
            r#""address":{},"device":"{EDU}","direction":"write""#,
            stray.address
        )));
        assert!(!edu.can_write(&held));
        guest.power_off();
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
