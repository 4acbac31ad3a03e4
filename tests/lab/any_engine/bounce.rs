//! `bounce`, which is the default: what it copies, what it maps in place, and its pools.

use ringfence_lab::host::{self, EDU, IGB, NVME, NVME_IMAGE};
use ringfence_lab::ways::*;
use ringfence_lab::{Buffer, Direction, Edu, Guest, KIB, Launch, Nic, PAGE, wait_until};

/// Who maps so, whether a process has pinned the page, the bytes, the ways, and whether it is in place.
const DRIVERS: [(&str, bool, u64, u64, bool); 12] = [
    ("an RDMA registration", true, PAGE, AS_LIST, true),
    ("a part of one", true, 512, AS_LIST, true),
    ("AF_XDP", true, PAGE, SKIPS_SYNC, true),
    ("a packet's head", false, 1500, 0, false),
    ("ENA's refill", false, PAGE, IN_SOFTIRQ, false),
    ("page_pool", false, PAGE, SKIPS_SYNC, false),
    ("a disk's segment", false, 64 * KIB, AS_STORAGE | AS_LIST, false),
    ("a disk's long segment", false, 128 * KIB, AS_STORAGE | AS_LIST, true),
    ("mlx5's firmware page, and ENA's first ring", false, PAGE, 0, true),
    ("on-demand paging of a huge page", false, 512 * PAGE, 0, true),
    ("devmem", false, 4 * PAGE, AS_LIST, true),
    ("a dma-buf that skips syncs", false, PAGE, AS_LIST | SKIPS_SYNC, true),
];

/// Each side writes a word for the other. Only a copy waits for the sync.
fn imitate(edu: &Edu, (who, is_pinned, size, ways, is_in_place): (&str, bool, u64, u64, bool)) {
    let phys = if is_pinned { edu.run("pin", &[]) } else { edu.alloc(size.div_ceil(PAGE)) };
    let direction = Direction::BothWays;
    let address = edu.run("map_as", &[phys, size, direction as u64, ways]);
    let buffer = Buffer { phys, address, size, direction };
    // The device copies the first word to the second.
    let passes = |word, sync: bool| {
        edu.run("poke", &[phys, word]);
        sync.then(|| edu.on_whole("for_device", &buffer));
        edu.run("copy", &[address, address + 8]);
        sync.then(|| edu.on_whole("for_cpu", &buffer));
        edu.run("peek", &[phys + 8]) == word
    };
    assert_eq!(passes(address + 1, false), is_in_place, "{who}");
    assert!(is_in_place || passes(address + 2, true), "{who}");
    edu.run("unmap_as", &[address, size, direction as u64, ways]);
    assert!(!edu.can_write(&buffer), "{who}: the device reaches what was unmapped");
}

fn a_fresh_receive_page_shows_nothing_of_its_last_owner(edu: &Edu) {
    for (ways, shown) in [(SKIPS_SYNC, 0), (IN_SOFTIRQ, 0x5ec2e7)] {
        let (phys, direction) = (edu.alloc(1), Direction::BothWays as u64);
        edu.run("poke", &[phys, 0x5ec2e7]);
        let address = edu.run("map_as", &[phys, PAGE, direction, ways]);
        assert_eq!(edu.fetch(address), shown);
        edu.run("unmap_as", &[address, PAGE, direction, ways]);
    }
}

/// ENA builds a packet in the front of a page that stays mapped, and unmaps all of it at ifdown.
fn an_unmap_spares_what_the_driver_built_around_a_packet(edu: &Edu) {
    let (phys, direction) = (edu.alloc(1), Direction::BothWays);
    edu.run("poke", &[phys, 0xda7a]);
    let address = edu.run("map_as", &[phys, PAGE, direction as u64, IN_SOFTIRQ]);
    edu.run("copy", &[address, address + 64]);
    edu.on_whole("for_cpu", &Buffer { phys, address: address + 64, size: 8, direction });
    assert_eq!(edu.run("peek", &[phys + 64]), 0xda7a);
    edu.run("poke", &[phys + 64, 0xed17]);
    edu.run("poke", &[phys + 128, 0x5c6]);
    edu.run("copy", &[address, address + 2048]);
    edu.run("unmap_as", &[address, PAGE, direction as u64, IN_SOFTIRQ]);
    assert_eq!([64, 128, 2048].map(|at| edu.run("peek", &[phys + at])), [0xed17, 0x5c6, 0xda7a]);
}

#[test]
fn by_default_each_kind_of_driver_gets_its_bytes_and_the_device_nothing_that_was_unmapped() {
    let guest = Launch::by_default().device(EDU).boot("ringfence edu");
    let (edu, before) = (Edu::of(&guest, EDU), guest.status());
    assert_eq!([before.text("policy_in_force"), before.text("reason")], [Some("bounce"), None]);
    DRIVERS.into_iter().for_each(|driver| imitate(&edu, driver));
    let in_place = DRIVERS.iter().filter(|(.., is_in_place)| *is_in_place).count() as u64;
    assert_eq!(guest.status().since(&before, "guest/in_place"), in_place);
    a_fresh_receive_page_shows_nothing_of_its_last_owner(&edu);
    an_unmap_spares_what_the_driver_built_around_a_packet(&edu);
    for ways in [0, IN_SOFTIRQ] {
        assert_eq!(edu.reaches_next_owner(ways, || {}), [false; 2]);
    }

    let buffer = edu.map(edu.alloc(1), 64, Direction::FromDevice);
    let has_warned = || guest.try_sh("dmesg | grep 'which bounce cannot copy'").0;
    assert!(!has_warned());
    guest.excusing_dma_misuse(|| edu.on_whole("for_cpu", &Buffer { size: 65, ..buffer }));
    assert!(has_warned());
    assert_eq!(guest.switch_to("bounce"), 0, "naming the default restarts nothing");
    guest.power_off();
}

