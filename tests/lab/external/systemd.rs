//! The unit pair in `ci/packaging`, under a real systemd in a container of the emulated host.

use std::process::Command;

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{CMDLINE, Process, wait_until};

pub struct Container(Process);

impl Container {
    /// The file from which the units of `t1` take their flags.
    pub fn settings(device: &str) -> String {
        format!(
            "SERVE_FLAGS=--stop-timeout 150s --policy direct-map --device path={}\n\
         VMM_FLAGS=--kernel /boot/vmlinux --initramfs /lab/disk-root.cpio --memory size=256M,shared=on --console off \
         --disk path=/tmp/unit.img --serial file=/tmp/unit.log --cmdline \"{CMDLINE} obey_button=1\"\n\
         PATH=/lab/bin:/lab/external:/usr/bin\nRINGFENCE_HOST_CONFIG=/lab/host.toml\n",
            host::sysfs(device)
        )
    }

    pub fn boot(settings: &str) -> Self {
        host::sh("truncate -s 1M /tmp/unit.img; chmod 666 /tmp/unit.img");
        std::fs::write("/tmp/t1.env", settings).unwrap();
        let boot = "cp /etc/passwd /etc/group /tmp; mount -t tmpfs etc /etc; mv /tmp/passwd /tmp/group /etc; mount -t tmpfs run /run; mount -t tmpfs lib /var/lib
        mkdir -p /etc/ringfence/serve /etc/systemd/system
        ln -s /tmp/t1.env /etc/ringfence/serve; cp /lab/*.service /etc/systemd/system
        cd /etc/systemd/system; echo '[Unit]' | tee sysinit.target basic.target >default.target
        mkdir service.d; printf '[Service]\\nStandardOutput=append:/lab/logs/units.log' >service.d/log.conf
        container=lab exec /usr/lib/systemd/systemd";
        let namespaces =
            ["--pid", "--fork", "--kill-child", "--mount-proc", "--cgroup", "sh", "-ec", boot];
        let container = Self(Process::spawn(Command::new("unshare").args(namespaces)));
        wait_until("systemd runs", || container.systemctl("is-active default.target") == "active");
        container
    }

    fn run(&self, command: &str) -> String {
        host::sh(&format!("nsenter --all --root -t $(pgrep -P {}) {command} || true", self.0.id()))
    }

    pub fn systemctl(&self, words: &str) -> String {
        self.run(&format!("systemctl {words} 2>&1"))
    }

    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.run("ringfence status t1 --json")).unwrap()
    }
}

#[test]
fn each_unit_ends_with_the_other_and_a_stop_lets_the_guest_power_off() {
    let settings = Container::settings(EDU);
    let container = Container::boot(&settings);
    let systemctl = |words: &str| container.systemctl(words);

    for victim in ["ringfence", "cloud-hyperviso"] {
        assert_eq!(systemctl("start ringfence-vmm@t1"), "");
        wait_until("the VMM's RAM is pinned", || host::pinned_kib() == 256 << 10);
        host::sh(&format!("pkill -KILL -x {victim}"));
        super::fleet::assert_all_is_released(EDU);
        wait_until("both have stopped", || {
            !systemctl("is-active ringfence-vmm@t1 ringfence-serve@t1").contains("ating")
        });
    }

    assert_eq!(systemctl("start ringfence-vmm@t1"), "");
    wait_until("the VMM's RAM is pinned", || host::pinned_kib() == 256 << 10);
    let users = host::sh("ps -o uid= -C ringfence,cloud-hyperviso | sort -u");
    assert!(users.parse::<u32>().is_ok_and(|user| user > 0), "{users}");
    assert!(host::sh("ps -ww -o args= -C cloud-hyperviso").contains("image_type=raw"));
    assert_eq!(systemctl("stop ringfence-vmm@t1"), "");
    assert!(host::sh("cat /tmp/unit.log").contains("Power down"));
    super::fleet::assert_all_is_released(EDU);
    assert_eq!(systemctl("show -p Result --value ringfence-serve@t1"), "success");

    let _mounted = super::checks::mounted_disk();
    for (flags, cause) in [
        ("--balloon size=0", "the VMM's own --balloon"),
        ("--device path=/sys/bus/pci/devices/0000:00:06.0", "would not be protected"),
        ("--disk path=/dev/loop0", "the host has it mounted"),
    ] {
        std::fs::write("/tmp/t1.env", settings.replace("--console off", flags)).unwrap();
        systemctl("reset-failed");
        assert_ne!(systemctl("start ringfence-vmm@t1"), "", "{flags}");
        assert!(host::sh("cat /lab/logs/units.log").contains(cause), "{flags}");
        systemctl("stop ringfence-serve@t1");
    }
}
