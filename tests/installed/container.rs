//! A real systemd on the installed root, in a container of the emulated host. It starts only ringfence's units.

use std::process::Command;

use ringfence_lab::{Process, host, wait_until};

use crate::ROOT;

const FAILED: &str = "it failed";

pub struct Container(Process);

impl Container {
    pub fn boot() -> Self {
        let boot = format!(
            "cd {ROOT}; mount --rbind /dev dev; mount --rbind /sys sys; mount -t proc proc proc; mount -t cgroup2 cgroup2 sys/fs/cgroup
            echo '[Unit]' | tee etc/systemd/system/sysinit.target etc/systemd/system/basic.target >etc/systemd/system/multi-user.target
            printf '[Unit]\\nWants=multi-user.target systemd-journald.service tmpfiles.service' >etc/systemd/system/default.target
            printf '[Unit]\\nBefore=basic.target\\nDefaultDependencies=no\\n[Service]\\nType=oneshot\\nExecStart=systemd-tmpfiles --create ringfence.conf' >etc/systemd/system/tmpfiles.service
            find etc/systemd/system/multi-user.target.wants usr/lib/systemd/system/multi-user.target.wants -type l ! -name 'ringfence*' -delete
            mount --move . /; container=lab exec chroot . /usr/lib/systemd/systemd"
        );
        let namespaces =
            ["--pid", "--fork", "--kill-child", "--mount", "--cgroup", "sh", "-ec", &boot];
        let container = Self(Process::spawn(Command::new("unshare").args(namespaces)));
        wait_until("systemd runs", || {
            container.sh("systemctl is-active default.target") == "active"
        });
        // As udev would, which may not have started yet.
        container.must(
            "udevadm verify --no-summary /usr/lib/udev/rules.d/70-ringfence.rules
            chgrp kvm /dev/kvm /dev/vfio/[0-9]*; chmod 660 /dev/kvm /dev/vfio/[0-9]*; man -w ringfence-policy-set; systemctl start basic.target",
        );
        container
    }

    pub fn sh(&self, script: &str) -> String {
        let enter = format!("nsenter --all --root --wd -t $(pgrep -P {})", self.0.id());
        host::sh(&format!(
            "{enter} env -i PATH=/usr/bin:/usr/sbin sh -ec '{script}' 2>&1 || echo {FAILED}"
        ))
    }

    #[track_caller]
    pub fn must(&self, script: &str) -> String {
        let output = self.sh(script);
        assert!(!output.ends_with(FAILED), "{script}: {output}\n{}", self.sh("journalctl -n 30"));
        output
    }

    #[track_caller]
    pub fn assert_does_not_start(&self, name: &str, cause: &str) {
        assert!(
            self.sh(&format!("systemctl reset-failed; systemctl start ringfence@{name}"))
                .ends_with(FAILED)
        );
        wait_until(cause, || self.sh("journalctl -n 10").contains(cause));
    }

    pub fn may(&self, name: &str, script: &str) -> bool {
        !self.sh(&format!("setpriv --reuid rf-{name} --regid ringfence-tenants --init-groups sh -ec \"{script}\"")).ends_with(FAILED)
    }
}