#[test]
fn a_real_disk_moves_checked_data_and_shuts_down_by_default() {
    let guest = Launch::for_disks().device(NVME).boot("ringfence nvme");
    guest
        .sh("until [ -e /dev/nvme0n1 ]; do sleep 0.1; done; head -c 300000 /dev/urandom >/tmp/new");
    let read = guest.sh("dd if=/dev/nvme0n1 bs=1M count=1 2>/dev/null | md5sum");
    assert_eq!(read, host::sh(&format!("head -c 1M {NVME_IMAGE} | md5sum")));
    // The image's last 512 KiB are no other test's.
    guest.sh("dd if=/tmp/new of=/dev/nvme0n1 bs=512K seek=7 conv=fsync 2>/dev/null");
    guest.sh("dd if=/dev/nvme0n1 bs=512K skip=7 iflag=direct 2>/dev/null | head -c 300000 | cmp - /tmp/new");
    guest.sh("head -c 300000 /dev/zero | dd of=/dev/nvme0n1 bs=512K seek=7 conv=fsync 2>/dev/null");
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
fn big_rings_work_without_keys_and_the_cap_shows_by_name() {
    let guest = fill_rings(Launch::by_default().vcpus(8).set("--memory", "size=768M"));
    let status = guest.status();
    assert!(status.count("guest/maps/from_device") > 8 * 4000, "{status:?}");
    assert_eq!(status.count("guest/failures"), 0);
    assert!(status.count("guest/in_place") > 0 && status.count("limits_hit/cap") > 0);
    assert!(host::sh(&format!("ringfence status {}", guest.name)).contains(" cap, by "));
    guest.power_off();
}

mod long {
    use super::*;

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
        assert!(guest.status().text("reason").unwrap().contains("copies every buffer"));
        assert_eq!(edu.reaches_a_buffer_and_beyond(edu.alloc(2)), [true, false]);
        guest.power_off();
    }

    #[test]
    fn a_nic_sends_while_its_receive_ring_has_all_that_the_host_pins() {
        let guest = fill_rings(Launch::new("bounce,max_pinned=12M"));
        assert!(guest.status().count("limits_hit/max_pinned") > 0);
        guest.power_off();
    }
}

#[test]
fn pools_are_per_vcpu_keep_nothing_of_earlier_buffers_and_grow_to_a_cap_and_shrink() {
    const CAP: u64 = 128;
    const CHUNK: u64 = 16 * PAGE;
    /// Only a part of a page has to be copied.
    const PART: u64 = PAGE - 8;
    let launch = Launch::new(&format!("bounce,cap={CAP},idle=1s"));
    let guest = launch.vcpus(2).device(EDU).boot("ringfence edu");
    let [first, second] = [0, 1].map(|cpu| Edu::of(&guest, EDU).on_cpu(cpu));
    // These keep a chunk of each vCPU in use.
    let kept = [&first, &second].map(|edu| edu.map(edu.alloc(1), PART, Direction::FromDevice));
    assert_ne!(kept[0].address / CHUNK, kept[1].address / CHUNK);

    let (phys, before) = (first.alloc(2), guest.status());
    let earlier = first.map(phys, PART, Direction::FromDevice);
    second.unmap(&earlier);
    first.run("zero", &[earlier.address]);
    let mut later = Buffer { address: 0, ..earlier };
    let changed = first.changes(phys + PAGE, || {
        later = first.map(phys + PAGE, PART, Direction::FromDevice);
        first.unmap(&later);
    });
    assert_eq!(later.address, earlier.address, "the slot is back in its own vCPU's pool");
    assert!(!changed, "a late write to the slot reached its next buffer");
    assert_eq!(guest.status().requests_since(&before), 0);

    // Whole pages get five eighths of the cap, of which the other vCPU has a chunk, and then go in place.
    assert_eq!(first.run("hold", &[first.alloc(2 * CAP), 2 * CAP, SKIPS_SYNC]), 2 * CAP);
    let (status, in_place) = (guest.status(), 2 * CAP - (CAP / 8 * 5 - 16 - 1));
    assert_eq!(status.count("guest/in_place"), in_place);
    assert_eq!(status.count("pinned_bytes"), (CAP / 8 * 5 + in_place) * PAGE);
    first.run("release", &[]);
    wait_until("the pools have shrunk", || guest.status().count("pinned_bytes") == 2 * CHUNK);
    assert!(first.changes(phys, || _ = first.receive(phys, PAGE, Direction::FromDevice, 0)));
    guest.power_off();
}
