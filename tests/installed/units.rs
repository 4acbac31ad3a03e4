//! The packaged units: each tenant runs as a user of its own.

use ringfence_lab::host::{self, E1000E, IGB};
use ringfence_lab::{CMDLINE, wait_until};

use crate::ROOT;
use crate::container::Container;

const EXAMPLE: &str = include_str!("../../ci/packaging/host/example.toml");

fn group_file(device: &str) -> String {
    host::sh(&format!("echo /dev/vfio/$(basename $(readlink {}/iommu_group))", host::sysfs(device)))
}

/// The example, with its serial line. Its disk is in a folder that only root can enter.
fn write_tenant(name: &str, device: &str, release: &str) {
    let text = EXAMPLE
        .replace("# serial", "stop_timeout = 2\nserial")
        .replace(
            "# policy = \"persistent,max_pinned=256M",
            "policy = \"persistent,on_fault=quarantine",
        )
        .replace("t1.log", &format!("{name}.log"))
        .replace("0000:03:00.0", device)
        .replace("\"vmlinux", &format!("\"/boot/vmlinuz-{release}"))
        .replace("\"initrd", &format!("\"/boot/initrd.img-{release}"))
        .replace("root.img", &format!("/srv/disks/{name}.img"))
        .replace("cpus = 2", "cpus = 1")
        .replace("console=ttyS0", &format!("{CMDLINE} loglevel=7 rootdelay=3600"));
    std::fs::write(format!("{ROOT}/etc/ringfence/tenants/{name}.toml"), text).unwrap();
}

fn a_tenant_runs_and_is_operated(container: &Container) {
    container.assert_does_not_start("t1", "cannot open /srv/disks/t1.img");
    container.must("mkdir -m 700 /srv/disks; truncate -s 1M /srv/disks/t1.img /srv/disks/t2.img; chmod 600 /boot/initrd*");
    container.must("systemctl start ringfence@t1 ringfence-exporter");
    wait_until("the guest has loaded the frontend by itself", || {
        container.sh("ringfence status t1").contains("reaches what the guest maps")
    });
    let console = || container.sh("cat /var/log/ringfence/t1.log");
    wait_until("the guest has loaded igb", || console().contains("igb: Intel"));
    assert!(console().split("igb: Intel").next().unwrap().contains("policy persistent"));
    assert!(container.must("ringfence policy set t1 bounce --save").contains("-> bounce"));
    assert!(container.must("cat /etc/ringfence/tenants/t1.toml").contains("policy = \"bounce\""));
    assert!(
        host::sh("curl -s http://127.0.0.1:9754/metrics")
            .contains("ringfence_faults_known{tenant=\"t1\"} 1")
    );
    let as_exporter = container.sh("runuser -u ringfence-exporter -- env RINGFENCE_RUNTIME_DIR=/run/ringfence ringfence pause t1 2>&1");
    assert!(as_exporter.contains("Permission denied"), "{as_exporter}");

    let process = "/proc/$(systemctl show -p MainPID --value ringfence@t1)";
    let identity = container.must(&format!("grep -E \"^(Uid|CapPrm)\" {process}/status"));
    let user = container.must("id -u rf-t1");
    assert_eq!(
        Vec::from_iter(identity.split_whitespace()),
        ["Uid:", &user, &user, &user, &user, "CapPrm:", "0000000000000000"]
    );
    let bound =
        container.must(&format!("cat /sys/fs/cgroup$(cut -d : -f 3 {process}/cgroup)/memory.max"));
    assert!((512 << 20..2 << 30).contains(&bound.parse::<u64>().unwrap()), "{bound}");
}

fn the_unit_follows_an_upgrade(container: &Container) {
    let main_process = || container.must("systemctl show -p MainPID --value ringfence@t1");
    let before = main_process();
    container.must("cp /usr/bin/ringfence /usr/bin/new; mv /usr/bin/new /usr/bin/ringfence; ringfence list | grep restart");
    // This removes every user's ACL entry.
    container.must("timeout 60 udevadm trigger --settle /dev/kvm");
    let said = container.must("ringfence upgrade t1");
    assert!(said.contains("runs on the new ringfence") && !said.contains("copied"), "{said}");
    let after = main_process();
    assert_ne!(after, before);
    container.must(&format!("systemctl is-active ringfence@t1; grep ^Uid..$(id -u rf-t1) /proc/{after}/status; grep ringfence@t1 /proc/{after}/cgroup"));
    assert!(container.must("ringfence status t1").contains("reaches what the guest maps"));
}

