//! `bounce`, which is the default: what its copies hide from a device, and its pools.

use ringfence_lab::host::{self, EDU, IGB, NVME};
use ringfence_lab::ways::*;
use ringfence_lab::{Buffer, Direction, Disk, Edu, Guest, KIB, Launch, Nic, PAGE, wait_until};

/// RDMA's registrations, a part of one, and AF_XDP's frames are right even where all else is copied.
fn a_processs_memory_stays_shared(edu: &Edu) {
    for (size, ways) in [(PAGE, AS_LIST), (512, AS_LIST), (PAGE, SKIPS_SYNC)] {
        let buffer = edu.map_as(edu.run("pin", &[]), size, Direction::BothWays, ways);
        assert!(edu.shares(buffer.address, buffer.phys));
        edu.unmap_as(&buffer, ways);
        assert!(!edu.can_write(&buffer), "the device reaches what was unmapped");
    }
}

/// Under XDP, a page pool syncs each new page for the device, all of it.
fn shows_a_fresh_pages_last_owner(edu: &Edu, ways: u64) -> bool {
    const SECRET: u64 = 0x5ec2e7;
    let phys = edu.alloc(1);
    edu.run("poke", &[phys + 2048, SECRET]);
    let page = edu.map_as(phys, PAGE, Direction::BothWays, ways);
    (ways == SKIPS_SYNC).then(|| edu.on_whole("for_device", &page));
    let shown = edu.fetch(page.address + 2048);
    edu.unmap_as(&page, ways);
    shown == SECRET
}

#[test]
fn a_device_gets_nothing_of_a_pages_last_owner_or_of_its_next() {
    let guest = Launch::by_default().device(EDU).boot("ringfence edu");
    let status = guest.status();
    assert_eq!([status.text("policy_in_force"), status.text("reason")], [Some("bounce"), None]);
    // Two copies, a page in place that is known to be for receiving, and one that is not.
    for (driver, ways) in
        [("vmxnet3", SKIPS_SYNC), ("ena", 0), ("mlx5_core", SKIPS_SYNC), ("edu", SKIPS_SYNC)]
    {
        let edu = Edu::imitating(&guest, EDU, driver);
        assert_eq!(shows_a_fresh_pages_last_owner(&edu, ways), driver == "edu", "{driver}");
        assert_eq!(edu.reaches_next_owner(ways, || {}), [false; 2], "{driver}");
    }

    let edu = Edu::imitating(&guest, EDU, "vmxnet3");
    a_processs_memory_stays_shared(&edu);
    let buffer = edu.map(edu.alloc(1), 64, Direction::FromDevice);
    let has_warned = || guest.try_sh("dmesg | grep 'which bounce cannot copy'").0;
    assert!(!has_warned());
    guest.excusing_dma_misuse(|| edu.on_whole("for_cpu", &Buffer { size: 65, ..buffer }));
    assert!(has_warned());
    assert_eq!(guest.switch_to("bounce"), 0, "naming the default restarts nothing");
    guest.switch_to("bounce,copy=all");
    a_processs_memory_stays_shared(&edu);
    guest.power_off();
}

/// Of a driver that maps a new page for each packet.
fn post_pages(edu: &Edu, pages: u64, direction: Direction, ways: u64) {
    edu.run("make_rings", &[pages]);
    assert_eq!(edu.run("fill_rings", &[pages, direction as u64, ways]), pages);
}

#[test]
fn no_driver_is_slow_or_grows_by_accident() {
    const ENAS_PAGES: u64 = 16 * 1024;
    let guest = Launch::by_default().device(EDU).boot("ringfence edu");
    let edu = Edu::imitating(&guest, EDU, "ena");
    post_pages(&edu, ENAS_PAGES, Direction::BothWays, 0);
    let before = guest.status();
    edu.run("turn_rings", &[2 * ENAS_PAGES, 1]);
    let after = guest.status();
    assert_eq!(after.since(&before, "guest/reuses"), 2 * ENAS_PAGES, "a map took an exit");
    assert_eq!(after.since(&before, "guest/bytes_copied"), 2 * ENAS_PAGES * (PAGE + 1514));
    assert_eq!(after.count("guest/in_place"), 0);
    edu.run("empty_rings", &[ENAS_PAGES]);

    // A disk's largest segment finds a slot too.
    let edu = Edu::imitating(&guest, EDU, "nvme");
    let (phys, size) = (edu.alloc(64) + 512, edu.run("best_size", &[]));
    let read = || {
        edu.changes(phys + size - 8, || {
            _ = edu.receive(phys, size, Direction::FromDevice, size - 8)
        })
    };
    assert!(size >= 128 * KIB && read());
    let before = guest.status();
    assert!(read() && guest.status().since(&before, "guest/reuses") == 1);

    const RING: u64 = 512;
    let edu = Edu::imitating(&guest, EDU, "ixgbevf");
    for policy in ["bounce", "single-use", "shared"] {
        guest.switch_to(policy);
        let before = guest.status();
        let held = || {
            let now = guest.status();
            now.since(&before, "guest/maps") - now.since(&before, "guest/unmaps")
        };
        guest.excusing_dma_misuse(|| {
            post_pages(&edu, RING, Direction::FromDevice, SKIPS_SYNC);
            edu.run("turn_rings", &[8 * RING, 0]);
        });
        assert!(held() <= 2 * RING, "{policy}: {} pages are mapped", held());
        ringfence_lab::assert_becomes("the pages that are mapped", RING, held);
        let [phys, address] = ["page_phys", "ring_address"].map(|it| edu.run(it, &[0]));
        let posted = Buffer { phys, address, size: 1500, direction: Direction::FromDevice };
        assert!(edu.receives(&posted, true), "{policy}");
        edu.run("empty_rings", &[RING]);
        assert_eq!(held(), 0);
    }
    guest.power_off();
}

