//! The stand-in under a caller that moves it, as libvirt does. Its VMM only waits.

use std::process::Command;

use ringfence_lab::{Cgroup, Process, Status, host, wait_until};

#[test]
fn ringfence_follows_its_vmm_into_a_cgroup_before_the_vm_boots() {
    host::sh(
        r"printf '#!/bin/sh\n[ $1 = --version ] && echo cloud-hypervisor v51.1 || exec sleep 600' >/tmp/waiting; chmod +x /tmp/waiting",
    );
    let cgroup = Cgroup::new("domain");
    let mut command = Command::new("ringfence");
    let vmm = Process::spawn(
        command.env("CLOUD_HYPERVISOR", "/tmp/waiting").args(["--api-socket", "/tmp/waiting.sock"]),
    );
    let name = format!("tenant-{}", vmm.id());
    wait_until("it answers", || host::ringfence(&format!("status {name}")).0 == 0);
    let pid = Status::of(&name).count("pid");
    cgroup.set("cgroup.procs", &vmm.id().to_string());
    let cgroup_of_ringfence = || host::sh(&format!("cat /proc/{pid}/cgroup"));
    assert_eq!(cgroup_of_ringfence(), "0::/");

    let boot = "--unix-socket /tmp/waiting.sock -X PUT http://localhost/api/v1/vm.boot";
    let _client = Process::spawn(Command::new("curl").args(boot.split(' ')));
    wait_until("it has moved", || cgroup_of_ringfence() == "0::/domain");
    wait_until("nothing is left outside the sandbox", || {
        host::sh(&format!("pgrep -P {pid} || true")).is_empty()
    });
    drop(vmm);
    wait_until("it has ended", || {
        host::sh("ls /run/ringfence").lines().all(|it| !it.starts_with(&name))
    });
}