/// In place of ssh, a script runs the other host's command on this one.
fn a_migrated_tenant_is_a_unit_at_its_destination(container: &Container) {
    container.must("cd /etc/ringfence/tenants; grep -v -e ^devices -e ^disks -e ^serial t1.toml | tee t5.toml >t6.toml");
    container.must("mkdir -p /opt/ssh; install -m 755 /dev/null /opt/ssh/ssh");
    std::fs::write(format!("{ROOT}/opt/ssh/ssh"), "#!/bin/sh\nshift 5; exec \"$@\"\n").unwrap();
    container.must("systemctl enable --now ringfence@t5");
    assert!(
        container
            .sh("PATH=/opt/ssh:$PATH ringfence migrate t5 ssh://host2 --name t7 2>&1")
            .contains("t7.toml here too")
    );
    container.must("PATH=/opt/ssh:$PATH ringfence migrate t5 ssh://host2 --name t6");
    wait_until("the unit has ended", || {
        container.must("systemctl show -p ActiveState --value ringfence@t5") == "inactive"
    });
    let states = container
        .sh("systemctl is-active ringfence@t6; systemctl is-enabled ringfence@t5 ringfence@t6");
    assert_eq!(Vec::from_iter(states.split_whitespace()), ["active", "disabled", "enabled"]);
    container.must(
        "ringfence status t6 --json | grep tenants/t6.toml; systemctl disable --now ringfence@t6",
    );
}

/// The emulated e1000e has no reset but `pm`, which the lab's own host.toml allows.
fn a_device_without_a_reset_has_to_be_allowed(container: &Container) {
    container.assert_does_not_start("t2", "set allow_unresettable = true in host.toml");
    std::fs::copy("/lab/host.toml", format!("{ROOT}/etc/ringfence/host.toml")).unwrap();
}

/// Each try has its control: the same, by the user whom it is meant for.
fn tenants_are_kept_apart(container: &Container) {
    // The mask that the chmod lowers must not come back with the tenant's entry.
    container.must("cd /srv/disks; chmod 660 t2.img; setfacl -m u:nobody:rw t2.img; chmod 604 t2.img; systemctl start ringfence@t2");
    assert_eq!(container.must("getfacl -cp /srv/disks/t2.img | grep -c :---"), "3");
    for (name, device, other) in [("t1", IGB, "t2"), ("t2", E1000E, "t1")] {
        for script in [
            format!("test -r {0} -o -w {0}", group_file(device)),
            format!("cat /srv/disks/{name}.img >/dev/null"),
            format!("cat /var/log/ringfence/{name}.log >/dev/null"),
            format!("ls /run/ringfence/{name}.d"),
            format!("kill -0 $(systemctl show -p MainPID --value ringfence@{name})"),
        ] {
            assert_eq!(
                [name, other].map(|user| container.may(user, &script)),
                [true, false],
                "{script}"
            );
        }
        let ask = format!("RINGFENCE_RUNTIME_DIR=/run/ringfence ringfence status {name}");
        container.must(&ask);
        for script in [
            ask,
            format!("rm /run/ringfence/{name}.sock"),
            format!("test -w {}", group_file(host::EDU)),
        ] {
            assert!(!container.may(other, &script), "{script}");
        }
    }
}

fn what_a_tenant_no_longer_names_is_taken_back(container: &Container) {
    container.must("systemctl stop ringfence@t2; sed -i /^devices/d /etc/ringfence/tenants/t2.toml; systemctl start ringfence@t2");
    assert!(!container.may("t2", &format!("test -w {}", group_file(E1000E))));
}

fn root_follows_nothing_that_a_tenant_can_replace(container: &Container) {
    container.must("cd /etc/ringfence/tenants; mv t2.toml /run/ringfence/t1.d/t3.toml; ln -s /run/ringfence/t1.d/t3.toml");
    container.assert_does_not_start("t3", "could replace /etc/ringfence/tenants/t3.toml");
    container.must("cd /etc/ringfence/tenants; sed s,/srv/disks/t2.img,/run/ringfence/t1.d/disk, t3.toml >t4.toml");
    container.assert_does_not_start("t4", "could replace /run/ringfence/t1.d/disk");
}

pub fn run(release: &str) {
    write_tenant("t1", IGB, release);
    write_tenant("t2", E1000E, release);
    let container = Container::boot();
    a_tenant_runs_and_is_operated(&container);
    the_unit_follows_an_upgrade(&container);
    a_migrated_tenant_is_a_unit_at_its_destination(&container);
    a_device_without_a_reset_has_to_be_allowed(&container);
    tenants_are_kept_apart(&container);
    what_a_tenant_no_longer_names_is_taken_back(&container);
    root_follows_nothing_that_a_tenant_can_replace(&container);
    // Nothing in an initramfs listens to the power button.
    assert_eq!(
        container.must(
            "systemctl stop ringfence@t1; systemctl show -p ExecMainStatus --value ringfence@t1"
        ),
        "4"
    );
    println!("systemd runs tenants as a user each, and keeps them apart");
}
