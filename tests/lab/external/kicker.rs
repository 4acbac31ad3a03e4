//! The vhost-user device through which a guest's requests go round cloud-hypervisor.

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Edu, Guest, Launch};

const DRIVER: &str = "/sys/bus/virtio/drivers/ringfence_kicker";

/// How often the kicker's thread has been woken.
fn kicks(guest: &Guest) -> u64 {
    let thread = format!("$(grep -lx kicker /proc/{}/task/*/comm)", guest.status().count("pid"));
    let count = format!("awk '/^voluntary/ {{ print $2 }}' $(dirname {thread})/status");
    host::sh(&count).parse().unwrap()
}

/// Returns whether each vCPU's requests woke the kicker's thread.
fn map_and_unmap(guest: &Guest) -> [bool; 2] {
    [0, 1].map(|cpu| {
        let (edu, before) = (Edu::of(guest, EDU).on_cpu(cpu), kicks(guest));
        // After a slow answer, up to 4,096 requests go the other way.
        for _ in 0..33 {
            assert_eq!(edu.run("hold", &[edu.alloc(64), 64]), 64);
            edu.run("release", &[]);
            if kicks(guest) > before {
                break;
            }
        }
        let buffer = edu.map_new_page();
        assert!(edu.can_write(&buffer));
        edu.unmap(&buffer);
        assert!(!edu.can_write(&buffer));
        kicks(guest) > before
    })
}

#[test]
fn requests_take_it_at_each_boot_and_do_without_it() {
    let launch = Launch::new("single-use,maps=immediate").set("--engine", "cloud-hypervisor");
    let guest = launch.vcpus(2).device(EDU).boot("ringfence edu");
    assert_eq!(map_and_unmap(&guest), [true; 2]);
    let flags = format!(
        "awk '/memfd:/ {{ ram = 1 }} /^VmFlags/ {{ if (ram) print; ram = 0 }}' /proc/{}/smaps",
        guest.status().count("pid")
    );
    let flags = host::sh(&flags);
    assert!(
        !flags.is_empty() && flags.lines().all(|it| it.contains(" dd")),
        "a core dump would have RAM: {flags}"
    );
    let device = guest.sh(&format!("basename {DRIVER}/virtio*"));
    guest.sh(&format!("echo {device} >{DRIVER}/unbind"));
    assert_eq!(map_and_unmap(&guest), [false; 2]);
    guest.sh(&format!("echo {device} >{DRIVER}/bind"));
    assert_eq!(map_and_unmap(&guest), [true; 2]);

    guest.process.send("reboot -f");
    guest.log_in("ringfence edu");
    assert_eq!(map_and_unmap(&guest), [true; 2]);
    guest.power_off();
}
