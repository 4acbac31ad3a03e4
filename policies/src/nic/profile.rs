//! What a NIC profile says. Offsets are into BAR 0.

use std::fmt;

pub struct Profile {
    /// Linux's name for its driver.
    pub name: &'static str,
    pub vendor: u16,
    pub devices: &'static [u16],
    /// Whether `maps=auto` orders its maps by doorbell.
    pub orders_maps: bool,
    /// Whether its driver posts a receive page again and again, so that few doorbells have a map.
    pub recycles_receive_pages: bool,
    /// Pages in which no register can aim DMA. The guest reaches them without an exit.
    pub direct_pages: &'static [u32],
    /// Writes to other pages with which a driver ends each interrupt: a plain register, and its value.
    pub rearming: &'static [(u32, u32)],
    pub queues: &'static [Queue],
    /// The allow-list, for every register that no queue names.
    pub register: fn(offset: u32) -> Register,
    /// How the NIC would read a queue's descriptors now, or why that cannot be checked.
    pub format: fn(&Queue, &Setup) -> Result<Format, &'static str>,
    /// Follows settings that no register shows. It sees each write to a setting, and each read.
    pub overhear: fn(&mut Notes, Transfer),
}

/// What becomes of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    /// A write reaches the NIC.
    Plain,
    /// A write reaches the NIC, unless it would let the NIC overrun a buffer that is posted.
    Setting,
    /// A write reaches the NIC, and with one of these bits it ends every queue.
    Reset(u32),
    /// A write aims DMA unless it is zero.
    Zero,
    Closed,
}

/// A profile's own memory. It is zero after a reset.
pub type Notes = [u32; 3];

#[derive(Clone, Copy)]
pub enum Transfer {
    Read { offset: u32, value: u32 },
    Write { offset: u32, value: u32 },
}

pub struct Setup<'a> {
    pub read: &'a dyn Fn(u32) -> u32,
    pub notes: Notes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Transmit,
    Receive,
    Copy,
}

#[derive(Clone, Copy)]
pub struct Queue {
    pub role: Role,
    pub number: u32,
    pub place: Place,
    /// The queue runs while all are on. Turning the first one off stops it.
    pub enablers: [Option<Enabler>; 2],
}

impl Queue {
    pub fn doorbell(&self) -> u32 {
        match self.place {
            Place::Ring(ring) => ring.tail,
            Place::Registers { doorbell, .. } => doorbell,
        }
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let role = match self.role {
            Role::Transmit => "tx",
            Role::Receive => "rx",
            Role::Copy => "copy",
        };
        write!(out, "{role}{}", self.number)
    }
}

#[derive(Clone, Copy)]
pub struct Enabler {
    pub register: u32,
    pub bit: u32,
}

/// Where a queue's descriptors are.
#[derive(Clone, Copy)]
pub enum Place {
    Ring(Ring),
    /// A ring of one: 64-bit registers from `first` on, of which the last starts the transfer.
    Registers {
        first: u32,
        doorbell: u32,
    },
}

/// The registers of a ring in memory. Its length counts bytes; head and tail count [`Ring::STEP`]s.
#[derive(Clone, Copy)]
pub struct Ring {
    /// The low half. The high half follows.
    pub base: u32,
    pub length: u32,
    pub head: u32,
    pub tail: u32,
}

impl Ring {
    pub const STEP: u32 = 16;
}

/// As 64-bit words. A format uses the first [`Layout::words`].
pub type Descriptor = [u64; 4];

/// For each word of a descriptor, the buffer that it is the address of.
pub type Buffers = [Option<Buffer>; 4];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub length: u32,
    /// Whether the NIC writes it. If not, it reads it.
    pub written: bool,
}

#[derive(Clone, Copy)]
pub struct Format {
    pub layout: &'static Layout,
    /// For each word, the most that the NIC can write to a buffer whose length no descriptor gives.
    pub room: [u32; 4],
}

impl Format {
    /// Whether descriptors that were checked for this format are still safe in the other.
    pub fn covers(&self, other: &Self) -> bool {
        std::ptr::eq(self.layout, other.layout)
            && self.room.iter().zip(other.room).all(|(own, other)| *own >= other)
    }
}

pub struct Layout {
    pub words: usize,
    /// Names the buffers, and clears whatever else could pass for an address or a completion.
    pub buffers: fn(&mut Descriptor, room: [u32; 4]) -> Result<Buffers, &'static str>,
    /// Whether the NIC will mark it done. If not, it is done when a later one is.
    pub is_reported: fn(&Descriptor) -> bool,
    /// The word that says so, which is read first and copied back last.
    pub status_word: usize,
    pub is_done: fn(status: u64) -> bool,
    /// Whether the driver wants every word of a completion, or only its status.
    pub returns_all: bool,
    /// Whether the driver now takes the buffer of this word. If not, it may post it again.
    pub is_taken: fn(word: usize, done: &Descriptor, done_before: Option<&Descriptor>) -> bool,
}

/// A buffer for each word that has room.
pub(super) fn to_be_written(room: [u32; 4]) -> Buffers {
    room.map(|length| (length > 0).then_some(Buffer { length, written: true }))
}
