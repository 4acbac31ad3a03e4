//! Intel's 82574.

use super::profile::*;

pub static PROFILE: Profile = Profile {
    name: "e1000e",
    vendor: 0x8086,
    devices: &[0x10d3, 0x10f6],
    orders_maps: true,
    recycles_receive_pages: false,
    // Statistics. The interrupt registers share their page with aliases of the ring registers.
    direct_pages: &[0x4000],
    rearming: &[(IMS, IMS_RXQ0), (IMS, IMS_TXQ0)],
    queues: &[
        queue(Role::Receive, 0, 0x2800, RCTL),
        queue(Role::Transmit, 0, 0x3800, TCTL),
        queue(Role::Receive, 1, 0x2900, RCTL),
        queue(Role::Transmit, 1, 0x3900, TCTL),
    ],
    register,
    format,
    overhear,
};

const CTRL_RST: u32 = 1 << 26;
const IMS: u32 = 0xd0;
const IMS_RXQ0: u32 = 1 << 20;
const IMS_TXQ0: u32 = 1 << 22;
const RCTL: u32 = 0x100;
const RCTL_SBP: u32 = 1 << 2;
const RCTL_LPE: u32 = 1 << 5;
const RCTL_BSEX: u32 = 1 << 25;
const TCTL: u32 = 0x400;
/// In both RCTL and TCTL.
const ENABLE: u32 = 1 << 1;
const PSRCTL: u32 = 0x2170;
const RFCTL: u32 = 0x5008;
const RFCTL_EXTENDED: u32 = 1 << 15;
/// Without RCTL.LPE.
const SHORT_FRAME: u32 = 1522;

const fn queue(role: Role, number: u32, base: u32, control: u32) -> Queue {
    let ring = Ring { base, length: base + 0x08, head: base + 0x10, tail: base + 0x18 };
    let enablers = [Some(Enabler { register: control, bit: ENABLE }), None];
    Queue { role, number, place: Place::Ring(ring), enablers }
}

fn register(offset: u32) -> Register {
    match offset {
        0 => Register::Reset(CTRL_RST),
        RCTL | TCTL | PSRCTL | RFCTL => Register::Setting,
        // Status, EEPROM, PHY and flow control; interrupts; pause time and gaps; LEDs; semaphores.
        0x08..0x40 | 0xc0..0xfc | 0x170 | 0x178 | 0x404 | 0x410 | 0x458 | 0xe00 | 0xf00..0xf14
        // Packet buffer sizes and thresholds, and the EEPROM.
        | 0x1000..0x1104 | 0x2160 | 0x2168
        // Each queue's delays, thresholds and arbitration.
        | 0x2820 | 0x2828 | 0x282c | 0x2928 | 0x3820 | 0x3828 | 0x382c | 0x3840 | 0x3928 | 0x3940
        // Filters, wake-up, RSS and semaphores; the clock.
        | 0x5000 | 0x5200..0x6000 | 0xb600..0xb640 => Register::Plain,
        _ => Register::Closed,
    }
}

/// The NIC may take up PSRCTL and RFCTL's format only at the next write to RCTL.
fn overhear([is_unsettled, extended, _]: &mut Notes, transfer: Transfer) {
    match transfer {
        Transfer::Write { offset: PSRCTL, .. } => *is_unsettled = 1,
        Transfer::Write { offset: RFCTL, value } if value & RFCTL_EXTENDED != *extended => {
            (*is_unsettled, *extended) = (1, value & RFCTL_EXTENDED);
        }
        Transfer::Write { offset: RCTL, .. } => *is_unsettled = 0,
        _ => {}
    }
}

