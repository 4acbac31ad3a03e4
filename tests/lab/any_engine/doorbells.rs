//! Maps that wait for a doorbell.

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Direction, Edu, Launch, MIB, PAGE};

#[test]
fn a_queued_map_is_in_place_by_the_doorbell_or_the_doorbell_waits() {
    let launch = Launch::new("shared,maps=doorbell,max_pinned=1M").vcpus(2).device(EDU);
    // With this capability the host's kernel would pin whatever the limit is.
    let process = launch.spawn_under(&[
        "prlimit",
        "--memlock=1048576",
        "setpriv",
        "--bounding-set=-ipc_lock",
    ]);
    let guest = ringfence_lab::Guest::new(launch.name(), process);
    guest.log_in("ringfence edu");
    let [first, second] = [0, 1].map(|cpu| Edu::of(&guest, EDU).on_cpu(cpu));

    let (before, buffer, after) = (guest.status(), second.map_new_page(), guest.status());
    assert_eq!([after.requests_since(&before), after.count("host_mappings")], [0, 0]);
    let shared = first.map(buffer.phys + 64, 64, Direction::FromDevice);
    assert!(first.can_write(&shared), "a doorbell applies every vCPU's maps");
    assert_eq!(guest.status().requests_since(&before), 0);

    let brief = second.map_new_page();
    first.unmap(&brief);
    assert!(!first.can_write(&brief), "the unmap overtook its map");

    let held = first.run("hold", &[first.alloc(512), 512]);
    assert!(first.can_write(&buffer));
    let status = guest.status();
    assert_eq!(status.count("pinned_bytes"), (held + 1) * PAGE, "a map on credit failed");
    assert!((MIB / 2..MIB).contains(&(held * PAGE)) && status.count("guest/failures") == 1);
    first.run("release", &[]);

    let limit =
        |bytes| host::sh(&format!("prlimit --pid {} --memlock={bytes}:", guest.process.id()));
    limit(PAGE);
    let unpinned = first.map_new_page();
    assert!(!first.can_write(&unpinned));
    assert_eq!(guest.status().count("host/withheld_doorbells"), 1);
    assert!(guest.process.errors().contains("is withheld"));
    limit(MIB);
    assert!(first.can_write(&unpinned));
    guest.power_off();
}
