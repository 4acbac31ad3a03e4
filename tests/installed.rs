//! Tenants from the Debian packages, in the clean root that `ci/lab/install-debs` has made.

use std::process::Command;

use ringfence_lab::host::{self, E1000E, EDU, IGB};
use ringfence_lab::{CMDLINE, Launch, Nic, Process, wait_until};
use ringfence_policies::POLICIES;

const ROOT: &str = "/tmp/installed";

/// With the module that DKMS built, in the initramfs that the hook filled.
fn a_guest_runs_every_policy(release: &str) {
    let launch = Launch::new("persistent")
        .vcpus(2)
        .device(IGB)
        .device(E1000E)
        .device(EDU)
        .flag("--may-trap");
    let launch = launch.set("--kernel", &format!("{ROOT}/boot/vmlinuz-{release}"));
    let launch = launch.set("--initramfs", &format!("{ROOT}/boot/initrd.img-{release}"));
    let guest = launch.cmdline("rdinit=/usr/bin/guest-init").boot("virtio_pci igb");
    // The softdep makes the frontend load ahead of the stock driver, where the kernel has that.
    guest.sh("{ modprobe -q virtio_iommu || modprobe ringfence; } && modprobe e1000e");
    for (policy, address) in POLICIES.iter().zip([IGB, E1000E].iter().cycle()) {
        let nic = Nic::up(&guest, address);
        guest.switch_to(policy.name);
        nic.assert_carries_data();
        nic.down();
    }
    let nic = Nic::up(&guest, IGB);
    guest.nap();
    nic.change("true");
    nic.assert_carries_data();
    guest.load_vfio();
    guest.assert_a_process_is_confined(EDU);
    guest.switch_to("persistent");
    let status = guest.status();
    assert_eq!(status.count("host/refused") + status.count("host/rejected"), 0, "{status:?}");
    guest.power_off();
    println!("Linux {release}: every policy carries data, it wakes, and VFIO confines a process");
}

fn systemd_runs_a_tenant_without_root(release: &str) {
    let tenant = format!(
        "version = 1\npolicy = 'persistent,on_fault=quarantine'\nstop_timeout = 2\ndevices = '00:03.0'\nkernel = '/boot/vmlinuz-{release}'\n\
         initramfs = '/boot/initrd.img-{release}'\ncmdline = '{CMDLINE} loglevel=7 rootdelay=3600'\n\
         serial = 'file=/run/ringfence/t1.log'"
    );
    std::fs::write(format!("{ROOT}/etc/ringfence/tenants/t1.toml"), tenant).unwrap();
    let boot = format!(
        "cd {ROOT}; chmod a+r boot/*; mount --rbind /dev dev; mount --rbind /sys sys; mount -t proc proc proc
        echo '[Unit]' | tee etc/systemd/system/sysinit.target etc/systemd/system/basic.target >etc/systemd/system/default.target
        mount --move . /; container=lab exec chroot . /usr/lib/systemd/systemd"
    );
    let container = Process::spawn(Command::new("unshare").args([
        "--pid",
        "--fork",
        "--kill-child",
        "--mount",
        "--cgroup",
        "sh",
        "-ec",
        &boot,
    ]));
    let inside = |script: &str| {
        let enter = format!("nsenter --all --root --wd -t $(pgrep -P {})", container.id());
        host::sh(&format!("{enter} env PATH=/usr/bin sh -ec '{script}' 2>&1 || echo it failed"))
    };
    wait_until("systemd runs", || inside("systemctl is-active default.target") == "active");

    // As udev would, which does not run in a container.
    let prepare = "udevadm verify --no-summary /usr/lib/udev/rules.d/70-ringfence.rules; systemd-tmpfiles --create ringfence.conf
        chgrp kvm /dev/kvm /dev/vfio/[0-9]*; chmod 660 /dev/kvm /dev/vfio/[0-9]*; man -w ringfence-policy-set >/dev/null";
    assert_eq!(inside(&format!("{prepare}; systemctl start ringfence@t1 ringfence-exporter")), "");
    wait_until("the guest has loaded the frontend by itself", || {
        inside("ringfence status t1").contains("reaches what the guest maps")
    });
    let console = || inside("cat /run/ringfence/t1.log");
    wait_until("the guest has loaded igb", || console().contains("igb: Intel"));
    assert!(console().split("igb: Intel").next().unwrap().contains("policy persistent"));
    assert_eq!(inside("systemctl show -p User --value ringfence@t1"), "ringfence");
    assert!(inside("ringfence policy set t1 bounce --save").contains("-> bounce"));
    assert!(inside("cat /etc/ringfence/tenants/t1.toml").contains("policy = \"bounce\""));
    assert!(
        host::sh("curl -s http://127.0.0.1:9754/metrics")
            .contains("ringfence_faults_known{tenant=\"t1\"} 1")
    );
    // Nothing in an initramfs listens to the power button.
    let stop = "systemctl stop ringfence@t1; systemctl show -p ExecMainStatus --value ringfence@t1";
    assert_eq!(inside(stop), "4");
    println!("systemd runs a tenant without root");
}

fn main() {
    host::sh(&format!(
        "modprobe -a loop overlay; mkdir -p {ROOT} /tmp/{{image,changes,work}}; mount -o loop,ro /lab/installed.img /tmp/image
        mount -t overlay -o lowerdir=/tmp/image,upperdir=/tmp/changes,workdir=/tmp/work overlay {ROOT}"
    ));
    let releases = host::sh(&format!("ls -v {ROOT}/lib/modules"));
    let releases: Vec<_> = releases.lines().collect();
    assert_eq!(releases.len(), 3, "{releases:?}");
    releases.iter().for_each(|release| a_guest_runs_every_policy(release));
    systemd_runs_a_tenant_without_root(releases[1]);
}
