//! QEMU's edu device. It is no NIC, but a test can make it misbehave.

use super::profile::*;

pub static PROFILE: Profile = Profile {
    name: "edu",
    vendor: 0x1234,
    devices: &[0x11e8],
    orders_maps: false,
    recycles_receive_pages: false,
    direct_pages: &[],
    rearming: &[],
    queues: &[Queue {
        role: Role::Copy,
        number: 0,
        place: Place::Registers { first: 0x80, doorbell: 0x98 },
        enablers: [None; 2],
    }],
    register: |offset| if offset < 0x80 { Register::Plain } else { Register::Closed },
    format: |_, _| Ok(Format { layout: &TRANSFER, room: [0; 4] }),
    overhear: |_, _| {},
};

const RUN: u64 = 1;
const TO_RAM: u64 = 2;

/// The source, the target, the count and the command. One end is in the device's own memory.
static TRANSFER: Layout = Layout {
    words: 4,
    buffers: |&mut [_, _, count, command], _| {
        let length = count.try_into().map_err(|_| "its count is over 4 GiB")?;
        let written = command & TO_RAM != 0;
        let mut buffers = [None; 4];
        buffers[usize::from(written)] = Some(Buffer { length, written });
        Ok(buffers)
    },
    is_reported: |_| true,
    status_word: 3,
    is_done: |command| command & RUN == 0,
    returns_all: false,
    is_taken: |_, _, _| true,
};
