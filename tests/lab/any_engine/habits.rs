//! What real drivers do with the DMA API that a copy gets wrong, by real DMA under each driver's
//! name. `guest-driver/core/drivers.c` says where in their source each habit is.

use ringfence_lab::Direction::*;
use ringfence_lab::host::EDU;
use ringfence_lab::ways::*;
use ringfence_lab::{Buffer, Direction, Edu, Guest, KIB, Launch, PAGE};

const WORD: u64 = 0xed17;

/// The drivers that have it, what it is, and whether the driver gets the right bytes.
type Habit = (&'static [&'static str], &'static str, fn(&Edu) -> bool);

/// Runs the steps on a new mapping of this size.
fn on_a_map(edu: &Edu, (size, direction, ways): Map, steps: impl FnOnce(&Buffer) -> bool) -> bool {
    let buffer = edu.map_as(edu.alloc(size.div_ceil(PAGE)), size, direction, ways);
    let is_right = steps(&buffer);
    edu.unmap_as(&buffer, ways);
    is_right
}

type Map = (u64, Direction, u64);
const PACKET: Map = (1500, ToDevice, IN_SOFTIRQ);
const RECEIVE_BUFFER: Map = (PAGE, FromDevice, IN_SOFTIRQ);
const RECEIVE_PAGE: Map = (PAGE, FromDevice, SKIPS_SYNC);
const XDP_PAGE: Map = (PAGE, BothWays, SKIPS_SYNC);

fn syncs_from_the_start(edu: &Edu, map: Map) -> bool {
    on_a_map(edu, map, |buffer| {
        edu.changes(buffer.phys + 1536, || {
            edu.run("zero", &[buffer.address + 1536]);
            edu.on_whole("for_cpu", &buffer.part(0, 1516));
        })
    })
}

fn reads_unsynced(edu: &Edu, map: Map) -> bool {
    on_a_map(edu, map, |buffer| edu.can_write(buffer))
}

fn edits_after_the_map(edu: &Edu, map: Map) -> bool {
    on_a_map(edu, map, |buffer| {
        edu.run("poke", &[buffer.phys + 16, WORD]);
        edu.fetch(buffer.address + 16) == WORD
    })
}

/// Whether what the CPU writes behind a received packet outlasts the last step.
fn writes_and_then(edu: &Edu, (size, direction, ways): Map, last_step: &str) -> bool {
    let buffer = edu.map_as(edu.alloc(1), size, direction, ways);
    let has_received = edu.receives(&buffer.part(64, 1500), false);
    edu.run("poke", &[buffer.phys + 1600, WORD]);
    edu.on_whole(last_step, &buffer);
    let is_right = has_received && edu.run("peek", &[buffer.phys + 1600]) == WORD;
    (last_step != "unmap").then(|| edu.unmap_as(&buffer, ways));
    is_right
}

fn shares(edu: &Edu, map: Map) -> bool {
    on_a_map(edu, map, |page| edu.shares(page.address, page.phys))
}

/// The packet is 42 bytes, and the descriptor says 52. An earlier packet has used the same slot.
fn sends_padding(edu: &Edu) -> bool {
    let phys = edu.alloc(1) + 64;
    edu.run("poke", &[phys + 44, WORD]);
    edu.unmap(&edu.map_as(phys, 128, ToDevice, IN_SOFTIRQ));
    edu.run("poke", &[phys + 44, 0]);
    let packet = edu.map_as(phys, 42, ToDevice, IN_SOFTIRQ);
    let padding = edu.fetch(packet.address + 44);
    edu.unmap(&packet);
    padding == 0
}

fn keeps_offset(edu: &Edu, offset: u64, (size, direction, ways): Map) -> bool {
    let buffer = edu.map_as(edu.alloc(2) + offset, size, direction, ways);
    edu.unmap_as(&buffer, ways);
    buffer.address % PAGE == offset
}

/// swiotlb's rules get each of these wrong.
const HABITS: [Habit; 16] = [
    (&["cxgb4", "cxgb4vf"], "packs packets into 64 KiB, and syncs each from the start", |edu| {
        syncs_from_the_start(edu, (64 * KIB, FromDevice, IN_SOFTIRQ))
    }),
    (&["ionic"], "syncs an XDP fragment at the wrong offset", |edu| {
        syncs_from_the_start(edu, XDP_PAGE)
    }),
    (&["ice", "bnxt_en", "mlx5_core", "mana", "ixgbe"], "reads a page before any sync", |edu| {
        reads_unsynced(edu, RECEIVE_PAGE)
    }),
    (
        &["qede", "mlx4_core", "mlx5_core", "ionic", "i40e"],
        "reads a buffer that stays mapped",
        |edu| reads_unsynced(edu, RECEIVE_BUFFER),
    ),
    (&["sfc_ef100", "cxgb4", "ionic"], "edits a packet after its map", |edu| {
        edits_after_the_map(edu, PACKET)
    }),
    (&["nvme", "xhci_hcd", "vmxnet3"], "edits the kernel's memory after its map", |edu| {
        edits_after_the_map(edu, (PAGE, ToDevice, 0))
    }),
    (&["idpf"], "writes a header into a page, and then syncs it", |edu| {
        writes_and_then(edu, RECEIVE_PAGE, "for_cpu")
    }),
    (&["bnxt_en", "mlx4_core", "idpf"], "syncs again after an XDP program", |edu| {
        writes_and_then(edu, XDP_PAGE, "for_cpu")
    }),
    (&["gve", "gvnic"], "syncs a whole page of which the stack has half", |edu| {
        writes_and_then(edu, RECEIVE_BUFFER, "for_cpu")
    }),
    (
        &["sfc", "sfc_siena", "sfc_ef100", "gve", "ionic", "mlx4_core", "qede", "xhci_hcd"],
        "unmaps a buffer that the CPU has written",
        |edu| writes_and_then(edu, RECEIVE_BUFFER, "unmap"),
    ),
    (&["ena", "qede", "bnxt_en"], "does that with a page that is mapped both ways", |edu| {
        writes_and_then(edu, (PAGE, BothWays, IN_SOFTIRQ), "unmap")
    }),
    (&["mlx5_core", "nfp", "i40e", "ice", "cxgb4"], "shares a context, and never syncs", |edu| {
        shares(edu, (512, BothWays, IN_SOFTIRQ))
    }),
    (&["nvidia"], "shares a page whose sync it skips", |edu| shares(edu, XDP_PAGE)),
    (&["nvme"], "gives its device a list of host memory", |edu| {
        shares(edu, (PAGE, BothWays, AS_LIST | SKIPS_SYNC))
    }),
    (&["bnxt_en"], "has the device read padding beyond a packet", sends_padding),
    (&["e1000"], "goes by a packet's low address bits", |edu| keeps_offset(edu, 4, PACKET)),
];