#[test]
fn a_real_disk_moves_checked_data_and_shuts_down_by_default() {
    let guest = Launch::for_disks().device(NVME).boot("ringfence nvme");
    let before = guest.status();
    Disk::of(&guest, NVME).assert_carries_data();
    // The disk has been read twice and written once.
    assert!(guest.status().since(&before, "guest/bytes_copied") >= 2 * 768 * KIB + 512 * KIB);
    assert_eq!(guest.status().count("guest/failures"), 0);

    guest.assert_no_kernel_warning();
    guest
        .process
        .send("echo 1 >/sys/module/kernel/parameters/initcall_debug; dmesg -n 7; poweroff -f");
    let ahead_of_the_disk = guest.process.expect("nvme 0000:");
    assert!(!ahead_of_the_disk.contains("ringfence"), "the IOMMU went first: {ahead_of_the_disk}");
    guest.process.expect("ringfence virtio");
    guest.process.expect("Power down");
}

fn fill_rings(launch: Launch) -> Guest {
    let guest = launch.device(IGB).boot("ringfence igb");
    let nic = Nic::up(&guest, IGB);
    nic.change("ethtool -G $nic rx 4096 tx 4096");
    nic.assert_carries_data();
    guest
}

#[test]
fn big_rings_work_without_keys_and_every_page_is_copied() {
    let guest = fill_rings(Launch::by_default().vcpus(8).set("--memory", "size=768M"));
    let status = guest.status();
    assert!(status.count("guest/maps/from_device") > 8 * 4000, "{status:?}");
    assert_eq!(["guest/failures", "guest/in_place"].map(|path| status.count(path)), [0; 2]);
    guest.power_off();
}

#[test]
fn the_released_frontend_gets_single_use_by_default_and_bounce_by_name() {
    let launch = Launch::by_default().set("--initramfs", "/lab/released.cpio");
    let guest = launch.device(EDU).boot("ringfence edu");
    let (edu, status) = (Edu::of(&guest, EDU), guest.status());
    assert_eq!(status.text("policy_in_force"), Some("single-use"));
    assert!(status.text("reason").unwrap().contains("too old"), "{status:?}");
    assert_eq!(edu.reaches_next_owner(0, || {}), [false; 2]);
    assert!(guest.status().count("guest/maps") > 0);
    guest.switch_to("bounce");
    assert!(guest.status().text("reason").unwrap().contains("no table of drivers"));
    assert_eq!(edu.reaches_a_buffer_and_beyond(edu.alloc(2)), [true, false]);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn a_nic_sends_while_its_receive_ring_has_all_the_copies_that_it_may() {
        let guest = fill_rings(Launch::new("bounce,max_pinned=12M"));
        let status = guest.status();
        assert!(status.count("limits_hit/cap") > 0 && status.count("guest/in_place") == 0);
        assert!(host::sh(&format!("ringfence status {}", guest.name)).contains(" cap, by "));
        guest.power_off();
    }
}

#[test]
fn pools_are_per_vcpu_keep_nothing_of_earlier_buffers_and_grow_past_the_cap_and_shrink() {
    const CAP: u64 = 128;
    const CHUNK: u64 = 16 * PAGE;
    let launch = Launch::new(&format!("bounce,cap={CAP},idle=1s"));
    let guest = launch.vcpus(2).device(EDU).boot("ringfence edu");
    let edu = Edu::with_copies(&guest, EDU);
    let [first, second] = [0, 1].map(|cpu| edu.on_cpu(cpu));
    // These keep a chunk of each vCPU in use.
    let kept = [&first, &second].map(|edu| edu.map(edu.alloc(1), PAGE, Direction::FromDevice));
    assert_ne!(kept[0].address / CHUNK, kept[1].address / CHUNK);

    let phys = first.alloc(2);
    let earlier = first.map(phys, PAGE, Direction::FromDevice);
    second.unmap(&earlier);
    first.run("poke", &[phys, phys]);
    let word = first.map(phys, 8, Direction::ToDevice);
    first.run("copy", &[word.address, earlier.address]);
    first.unmap(&word);
    let before = guest.status();
    let later = first.map(phys + PAGE, PAGE, Direction::FromDevice);
    first.unmap(&later);
    assert_eq!(later.address, earlier.address, "the slot is back in its own vCPU's pool");
    assert_eq!(
        first.run("peek", &[later.phys]),
        0,
        "a late write to the slot reached its next buffer"
    );
    assert_eq!(guest.status().requests_since(&before), 0);

    // The cap is only for what no buffer needs.
    assert_eq!(first.run("hold", &[first.alloc(2 * CAP), 2 * CAP, SKIPS_SYNC]), 2 * CAP);
    let status = guest.status();
    assert_eq!(status.since(&before, "guest/in_place"), 0);
    assert_eq!(status.count("pinned_bytes"), 2 * CAP * PAGE + 2 * CHUNK);
    first.run("release", &[]);
    wait_until("the pools have shrunk", || guest.status().count("pinned_bytes") == 2 * CHUNK);
    assert!(first.changes(phys, || _ = first.receive(phys, PAGE, Direction::FromDevice, 0)));
    guest.power_off();
}
