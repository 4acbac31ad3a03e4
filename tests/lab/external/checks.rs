//! No way to cloud-hypervisor goes round the checks of `ringfence run`.

use std::process::Command;

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Edu, Launch, Process};

use crate::bad_input::assert_refused;
use crate::preparing::check;

pub fn mounted_disk() -> host::Changed {
    host::change(
        "modprobe loop; mke2fs -q -F -t ext4 /tmp/mounted.img 8M; losetup /dev/loop0 /tmp/mounted.img; mount /dev/loop0 /mnt",
        "umount /mnt; losetup -d /dev/loop0",
    )
}

fn with_engine_flags(flags: &[&str]) -> Launch {
    std::fs::write("/tmp/flags.toml", format!("version = 1\nengine_flags = {flags:?}\n")).unwrap();
    Launch::by_default().set("--engine", "cloud-hypervisor").set("--config", "/tmp/flags.toml")
}

#[test]
fn engine_flags_are_checked_and_their_device_is_protected() {
    let _mounted = mounted_disk();
    for flags in [&["--disk", "path=/dev/loop0"][..], &["--disk=path=/dev/loop0"]] {
        assert_refused(&with_engine_flags(flags), &[], ["the host has it mounted", "free it"]);
    }
    assert_refused(&with_engine_flags(&["--pmem", "file=/tmp/mounted.img"]), &[], ["loop0", ""]);

    let launch = with_engine_flags(&["--device", &format!("path={}", host::sysfs(EDU))]);
    let guest = launch.set("--api-socket", "path=/tmp/flags.sock").boot("ringfence edu");
    let edu = Edu::of(&guest, EDU);
    let (buffer, other) = (edu.map_new_page(), edu.alloc(1));
    assert!(!edu.write_lands(buffer.aim_at(other), other) && edu.can_write(&buffer));
    guest.power_off();
}

#[test]
fn a_cpu_whose_stale_data_would_go_unmitigated_is_refused_unless_the_host_allows_it() {
    let file = "/sys/devices/system/cpu/vulnerabilities/mmio_stale_data";
    let _disguised = host::change(
        &format!(
            "echo 'Mitigation: Clear CPU buffers' >/tmp/stale; mount --bind /tmp/stale {file}"
        ),
        &format!("umount {file}"),
    );
    let launch = Launch::for_disks().set("--engine", "cloud-hypervisor").device(EDU);
    assert_refused(&launch, &[], ["MMIO Stale Data", "allow_mmio_stale_data"]);
    let mut server =
        Process::spawn(Command::new("ringfence").args(["serve", "--name", "t1", "--device", EDU]));
    assert!(server.wait() == Some(1) && server.errors().contains("MMIO Stale Data"));
    assert!(check(&host::ringfence("host check").1, "MMIO Stale Data").contains("embedded engine"));

    host::sh("{ cat /lab/host.toml; echo 'allow_mmio_stale_data = true'; } >/tmp/stale.toml");
    launch.boot_under(&["env", "RINGFENCE_HOST_CONFIG=/tmp/stale.toml"], "").power_off();
}
