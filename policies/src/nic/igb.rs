//! Intel's 82576. Its virtual function, in `igbvf.rs`, has the same queues and descriptors.

use super::profile::*;

pub static PROFILE: Profile = Profile {
    name: "igb",
    vendor: 0x8086,
    devices: &[0x10c9, 0x10e6, 0x10e7, 0x10e8, 0x150a, 0x150d, 0x1518, 0x1526],
    orders_maps: true,
    recycles_receive_pages: true,
    // Interrupts, and statistics.
    direct_pages: &[0x1000, 0x4000],
    rearming: &[],
    queues: &QUEUES,
    register,
    format,
    overhear: |_, _| {},
};

pub(super) const CTRL_RST: u32 = 1 << 26;
const RCTL: u32 = 0x100;
const RCTL_SBP: u32 = 1 << 2;
const RCTL_LPE: u32 = 1 << 5;
const TCTL: u32 = 0x400;
/// In both RCTL and TCTL.
const ENABLE: u32 = 1 << 1;
const RLPML: u32 = 0x5004;
/// Without RCTL.LPE, and with two VLAN tags.
const SHORT_FRAME: u32 = 1526;

// In a queue's block of registers.
const SRRCTL: u32 = 0x0c;
const DCA_CONTROL: u32 = 0x14;
const QUEUE_CONTROL: u32 = 0x28;
const QUEUE_ENABLE: u32 = 1 << 25;
const DROP_COUNT: u32 = 0x30;
const TDWBAL: u32 = 0x38;
const TDWBAH: u32 = 0x3c;

/// The first four queues also answer where the later ones are. That alias stays closed.
const fn block(role: Role, number: u32) -> u32 {
    match (role, number) {
        (Role::Receive, 0..4) => 0x2800 + number * 0x100,
        (Role::Receive, _) => 0xc000 + number * 0x40,
        (_, 0..4) => 0x3800 + number * 0x100,
        _ => 0xe000 + number * 0x40,
    }
}

pub(super) const fn queue(role: Role, number: u32, for_all: Option<u32>) -> Queue {
    let base = block(role, number);
    let own = Enabler { register: base + QUEUE_CONTROL, bit: QUEUE_ENABLE };
    let for_all = match for_all {
        Some(register) => Some(Enabler { register, bit: ENABLE }),
        None => None,
    };
    let ring = Ring { base, length: base + 0x08, head: base + 0x10, tail: base + 0x18 };
    Queue { role, number, place: Place::Ring(ring), enablers: [Some(own), for_all] }
}

static QUEUES: [Queue; 32] = {
    let mut queues = [queue(Role::Receive, 0, None); 32];
    let mut number = 0;
    while number < 16 {
        queues[2 * number] = queue(Role::Receive, number as u32, Some(RCTL));
        queues[2 * number + 1] = queue(Role::Transmit, number as u32, Some(TCTL));
        number += 1;
    }
    queues
};

pub(super) fn queue_register(queues: &[Queue], offset: u32) -> Register {
    let of =
        |queue: &Queue| match (queue.role, offset.wrapping_sub(block(queue.role, queue.number))) {
            (_, QUEUE_CONTROL) | (Role::Receive, SRRCTL) => Some(Register::Setting),
            (_, DCA_CONTROL) | (Role::Receive, DROP_COUNT) => Some(Register::Plain),
            (Role::Transmit, TDWBAL | TDWBAH) => Some(Register::Zero),
            _ => None,
        };
    queues.iter().find_map(of).unwrap_or(Register::Closed)
}

