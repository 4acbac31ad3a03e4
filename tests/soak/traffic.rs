//! A guest's endless transfers of fresh random bytes, to the peer and back, each compared with what was sent.

use ringfence_lab::Guest;

pub const TRANSFER_BYTES: u64 = 300_000;

/// The verdicts so far, since the guest's boot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tally {
    pub whole: u64,
    /// The connection failed, and what came until then was right.
    pub cut: u64,
    pub corrupt: u64,
}

/// Each verdict adds a byte to its file. `cmp` prints a difference, and only complains of an early end.
const JUDGE: &str = "judge() { if cmp $1 $2 >$2.cmp 2>/dev/null; then echo >>$3whole; \
    elif [ -s $2.cmp ]; then echo >>$3corrupt; else echo >>$3cut; sleep 0.3; fi; }";

pub fn prepare(guest: &Guest) {
    // QEMU's NICs drop a packet if one of its buffers spans host pages that are not adjacent.
    guest.sh(
        "echo 1 >/proc/sys/net/core/high_order_alloc_disable; cd /tmp; touch whole cut corrupt",
    );
    guest.sh(JUDGE);
}

pub fn start(guest: &Guest) {
    let transfer = format!(
        "head -c {TRANSFER_BYTES} /dev/urandom >out; socat -b 65536 -t 120 - TCP:10.0.0.1:7 <out >in 2>/dev/null"
    );
    guest.sh(&format!(
        ": >going; ({{ while [ -e going ]; do {transfer}; judge out in; done; : >gone; }} &)"
    ));
}

pub fn stop(guest: &Guest) {
    guest.sh("rm going; until rm gone 2>/dev/null; do sleep 0.2; done");
}

pub fn tally(guest: &Guest) -> Tally {
    let sizes = guest.sh("stat -c %s whole cut corrupt");
    let sizes: Vec<_> = sizes.lines().map(|size| size.parse().unwrap()).collect();
    Tally { whole: sizes[0], cut: sizes[1], corrupt: sizes[2] }
}

/// The control: the judge can fail a transfer.
pub fn assert_a_wrong_byte_counts(guest: &Guest) {
    guest.sh(
        "seq 9999 >right; sed s/^5000/5001/ right >wrong; judge right wrong test-; rm test-corrupt",
    );
}