/// A copy has to get these right too.
const EXPECTATIONS: [Habit; 6] = [
    (&["nvidia"], "writes a page, and then maps it without a sync", |edu| {
        let phys = edu.alloc(1);
        edu.run("poke", &[phys, WORD]);
        let page = edu.map_as(phys, PAGE, BothWays, SKIPS_SYNC);
        let read = edu.fetch(page.address);
        edu.unmap_as(&page, SKIPS_SYNC);
        read == WORD
    }),
    (&["mlx5_core"], "fills iSER's header between two syncs", |edu| {
        on_a_map(edu, (76, ToDevice, IN_SOFTIRQ), |header| {
            edu.on_whole("for_cpu", header);
            edu.run("poke", &[header.phys, WORD]);
            edu.on_whole("for_device", header);
            edu.fetch(header.address) == WORD
        })
    }),
    (&["ahci", "mlx5_core"], "needs a list's entry at its offset in the page", |edu| {
        keeps_offset(edu, 512, (7680, FromDevice, AS_LIST))
    }),
    (&["mlx5_core"], "needs a small buffer to stay aligned", |edu| {
        let buffers = [(); 4].map(|()| edu.map_as(edu.alloc(1), 64, ToDevice, IN_SOFTIRQ));
        buffers.iter().for_each(|buffer| edu.unmap(buffer));
        buffers.iter().all(|buffer| buffer.address % PAGE == 0)
    }),
    (&["amdgpu"], "uses all RAM with a 44-bit mask, and translates addresses", |edu| {
        edu.run("mask", &[44]);
        edu.run("translate", &[PAGE]);
        edu.run("is_limited", &[]) == 0
    }),
    (&["nvme"], "asks how large a request may be", |edu| edu.run("best_size", &[]) >= 128 * KIB),
];

fn all() -> impl Iterator<Item = &'static Habit> {
    HABITS.iter().chain(&EXPECTATIONS)
}

fn assert_right_under_their_names(guest: &Guest, names_of_each: usize) {
    for (drivers, what, is_right) in all() {
        for driver in drivers.iter().take(names_of_each) {
            assert!(is_right(&Edu::imitating(guest, EDU, driver)), "{driver} {what}");
        }
    }
}

fn assert_right_under_its_own_name(guest: &Guest) {
    let edu = Edu::in_place_of_its_driver(guest, EDU);
    all().for_each(|(_, what, is_right)| assert!(is_right(&edu), "an unknown driver {what}"));
}

#[test]
fn the_default_gets_each_right_and_a_copy_does_not() {
    let guest = Launch::by_default().device(EDU).boot("ringfence edu");
    assert_right_under_their_names(&guest, 1);
    assert_right_under_its_own_name(&guest);

    guest.switch_to("bounce,copy=all");
    let edu = Edu::of(&guest, EDU);
    for (_, what, is_right) in HABITS {
        assert!(!is_right(&edu), "it proves nothing, because a copy is right too: {what}");
    }
    EXPECTATIONS.iter().for_each(|(_, what, is_right)| assert!(is_right(&edu), "a copy: {what}"));
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn the_default_gets_each_right_for_every_driver_that_has_it() {
        let guest = Launch::by_default().device(EDU).boot("ringfence edu");
        assert_right_under_their_names(&guest, usize::MAX);
        guest.power_off();
    }

    #[test]
    fn so_does_each_policy_that_maps_in_place_and_linuxs_own_driver() {
        let guest = Launch::by_default().device(EDU).boot("ringfence edu");
        for policy in ["single-use", "shared", "persistent", "direct-map"] {
            guest.switch_to(policy);
            assert_right_under_its_own_name(&guest);
        }
        guest.power_off();

        let launch = Launch::by_default().set("--engine", "embedded");
        let guest = launch.device(EDU).boot("virtio_iommu edu");
        assert_right_under_its_own_name(&guest);
        guest.power_off();
    }
}
