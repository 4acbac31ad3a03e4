//! `recycle`: pages that a NIC keeps, and what must never be in them.

mod pages;
mod secrets;

use std::sync::atomic::{AtomicU32, Ordering};

use ringfence_lab::host::IGB;
use ringfence_lab::{Guest, MIB, Reach};

const PATIENT: &str = "recycle,idle=60min";
/// Eight bytes each, so that every word of a stream is one, in some rotation.
const CLEAR: &str = "InClear!";
const SECRET: &str = "ASecret?";
/// Copies are at lower addresses than this, and socket pages at higher ones.
const FIRST_WINDOW: u64 = 4 << 30;

/// One TCP connection, to which a test can write at any time.
struct Sender<'a> {
    guest: &'a Guest,
    fifo: String,
}

impl<'a> Sender<'a> {
    /// `through` is a command that runs the sender, such as in a namespace.
    fn connect(guest: &'a Guest, through: &str, to: &str) -> Self {
        let fifo = guest.sh("mktemp -u");
        // A pipe gives at most 64 KiB at a time.
        guest.sh(&format!(
            "mkfifo {fifo}; ({through} socat -u -b 65536 OPEN:{fifo},rdwr TCP:{to},retry=50,interval=0.2 &)"
        ));
        Self { guest, fifo }
    }

    /// Returns when the other end has all of it.
    fn send(&self, text: &str, mib: u64) {
        let Self { guest, fifo } = self;
        let file = format!("/tmp/{}", text.trim_end_matches(['!', '?']));
        guest.sh(&format!(
            "[ -e {file} ] || awk 'BEGIN {{ for (t = \"{text}\"; length(t) < {MIB};) t = t t; printf t }}' >{file}"
        ));
        guest.sh(&format!(
            "for n in $(seq {mib}); do dd if={file} bs=64K 2>/dev/null; done >{fifo}"
        ));
        let has_queue =
            "cat /proc/[0-9]*/net/tcp 2>/dev/null | grep -qE ' 01 0*[1-9A-F][0-9A-F]*:'";
        guest.sh(&format!("sleep 0.3; while {has_queue}; do sleep 0.1; done"));
    }

    /// The part of that stream that the frontend has copied.
    fn copied_part(&self, text: &str, mib: u64) -> f64 {
        let before = self.guest.status();
        self.send(text, mib);
        self.guest.status().since(&before, "guest/bytes_copied") as f64 / (mib * MIB) as f64
    }

    /// Sends a new text, which then has to be in a socket page of igb's.
    #[track_caller]
    fn assert_comes_to_send_in_place(&self) {
        static TEXTS: AtomicU32 = AtomicU32::new(0);
        let text = format!("Sent{:04}", TEXTS.fetch_add(1, Ordering::Relaxed));
        self.send(&text, 2);
        assert!(Reach::of(IGB).with(&text).iter().any(|it| it.address >= FIRST_WINDOW));
    }
}
