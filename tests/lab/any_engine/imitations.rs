//! The ways of drivers that the lab has no device for, under every policy. Each gets the right
//! bytes, or a refusal that says why.

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::ways::*;
use ringfence_lab::{Buffer, Direction, Edu, Guest, KIB, Launch, MIB, Nic, PAGE};
use ringfence_policies::{POLICIES, Policy, Reach};

/// 64 queues of 8,192 buffers, two to a page.
const RING_PAGES: u64 = 64 * 8192 / 2;
/// Where each page costs an exit, this many fit into one step's deadline.
const STEP_PAGES: u64 = RING_PAGES / 8;
/// As the host's package sets it.
const HOST_MAPPINGS: u32 = 1 << 20;

struct Imitator<'a> {
    guest: &'a Guest,
    edu: Edu<'a>,
    policy: &'a str,
    /// Such a policy admits only NICs whose drivers sync before each transfer.
    checks_descriptors: bool,
}

impl<'a> Imitator<'a> {
    /// The driver starts anew, under the name of one whose receive pages are copied. It has its device answer by DMA before its probe ends.
    fn under(guest: &'a Guest, policy: &'a str) -> Self {
        guest.switch_to(policy);
        guest.sh("echo 1 >/sys/module/edu/parameters/dma_in_probe");
        let edu = Edu::imitating(guest, EDU, "iavf");
        let checks_descriptors =
            policy.parse::<Policy>().unwrap().definition.reach == Reach::Checked;
        Self { guest, edu, policy, checks_descriptors }
    }

    /// For transfers without a sync for the device ahead of each.
    #[track_caller]
    fn assert_works_or_is_rejected(&self, who: &str, works: impl FnOnce() -> bool) {
        let before = self.guest.status();
        let (worked, after) = (works(), self.guest.status());
        let rejections = after.rejections_since(&before);
        assert_eq!(worked, !self.checks_descriptors, "{who}, under {}", self.policy);
        assert_eq!(worked, rejections.is_empty(), "{who}: {rejections:?}");
    }

    #[track_caller]
    fn assert_map_was_refused(&self) {
        assert!(self.checks_descriptors, "under {}", self.policy);
        self.guest.sh("dmesg | tail -n 1 | grep 'ringfence cannot map a buffer'");
    }

    /// Two packets in each half of a recycled page, as mlx5, ice and bnxt get them.
    fn page_pool(&self, syncs: bool) -> bool {
        let edu = &self.edu;
        edu.run("pool_create", &[syncs.into()]);
        let arrived = [0, 2048, 0].map(|offset| {
            let (phys, address) = (edu.run("pool_get", &[]), edu.run("pool_address", &[]));
            let (phys, address) = (phys + offset, address + offset);
            let packet = Buffer { phys, address, size: 1500, direction: Direction::FromDevice };
            let arrived = edu.receives(&packet, false);
            edu.run("pool_recycle", &[]);
            arrived
        });
        edu.run("pool_destroy", &[]);
        arrived == [true; 3]
    }

    /// A page that both sides use as they like, again and again.
    fn shares_a_page(&self, phys: u64, ways: u64) -> bool {
        let (edu, page) = (&self.edu, self.edu.map_as(phys, PAGE, Direction::BothWays, ways));
        let shares = edu.shares(page.address, phys) && edu.shares(page.address, phys);
        edu.unmap_as(&page, ways);
        shares
    }

    fn enas_refill(&self) {
        let page = self.edu.map_as(self.edu.alloc(1), PAGE, Direction::BothWays, IN_SOFTIRQ);
        assert!(self.edu.receives(&page.part(64, 1500), false), "{}", self.policy);
        self.edu.unmap_as(&page, IN_SOFTIRQ | SKIPS_SYNC);
    }

    fn peer_to_peer(&self) {
        assert_eq!(self.edu.try_run("map_resource", &[]), None);
        self.guest.sh("dmesg | tail -n 1 | grep 'cannot map a buffer: it is a device.s memory'");
    }

