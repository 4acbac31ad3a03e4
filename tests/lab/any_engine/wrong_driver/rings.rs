//! Just enough of a driver for igb and e1000e to send a frame to itself.

use ringfence_lab::{Buffer, Direction, Edu, PAGE, wait_until};

pub const RESET: u64 = 1 << 26;
pub const RCTL: u64 = 0x100;
const TCTL: u64 = 0x400;
/// On, looped back, and without checksums on the end.
pub const RECEIVING: u64 = 1 << 1 | 1 << 6 | 1 << 26;
/// The first queues' blocks of registers, and offsets in a block.
pub const RX: u64 = 0x2800;
pub const TX: u64 = 0x3800;
pub const HEAD: u64 = 0x10;
pub const TAIL: u64 = 0x18;
pub const SRRCTL: u64 = RX + 0xc;
/// The NIC's address. It takes no other, so that no frame of the peer fills a buffer.
const MAC: u64 = 0x9900_0000_0002;
pub const FRAME: u64 = 64;
/// Enough for any frame that is not long.
pub const ROOM: u64 = 1536;

/// A page of coherent memory.
#[derive(Clone, Copy)]
pub struct Ring {
    pub address: u64,
    pub phys: u64,
}

pub struct Rings<'a> {
    pub edu: Edu<'a>,
    pub is_igb: bool,
    pub rx: Ring,
    pub tx: Ring,
    pub spare: Ring,
    /// A frame to itself starts here.
    pub frame: u64,
    sent: u64,
    posted: u64,
}

pub fn address_frame(edu: &Edu, phys: u64) {
    edu.run("poke", &[phys, MAC]);
    edu.run("poke", &[phys + 8, 0xb588 << 32]);
}

impl<'a> Rings<'a> {
    pub fn new(edu: Edu<'a>, is_igb: bool) -> Self {
        let ring =
            || Ring { address: edu.run("coherent", &[]), phys: edu.run("coherent_phys", &[]) };
        let (rx, tx, spare, frame) = (ring(), ring(), ring(), edu.alloc(1));
        address_frame(&edu, frame);
        edu.run("write", &[0, RESET]);
        // Through MDIC, the PHY is told to negotiate. Without a link nothing is received.
        edu.run("write", &[0x20, 1 << 26 | 1 << 21 | 0x1200]);
        wait_until("the link is up", || edu.run("read", &[0x08]) & 2 != 0);
        edu.run("write", &[0x5400, MAC & 0xffff_ffff]);
        edu.run("write", &[0x5404, MAC >> 32 | 1 << 31]);
        Self { edu, is_igb, rx, tx, spare, frame, sent: 0, posted: 0 }
    }

    pub fn write(&self, register: u64, value: u64) {
        self.edu.run("write", &[register, value]);
    }

    /// Turns the NIC off, and sets up its first queues anew.
    pub fn restart(&mut self) {
        (self.sent, self.posted) = (0, 0);
        self.write(RCTL, 0);
        self.write(TCTL, 0);
        self.place(RX, self.rx);
        self.place(TX, self.tx);
        if self.is_igb {
            // One buffer of 2 KiB for each descriptor, the queue on, and no head write-back.
            self.write(SRRCTL, 1 << 25 | 2);
            self.write(RX + 0x28, 1 << 25);
            self.write(TX + 0x38, 0);
        } else {
            // Extended descriptors.
            self.write(0x5008, 1 << 15);
        }
        self.write(RCTL, RECEIVING);
        self.write(TCTL, 1 << 1);
    }

    pub fn place(&self, block: u64, ring: Ring) {
        assert!(ring.address < 1 << 32);
        self.write(block, ring.address);
        self.write(block + 8, PAGE);
        self.write(block + HEAD, 0);
        self.write(block + TAIL, 0);
    }

    pub fn describe(&self, ring: Ring, slot: u64, words: &[u64]) {
        for (index, word) in (0..).zip(words) {
            self.edu.run("poke", &[ring.phys + 16 * slot + 8 * index, *word]);
        }
    }

    pub fn map_inbox(&self) -> Buffer {
        self.edu.map(self.edu.alloc(2), ROOM, Direction::FromDevice)
    }

    /// Gives the NIC a receive descriptor.
    pub fn post(&mut self, words: &[u64]) {
        self.describe(self.rx, self.posted, words);
        self.posted += words.len() as u64 / 2;
        self.write(RX + TAIL, self.posted);
        // As on a real bus, only a read shows that a write has arrived.
        self.edu.run("read", &[RX + TAIL]);
    }

    pub fn post_inbox(&mut self) -> Buffer {
        let inbox = self.map_inbox();
        self.post(&[inbox.address, 0]);
        inbox
    }

    /// A descriptor for `length` bytes of the frame, of which `granted` are mapped.
    pub fn describe_frame(&self, ring: Ring, slot: u64, granted: u64, length: u64) {
        const WHOLE_AND_REPORTED: u64 = 0x0b00_0000;
        let frame = self.edu.map(self.frame, granted, Direction::ToDevice);
        self.describe(ring, slot, &[frame.address, length | WHOLE_AND_REPORTED]);
    }

    /// The emulated NICs deliver it before this returns.
    pub fn send_with(&mut self, granted: u64, length: u64) {
        self.describe_frame(self.tx, self.sent, granted, length);
        self.sent += 1;
        self.write(TX + TAIL, self.sent);
    }

    pub fn send(&mut self) {
        self.send_with(FRAME, FRAME);
    }

    /// Whether the word at `phys` is changed by what happens meanwhile.
    pub fn hits(&mut self, phys: u64, meanwhile: impl FnOnce(&mut Self)) -> bool {
        self.edu.clone().changes(phys, || meanwhile(self))
    }

    /// Whether a frame that is sent now arrives at `phys`.
    pub fn delivers_to(&mut self, phys: u64) -> bool {
        self.hits(phys, Self::send)
    }
}
