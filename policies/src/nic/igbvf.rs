//! A virtual function of Intel's 82576.

use super::igb::{CTRL_RST, format_for, queue, queue_register};
use super::profile::*;

pub static PROFILE: Profile = Profile {
    name: "igbvf",
    vendor: 0x8086,
    devices: &[0x10ca],
    orders_maps: true,
    recycles_receive_pages: false,
    // Interrupts.
    direct_pages: &[0x1000],
    rearming: &[],
    queues: &QUEUES,
    register,
    format: |queue, setup| {
        let [longest_frame, ..] = setup.notes;
        format_for(queue, setup, if longest_frame == UNKNOWN { u32::MAX } else { longest_frame })
    },
    overhear,
};

static QUEUES: [Queue; 4] = [
    queue(Role::Receive, 0, None),
    queue(Role::Transmit, 0, None),
    queue(Role::Receive, 1, None),
    queue(Role::Transmit, 1, None),
];

// The mailbox to the physical function's driver.
const MESSAGE: u32 = 0x800;
const ARGUMENT: u32 = 0x804;
const MAILBOX: u32 = 0xc40;
const MAILBOX_REQUEST: u32 = 1;
const SET_LONGEST_FRAME: u32 = 5;
const ACKNOWLEDGED: u32 = 1 << 31;

const UNKNOWN: u32 = 0;

fn register(offset: u32) -> Register {
    match offset {
        0 => Register::Reset(CTRL_RST),
        MESSAGE | ARGUMENT | MAILBOX => Register::Setting,
        0x808..0x840 | 0xf0c => Register::Plain,
        _ => queue_register(&QUEUES, offset),
    }
}

/// The physical function holds the limit on frames. It is known from the moment that its driver
/// acknowledges a request, and taken as the largest value that any open request could have carried.
fn overhear([longest_frame, asked, is_asking]: &mut Notes, transfer: Transfer) {
    let is_about_frames = |message: u32| message & 0xffff == SET_LONGEST_FRAME;
    match transfer {
        Transfer::Write { offset: MESSAGE, value } if is_about_frames(value) => {
            (*longest_frame, *is_asking) = (UNKNOWN, 1);
            *asked = if value & ACKNOWLEDGED == 0 { *asked } else { u32::MAX };
        }
        _ if *is_asking == 0 => {}
        Transfer::Write { offset: ARGUMENT, value } => *asked = value.max(*asked),
        Transfer::Write { offset: MAILBOX, value } if value & MAILBOX_REQUEST != 0 => {
            *asked = if *asked == UNKNOWN { u32::MAX } else { *asked };
        }
        Transfer::Read { offset: MESSAGE, value }
            if is_about_frames(value) && value & ACKNOWLEDGED != 0 =>
        {
            (*longest_frame, *asked, *is_asking) = (*asked, UNKNOWN, 0);
        }
        _ => {}
    }
}

#[test]
fn only_the_physical_functions_answer_lowers_the_room() {
    let room_after = |message, reply| {
        let mut notes = Notes::default();
        for (offset, value) in [(MESSAGE, message), (ARGUMENT, 1522), (MAILBOX, MAILBOX_REQUEST)] {
            overhear(&mut notes, Transfer::Write { offset, value });
        }
        overhear(&mut notes, Transfer::Read { offset: MESSAGE, value: reply });
        let one_buffer_of_2k = |_| 1 << 25 | 2;
        (PROFILE.format)(&QUEUES[0], &Setup { read: &one_buffer_of_2k, notes }).unwrap().room[0]
    };
    let (request, answer) = (SET_LONGEST_FRAME, SET_LONGEST_FRAME | ACKNOWLEDGED);
    assert_eq!(room_after(request, answer), 1522);
    assert_eq!([room_after(request, request), room_after(answer, answer)], [2048; 2]);
}
