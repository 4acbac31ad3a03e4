//! The unit pair in `ci/packaging`, under a real systemd in a container of the emulated host.

use std::process::Command;

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Process, wait_until};

#[test]
fn each_unit_ends_with_the_other() {
    let Some(_) = host::external("CLOUD_HYPERVISOR") else { return };
    let settings = format!(
        "SERVE_FLAGS=--policy direct-map --device path={}\n\
         VMM_FLAGS=--kernel /boot/vmlinux --initramfs /lab/guest.cpio --memory size=256M,shared=on --console off\n\
         PATH=/lab/bin:/lab/external\n",
        host::sysfs(EDU)
    );
    std::fs::write("/tmp/t1.env", settings).unwrap();
    let boot = "mount -t tmpfs etc /etc; mount -t tmpfs run /run
        mkdir -p /etc/ringfence/serve /etc/systemd/system
        cp /tmp/t1.env /etc/ringfence/serve; cp /lab/*.service /etc/systemd/system
        cd /etc/systemd/system; echo '[Unit]' | tee sysinit.target basic.target >default.target
        container=lab exec /usr/lib/systemd/systemd";
    let namespaces =
        ["--pid", "--fork", "--kill-child", "--mount-proc", "--cgroup", "sh", "-ec", boot];
    let container = Process::spawn(Command::new("unshare").args(namespaces));
    let systemctl = |words: &str| {
        let enter = format!("nsenter --all --root -t $(pgrep -P {})", container.id());
        host::sh(&format!("{enter} systemctl {words} 2>&1 || true"))
    };
    wait_until("systemd runs", || systemctl("is-active default.target") == "active");

    for victim in ["ringfence", "cloud-hyperviso"] {
        assert_eq!(systemctl("start ringfence-vmm@t1"), "");
        wait_until("the VMM's RAM is pinned", || host::pinned_kib() == 256 << 10);
        host::sh(&format!("pkill -KILL -x {victim}"));
        super::fleet::assert_all_is_released(EDU);
    }
}
