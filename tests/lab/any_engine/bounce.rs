//! The pools of `bounce`.

use ringfence_lab::host::EDU;
use ringfence_lab::{Buffer, Direction, Edu, Launch, PAGE, wait_until};

#[test]
fn pools_are_per_vcpu_keep_nothing_of_earlier_buffers_and_grow_to_a_cap_and_shrink() {
    const CAP: u64 = 128;
    const CHUNK: u64 = 16 * PAGE;
    let launch = Launch::new(&format!("bounce,cap={CAP},idle=1s"));
    let guest = launch.vcpus(2).device(EDU).boot("ringfence edu");
    let [first, second] = [0, 1].map(|cpu| Edu::of(&guest, EDU).on_cpu(cpu));
    // These keep a chunk of each vCPU in use.
    let kept = [&first, &second].map(Edu::map_new_page);
    assert_ne!(kept[0].address / CHUNK, kept[1].address / CHUNK);

    let (phys, before) = (first.alloc(2), guest.status());
    let earlier = first.map(phys, PAGE, Direction::FromDevice);
    second.unmap(&earlier);
    first.run("zero", &[earlier.address]);
    let mut later = Buffer { address: 0, ..earlier };
    let changed = first.changes(phys + PAGE, || {
        later = first.map(phys + PAGE, PAGE, Direction::FromDevice);
        first.unmap(&later);
    });
    assert_eq!(later.address, earlier.address, "the slot is back in its own vCPU's pool");
    assert!(!changed, "a late write to the slot reached its next buffer");
    assert_eq!(guest.status().since(&before, "host/exits"), 0);

    assert_eq!(first.run("hold", &[first.alloc(2 * CAP), 2 * CAP]), CAP - 16 - 1);
    let status = guest.status();
    assert_eq!([status.count("pinned_bytes"), status.count("guest/failures")], [CAP * PAGE, 1]);
    first.run("release", &[]);
    wait_until("the pools have shrunk", || guest.status().count("pinned_bytes") == 2 * CHUNK);
    assert!(first.changes(phys, || _ = first.receive(phys, PAGE, Direction::FromDevice, 0)));
    guest.power_off();
}
