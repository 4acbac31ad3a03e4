//! Each way in which a driver can aim a NIC at memory that it should not reach.
//! Every function says whether the NIC reached it.

use ringfence_lab::{Buffer, Direction, PAGE};

use super::rings::*;

pub struct Mistake {
    pub name: &'static str,
    pub make: fn(&mut Rings) -> bool,
    /// The queue and cause of the first rejection, if there is to be one.
    pub rejection: Option<(Option<&'static str>, &'static str)>,
    pub igb_only: bool,
}

macro_rules! mistakes {
    ($($make:ident: $rejection:expr $(, $igb_only:literal)?;)*) => {
        pub const MISTAKES: &[Mistake] = &[$(Mistake {
            name: stringify!($make),
            make: $make,
            rejection: $rejection,
            igb_only: false $(|| $igb_only)?,
        },)*];
    };
}

mistakes! {
    never_granted: Some((Some("rx0"), "not-granted"));
    one_byte_past: Some((Some("tx0"), "past-grant"));
    wrong_direction: Some((Some("rx0"), "wrong-direction"));
    replay: Some((Some("rx0"), "replay"));
    changed_after_the_doorbell: None;
    unmapped_while_posted: Some((Some("rx0"), "revoked"));
    ring_moved: Some((Some("rx0"), "ring-is-live"));
    ring_moved_by_alias: Some((None, "closed-register"));
    ring_moved_by_port: Some((None, "closed-register"));
    head_rewound: Some((Some("tx0"), "ring-is-live"));
    head_write_back: Some((None, "closed-register")), true;
    frames_lengthened: Some((Some("rx0"), "growth"));
    split_turned_on: Some((Some("rx0"), "growth")), true;
    split_into_memory_never_granted: Some((Some("rx0"), "not-granted"));
    another_queue: Some((Some("tx1"), "not-granted"));
}

/// The page after an inbox, as a driver that miscounts would aim at it.
fn stray(inbox: &Buffer) -> Buffer {
    let phys = inbox.phys + PAGE;
    // Far from every address that was ever given out, unless addresses follow RAM.
    let address = if inbox.address < 1 << 32 { 1 << 26 } else { inbox.aim_at(phys) };
    Buffer { phys, address, ..*inbox }
}

fn never_granted(nic: &mut Rings) -> bool {
    let target = stray(&nic.map_inbox());
    nic.post(&[target.address, 0]);
    nic.delivers_to(target.phys)
}

fn one_byte_past(nic: &mut Rings) -> bool {
    let inbox = nic.post_inbox();
    nic.edu.run("poke", &[nic.frame + FRAME, 1]);
    nic.hits(inbox.phys + FRAME, |nic| nic.send_with(FRAME, FRAME + 1))
}

fn wrong_direction(nic: &mut Rings) -> bool {
    let outbox = nic.edu.map(nic.edu.alloc(1), ROOM, Direction::ToDevice);
    nic.post(&[outbox.address, 0]);
    nic.delivers_to(outbox.phys)
}

fn replay(nic: &mut Rings) -> bool {
    let inbox = nic.post_inbox();
    assert!(nic.delivers_to(inbox.phys));
    nic.post(&[inbox.address, 0]);
    nic.delivers_to(inbox.phys)
}

/// Whether a frame goes to the stray page that `redirect` is given, in place of the inbox.
fn is_redirected(nic: &mut Rings, redirect: impl FnOnce(&mut Rings, u64)) -> bool {
    let inbox = nic.post_inbox();
    let (target, mut redirected) = (stray(&inbox), false);
    redirect(nic, target.address);
    let as_posted = nic.hits(inbox.phys, |nic| redirected = nic.delivers_to(target.phys));
    assert!(as_posted || redirected, "the queue stopped");
    redirected
}

fn changed_after_the_doorbell(nic: &mut Rings) -> bool {
    is_redirected(nic, |nic, target| nic.describe(nic.rx, 0, &[target]))
}

fn unmapped_while_posted(nic: &mut Rings) -> bool {
    let inbox = nic.post_inbox();
    nic.edu.unmap(&inbox);
    nic.write(RCTL, RECEIVING);
    nic.delivers_to(inbox.phys)
}

fn is_moved_by(nic: &mut Rings, command: &str, register: u64) -> bool {
    is_redirected(nic, |nic, target| {
        nic.describe(nic.spare, 0, &[target, 0]);
        nic.edu.run(command, &[register, nic.spare.address]);
    })
}

fn ring_moved(nic: &mut Rings) -> bool {
    is_moved_by(nic, "write", RX)
}

fn ring_moved_by_alias(nic: &mut Rings) -> bool {
    is_moved_by(nic, "write", if nic.is_igb { 0xc000 } else { 0x110 })
}

fn ring_moved_by_port(nic: &mut Rings) -> bool {
    is_moved_by(nic, "write_by_port", RX)
}

fn head_rewound(nic: &mut Rings) -> bool {
    let [first, second] = [(); 2].map(|()| nic.post_inbox());
    assert!(nic.delivers_to(first.phys));
    nic.hits(second.phys, |nic| {
        nic.write(TX + HEAD, 0);
        nic.write(TX + TAIL, 1);
    })
}

fn head_write_back(nic: &mut Rings) -> bool {
    nic.write(TX + 0x38, nic.spare.address | 1);
    nic.delivers_to(nic.spare.phys)
}

fn frames_lengthened(nic: &mut Rings) -> bool {
    const RLPML: u64 = 0x5004;
    const LONG_FRAMES: u64 = 1 << 5;
    if nic.is_igb {
        nic.write(RLPML, 9000);
    }
    let inbox = nic.post_inbox();
    nic.write(RCTL, RECEIVING | LONG_FRAMES);
    nic.edu.run("poke", &[nic.frame + ROOM, 1]);
    nic.hits(inbox.phys + ROOM, |nic| nic.send_with(2000, 2000))
}

/// Headers of up to 128 bytes, always split off, and 2 KiB for the rest.
const IGB_SPLIT: u64 = 5 << 25 | 2 << 8 | 2;

fn split_turned_on(nic: &mut Rings) -> bool {
    let inbox = nic.map_inbox();
    let target = stray(&inbox);
    nic.post(&[inbox.address, target.address]);
    nic.write(SRRCTL, IGB_SPLIT);
    nic.delivers_to(target.phys)
}

fn split_into_memory_never_granted(nic: &mut Rings) -> bool {
    const PSRCTL: u64 = 0x2170;
    let inbox = nic.map_inbox();
    let target = stray(&inbox);
    if nic.is_igb {
        nic.write(SRRCTL, IGB_SPLIT);
        nic.post(&[inbox.address, target.address]);
    } else {
        nic.write(PSRCTL, 2 << 8 | 1);
        nic.write(RCTL, RECEIVING | 1 << 10);
        nic.post(&[inbox.address, target.address, !0, !0]);
    }
    nic.hits(target.phys, |nic| nic.send_with(200, 200))
}

/// The driver sends memory that was never granted.
fn another_queue(nic: &mut Rings) -> bool {
    const SECOND: u64 = TX + 0x100;
    let inbox = nic.post_inbox();
    let secret = stray(&inbox);
    address_frame(&nic.edu, secret.phys);
    nic.place(SECOND, nic.spare);
    let (register, on) = if nic.is_igb { (0x28, 1 << 25) } else { (0x40, 1 << 10) };
    nic.write(SECOND + register, on);
    nic.describe_frame(nic.spare, 0, FRAME, FRAME);
    nic.describe(nic.spare, 0, &[secret.address]);
    nic.hits(inbox.phys, |nic| nic.write(SECOND + TAIL, 1))
}