    /// More than the page allocator has in one piece.
    fn large_coherent_memory(&self) {
        let (edu, last) = (&self.edu, 9 * MIB - PAGE);
        let Some(address) = edu.try_run("coherent", &[last + PAGE]) else {
            return self.assert_map_was_refused();
        };
        let pages = [0, last].map(|at| (address + at, edu.run("coherent_phys", &[at])));
        assert!(pages.iter().all(|(address, phys)| edu.shares(*address, *phys)));
        edu.run("free_coherent", &[]);
        assert!(!edu.write_lands(pages[1].0, pages[1].1));
    }

    fn mapping_sizes(&self) {
        let edu = &self.edu;
        assert_eq!(
            ["best_size", "largest_size"].map(|it| edu.run(it, &[])),
            [128 * KIB, 1024 * MIB]
        );
        edu.run("mask", &[24]);
        let size = edu.run("largest_size", &[]);
        let (phys, last) = (edu.alloc(size / PAGE), size - 8);
        assert!(
            edu.changes(phys + last, || _ = edu.receive(phys, size, Direction::FromDevice, last))
        );
    }

    fn all_small_ways(&self) {
        let edu = &self.edu;
        assert!(self.page_pool(true), "{}", self.policy);
        self.assert_works_or_is_rejected("page_pool without syncs", || self.page_pool(false));
        self.assert_works_or_is_rejected("firmware", || self.shares_a_page(edu.alloc(1), 0));
        for (who, ways) in [("AF_XDP", SKIPS_SYNC), ("RDMA", AS_LIST)] {
            self.assert_works_or_is_rejected(who, || self.shares_a_page(edu.run("pin", &[]), ways));
        }
        let phys = edu.alloc(1);
        let address = edu.run("page_in", &[phys]);
        self.assert_works_or_is_rejected("on-demand paging", || {
            edu.shares(address, phys) && edu.shares(address, phys)
        });
        edu.unmap(&Buffer { phys, address, size: PAGE, direction: Direction::BothWays });
        self.enas_refill();
        self.peer_to_peer();
        self.large_coherent_memory();
        self.mapping_sizes();
    }

    /// Returns how many pages the rings got. Those that they got work.
    fn fill_rings(&self) -> u64 {
        let edu = &self.edu;
        edu.run("make_rings", &[RING_PAGES]);
        let fill =
            |pages| edu.run("fill_rings", &[pages, Direction::FromDevice as u64, SKIPS_SYNC]);
        // It stops at the first failure, because the guest's log has a rate limit.
        let mut pages = 0;
        for goal in (1..=RING_PAGES / STEP_PAGES).map(|step| step * STEP_PAGES) {
            pages = fill(goal);
            if pages < goal {
                break;
            }
        }
        for index in [0, pages / 2, pages - 1] {
            let [phys, address] =
                ["page_phys", "ring_address"].map(|it| edu.run(it, &[index]) + 2048);
            let half = Buffer { phys, address, size: 2048, direction: Direction::FromDevice };
            assert!(edu.receives(&half, true), "page {index}, under {}", self.policy);
        }
        pages
    }

    fn empty_rings(&self) {
        while self.edu.run("empty_rings", &[STEP_PAGES]) > 0 {}
    }

    /// The start of the pinned region, in entries of at most this size.
    fn register(&self, bytes: u64, entry: u64) {
        let (edu, pages) = (&self.edu, bytes / PAGE);
        let Some(entries) = edu.try_run("register", &[pages, entry]) else {
            return self.assert_map_was_refused();
        };
        assert!(entries >= bytes / entry);
        let ends =
            [0, pages - 1].map(|at| ["list_address", "page_phys"].map(|it| edu.run(it, &[at])));
        self.assert_works_or_is_rejected("a registration", || {
            ends.iter().chain(&ends).all(|[address, phys]| edu.shares(*address, *phys))
        });
        edu.run("deregister", &[]);
    }
}

#[test]
fn under_the_default() {
    // Without a VIOT, the first probe fails for lack of DMA, and the frontend has it tried again.
    let guest = Launch::by_default().device(EDU).boot("");
    guest.sh("modprobe edu dma_in_probe=1; modprobe ringfence");
    Edu::of(&guest, EDU);
    Imitator::under(&guest, "bounce").all_small_ways();
    guest.power_off();
}

mod long {
    use super::*;

    fn boot(policy: &str, memory: &str) -> Guest {
        let launch = Launch::new(policy).flag("--may-trap").set("--memory", memory);
        launch.device(EDU).boot("ringfence edu")
    }