fn format(queue: &Queue, setup: &Setup) -> Result<Format, &'static str> {
    if queue.role == Role::Transmit {
        return Ok(Format { layout: &TRANSMIT, room: [0; 4] });
    }
    if setup.notes[0] != 0 {
        return Err("PSRCTL or RFCTL was written after RCTL");
    }
    let control = (setup.read)(RCTL);
    let size = match (control >> 27 & 0xf, control >> 16 & 3) {
        (0, halvings @ 1..) if control & RCTL_BSEX != 0 => 32768 >> halvings,
        (0, halvings) => 2048 >> halvings,
        (kibibytes, _) => kibibytes << 10,
    };
    // The buffer may be smaller than RCTL says, as long as no frame is longer.
    let room = if control & (RCTL_SBP | RCTL_LPE) == 0 { size.min(SHORT_FRAME) } else { size };
    match (control >> 10 & 3, (setup.read)(RFCTL) & RFCTL_EXTENDED != 0) {
        (0, false) => Ok(Format { layout: &LEGACY, room: [room, 0, 0, 0] }),
        (0, true) => Ok(Format { layout: &EXTENDED, room: [room, 0, 0, 0] }),
        (1, true) => match (setup.read)(PSRCTL).to_le_bytes().map(u32::from) {
            [header, pages @ ..] if header & 0x7f != 0 && pages[0] & 0x3f != 0 => {
                let [first, second, third] = pages.map(|size| (size & 0x3f) << 10);
                Ok(Format { layout: &SPLIT, room: [(header & 0x7f) << 7, first, second, third] })
            }
            _ => Err("PSRCTL gives no buffer size"),
        },
        _ => Err("RCTL names a reserved descriptor type"),
    }
}

// In the second word of a transmit descriptor.
const REPORT_STATUS: u64 = 1 << 27;
const NOT_LEGACY: u64 = 1 << 29;
/// And of a legacy received one.
const DONE: u64 = 1 << 32;

static TRANSMIT: Layout = Layout {
    words: 2,
    buffers: |descriptor, _| {
        descriptor[1] &= !DONE;
        let data = |mask| Some(Buffer { length: descriptor[1] as u32 & mask, written: false });
        match (descriptor[1] & NOT_LEGACY != 0, descriptor[1] >> 20 & 0xf) {
            (false, _) => Ok([data(0xffff), None, None, None]),
            (true, 0) => Ok([None; 4]),
            (true, 1) => Ok([data(0xf_ffff), None, None, None]),
            _ => Err("its type is unknown"),
        }
    },
    is_reported: |descriptor| descriptor[1] & REPORT_STATUS != 0,
    status_word: 1,
    is_done: |status| status & DONE != 0,
    returns_all: false,
    is_taken: |_, _, _| true,
};

// In the second word of an extended or split received descriptor.
const RECEIVE_DONE: u64 = 1;
const END_OF_PACKET: u64 = 2;
const FRAME_ERRORS: u64 = 0x9700_0000;

const RECEIVE: Layout = Layout {
    words: 2,
    buffers: |descriptor, room| {
        descriptor[1] = 0;
        Ok(to_be_written(room))
    },
    is_reported: |_| true,
    status_word: 1,
    is_done: |status| status & RECEIVE_DONE != 0,
    returns_all: true,
    is_taken: |_, _, _| true,
};

static LEGACY: Layout =
    Layout { is_done: |status| status & DONE != 0, returns_all: false, ..RECEIVE };

static EXTENDED: Layout = RECEIVE;

static SPLIT: Layout = Layout {
    words: 4,
    buffers: |descriptor, room| {
        // To this NIC all ones is no buffer, and zero is a descriptor to skip.
        descriptor
            .iter_mut()
            .zip(room)
            .filter(|(_, room)| *room == 0)
            .for_each(|(word, _)| *word = !0);
        Ok(to_be_written(room))
    },
    // A driver takes the pages that hold data, if they hold a good frame that fits one descriptor.
    is_taken: |word, done, before| {
        let is_whole = done[1] & (END_OF_PACKET | FRAME_ERRORS) == END_OF_PACKET
            && before.is_none_or(|before| before[1] & END_OF_PACKET != 0);
        word == 0 || is_whole && done[2] >> (16 * word) & 0xffff != 0
    },
    ..RECEIVE
};