fn register(offset: u32) -> Register {
    match offset {
        0 => Register::Reset(CTRL_RST),
        RCTL | TCTL | RLPML => Register::Setting,
        // Status, EEPROM, PHY and flow control; interrupts; pause time; mailboxes; LEDs.
        0x08..0x40 | 0xc0..0xe4 | 0x170 | 0x404..0x414 | 0xc80..0xc94 | 0xe00..0xe40
        // Packet buffer sizes and thresholds, the switch, and rate limits.
        | 0x2160..0x2174 | 0x2404..0x240c | 0x3404 | 0x3500 | 0x3590 | 0x3604 | 0x36b0
        // Filters, wake-up, RSS and semaphores; the unicast table; the clock.
        | 0x5000 | 0x5008..0x6000 | 0xa000..0xa200 | 0xb600..0xb680 => Register::Plain,
        // Drivers clear the drop counts of the first queues here too.
        0xc030 | 0xc070 | 0xc0b0 | 0xc0f0 => Register::Plain,
        _ => queue_register(&QUEUES, offset),
    }
}

fn format(queue: &Queue, setup: &Setup) -> Result<Format, &'static str> {
    let longest_frame = match (setup.read)(RCTL) {
        control if control & RCTL_SBP != 0 => u32::MAX,
        control if control & RCTL_LPE != 0 => (setup.read)(RLPML),
        _ => SHORT_FRAME,
    };
    format_for(queue, setup, longest_frame)
}

pub(super) fn format_for(
    queue: &Queue,
    setup: &Setup,
    longest_frame: u32,
) -> Result<Format, &'static str> {
    let read = |register| (setup.read)(block(queue.role, queue.number) + register);
    if queue.role == Role::Transmit {
        let format = Format { layout: &TRANSMIT, room: [0; 4] };
        return if read(TDWBAL) == 0 { Ok(format) } else { Err("head write-back is on") };
    }
    let control = read(SRRCTL);
    let (packet, header) = ((control & 0x7f) << 10, (control >> 8 & 0xf) << 6);
    // The buffer may be smaller than SRRCTL says, as long as no frame is longer.
    let packet_room = packet.min(longest_frame.max(1));
    match control >> 25 & 7 {
        _ if packet == 0 => Err("SRRCTL gives no buffer size"),
        1 => Ok(Format { layout: &ONE_BUFFER, room: [packet_room, 0, 0, 0] }),
        2 | 5 if header > 0 => Ok(Format { layout: &SPLIT, room: [packet_room, header, 0, 0] }),
        _ => Err("SRRCTL names a descriptor type other than one buffer or header split"),
    }
}

// In the second word of a transmit descriptor.
const REPORT_STATUS: u64 = 1 << 27;
const ADVANCED: u64 = 1 << 29;
const TRANSMIT_DONE: u64 = 1 << 32;

static TRANSMIT: Layout = Layout {
    words: 2,
    buffers: |descriptor, _| {
        descriptor[1] &= !TRANSMIT_DONE;
        let data = Buffer { length: descriptor[1] as u32 & 0xffff, written: false };
        match (descriptor[1] & ADVANCED != 0, descriptor[1] >> 20 & 0xf) {
            (true, 2) => Ok([None; 4]),
            (true, 3) | (false, _) => Ok([Some(data), None, None, None]),
            _ => Err("its type is unknown"),
        }
    },
    is_reported: |descriptor| descriptor[1] & REPORT_STATUS != 0,
    status_word: 1,
    is_done: |status| status & TRANSMIT_DONE != 0,
    returns_all: false,
    is_taken: |_, _, _| true,
};

// In the second word of a received descriptor.
const RECEIVE_DONE: u64 = 1;
const END_OF_PACKET: u64 = 2;

const RECEIVE: Layout = Layout {
    words: 2,
    buffers: |descriptor, room| {
        descriptor[1] = if room[1] > 0 { descriptor[1] } else { 0 };
        Ok(to_be_written(room))
    },
    is_reported: |_| true,
    status_word: 1,
    is_done: |status| status & RECEIVE_DONE != 0,
    returns_all: true,
    is_taken: |_, _, _| true,
};

static ONE_BUFFER: Layout = RECEIVE;

static SPLIT: Layout = Layout {
    // Only a frame's first descriptor gets a header, and a short frame has nothing else.
    is_taken: |word, done, before| match word {
        0 => done[1] >> 32 & 0xffff != 0,
        _ => before.is_none_or(|before| before[1] & END_OF_PACKET != 0),
    },
    ..RECEIVE
};