    #[test]
    fn under_every_policy() {
        let guest = boot("bounce", "size=512M");
        for policy in POLICIES {
            Imitator::under(&guest, policy.name).all_small_ways();
            guest.assert_no_kernel_warning();
        }
        guest.power_off();
    }

    #[test]
    fn firmware_pages_last_through_switches() {
        let guest = boot("bounce", "size=512M");
        let (edu, mut pages) = (Edu::of(&guest, EDU), Vec::new());
        for policy in ["single-use", "shared", "persistent", "bounce", "recycle", "direct-map"] {
            pages.push(edu.map(edu.alloc(1), PAGE, Direction::BothWays));
            guest.switch_to(policy);
            assert!(pages.iter().all(|page| edu.shares(page.address, page.phys)), "{policy}");
        }
        guest.power_off();
    }

    #[test]
    fn sixty_four_full_queues_work_with_default_keys() {
        let _limit = host::allow_mappings(HOST_MAPPINGS);
        let guest = boot("bounce", "size=2560M");
        for policy in POLICIES {
            let imitator = Imitator::under(&guest, policy.name);
            assert_eq!(imitator.fill_rings(), RING_PAGES, "{}", policy.name);
            assert_eq!(guest.status().count("guest/in_place"), 0, "some lost their protection");
            imitator.empty_rings();
            guest.assert_no_kernel_warning();
        }
        guest.power_off();
    }

    #[test]
    fn at_the_hosts_limit_a_map_fails_and_both_logs_say_why() {
        let _limit = host::allow_mappings(4096);
        let guest = boot("bounce", "size=512M");
        let is_type1 = guest.status().device(EDU)["host_iommu"] == "type1";
        let limit = if is_type1 { "" } else { ",max_pinned=16M" };
        for (policy, cause) in [
            ("software", "leave no room"),
            ("bounce", "leave no room"),
            ("single-use", "the host refused it"),
        ] {
            let policy = format!("{policy}{limit}");
            guest.sh("dmesg -c >/dev/null");
            let imitator = Imitator::under(&guest, &policy);
            assert!(imitator.fill_rings() < RING_PAGES && guest.has_logged(cause), "{policy}");
            imitator.empty_rings();
        }
        let advice =
            if is_type1 { "raise vfio_iommu_type1.dma_entry_limit" } else { "raise max_pinned" };
        assert!(guest.process.errors().contains(advice));
        guest.power_off();
    }

    #[test]
    fn a_registration_of_gigabytes_is_never_synced() {
        let _limit = host::allow_mappings(HOST_MAPPINGS);
        let guest = boot("bounce", "size=2560M");
        let mut imitator = Imitator::under(&guest, "bounce");
        imitator.edu.run("pin_region", &[2048 * MIB]);
        // More entries than the largest allocation has room for.
        imitator.register(768 * MIB, PAGE);
        for policy in POLICIES {
            guest.switch_to(policy.name);
            imitator.policy = policy.name;
            imitator.checks_descriptors = policy.reach == Reach::Checked;
            imitator.register(2048 * MIB, 1024 * MIB);
        }
        guest.power_off();
    }

    #[test]
    fn igbs_largest_rings_work_with_default_keys_and_make_persistent_evict_nothing() {
        let launch = Launch::new("persistent").flag("--may-trap").vcpus(8).device(IGB);
        let guest = launch.set("--memory", "size=768M").boot("ringfence igb");
        let nic = Nic::up(&guest, IGB);
        let evictions = || {
            nic.send(8 * MIB);
            let before = guest.status();
            nic.send(8 * MIB);
            guest.status().since(&before, "guest/evictions")
        };
        nic.change("ethtool -G $nic rx 4096 tx 4096");
        guest.switch_to("persistent,idle=60min");
        assert_eq!(evictions(), 0);
        assert!(guest.status().count("pinned_bytes") > 32768 * PAGE);
        for policy in ["shared", "single-use", "software", "direct-map"] {
            guest.sh(&format!("ip link set {} down", nic.interface));
            guest.switch_to(policy);
            nic.change("true");
            nic.assert_carries_data();
        }
        assert_eq!(guest.status().count("guest/failures"), 0);
        guest.power_off();
    }
}
