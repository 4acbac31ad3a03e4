//! The writes that KVM's log misses arrive too.

use ringfence_lab::host::{self, EDU, SECOND_EDU};
use ringfence_lab::{Direction, Edu, Fate, Frame, Guest, Launch, MIB, PAGE, Wire};

use super::super::{DISK, prepare_host};

const CANARY: u64 = 0x5a5a_5a5a;
const ROUNDS: u64 = 3;

/// In each round of the copy, the device clears a word of a buffer that stays mapped and of one that does not,
/// and the disk fills a buffer. No vCPU writes those pages meanwhile. Returns the guest, and how many of
/// these writes it lacks.
fn migrate_under_writes(
    mut guest: Guest,
    [from, to]: [&str; 2],
    loses_our_additions: bool,
) -> (Guest, [usize; 3]) {
    let edu = Edu::of(&guest, from);
    let pages = edu.alloc(2 * ROUNDS);
    let (kept, brief) = (|round| pages + round * PAGE, |round| pages + (ROUNDS + round) * PAGE);
    (0..2 * ROUNDS).for_each(|page| _ = edu.run("poke", &[pages + page * PAGE, CANARY]));
    let buffers =
        Vec::from_iter((0..ROUNDS).map(|round| edu.map(kept(round), PAGE, Direction::FromDevice)));
    host::sh(&format!("head -c 4M /dev/urandom | dd of={DISK} conv=notrunc status=none"));
    let sum = host::sh(&format!("tail -c {} {DISK} | md5sum", MIB - PAGE));
    // dd has the disk fill its one buffer again whenever the pipe has taken all of that.
    guest.sh("rm -f /tmp/pipe; mkfifo /tmp/pipe; (dd if=/dev/vda bs=1M iflag=direct >/tmp/pipe 2>&- &); exec 7</tmp/pipe");
    let take = |pages: u64| format!("dd bs=4K count={pages} iflag=fullblock <&7 2>/dev/null");
    guest.sh(&format!("{} >/dev/null", take(1)));

    let (mut round, awaiting) = (0, Launch::only_a_name().device(to).await_guest());
    let mut echoes = 0;
    let judge = |frame: &Frame| {
        echoes += u64::from(frame.name() == "echo");
        // The source waits for every other echo, which comes back once a round has arrived.
        while frame.name() == "echo" && echoes % 2 == 0 && round < ROUNDS.min(echoes) {
            edu.run("zero", &[buffers[round as usize].address]);
            edu.receive(brief(round), PAGE, Direction::FromDevice, 0);
            guest.sh(&format!("{} >/dev/null", take(MIB / PAGE)));
            round += 1;
        }
        if loses_our_additions && frame.name() == "unlogged-pages" {
            Fate::Lose
        } else {
            Fate::Pass
        }
    };
    let (code, report) =
        Wire::to(&awaiting.socket, judge, || guest.try_migrate(Wire::SOCKET, " --max-outage 5min"));
    assert!(code == 0 && round == ROUNDS, "{report}");
    assert_eq!(guest.process.wait(), Some(0));

    let guest = awaiting.guest;
    let edu = Edu::of(&guest, to);
    let lacking = |page: &dyn Fn(u64) -> u64| {
        (0..ROUNDS).filter(|it| edu.run("peek", &[page(*it)]) != 0).count()
    };
    let of_disk = usize::from(guest.sh("md5sum <&7") != sum);
    let lacking = [lacking(&kept), lacking(&brief), of_disk];
    buffers.iter().for_each(|buffer| edu.unmap(buffer));
    (guest, lacking)
}

#[test]
fn what_a_device_and_a_disk_write_during_the_copy_arrives_only_through_our_additions() {
    let _host = prepare_host();
    let launch = Launch::new("single-use").set("--memory", "size=256M").device(EDU);
    let mut guest = launch.with("--disk", &format!("path={DISK}")).boot("ringfence virtio_blk");
    guest.sh("modprobe edu parks=1");
    let mut devices = [EDU, SECOND_EDU];
    for policy in ["single-use", "shared,invalidation=deferred", "persistent", "bounce"] {
        guest.switch_to(policy);
        let (moved, lacking) = migrate_under_writes(guest, devices, false);
        assert_eq!(lacking, [0; 3], "{policy}");
        (guest, devices) = (moved, [devices[1], devices[0]]);
    }
    let (_corrupt, lacking) = migrate_under_writes(guest, devices, true);
    assert_eq!(lacking, [ROUNDS as usize, ROUNDS as usize, 1]);
}
