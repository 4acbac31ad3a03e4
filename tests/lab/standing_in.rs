//! The stand-in with real devices and cgroups. Its VMM is the fake of `vmm/tests/fake_vmm`.

use std::process::Command;

use ringfence_lab::host::{self, EDU, SECOND_EDU};
use ringfence_lab::{Cgroup, MIB, Process, Status, wait_until};
use serde_json::{Value, json};

const SOCKET: &str = "/tmp/fake.sock";

fn stand_in(version: &str) -> (Process, String) {
    let mut command = Command::new("ringfence");
    command.env("CLOUD_HYPERVISOR", "/lab/bin/fake-cloud-hypervisor").env("FAKE_VERSION", version);
    let vmm = Process::spawn(command.args(["--api-socket", SOCKET]));
    let name = format!("tenant-{}", vmm.id());
    wait_until("it answers", || host::ringfence(&format!("status {name}")).0 == 0);
    (vmm, name)
}

/// Returns the body of the answer, which is empty after most successes.
fn call(method: &str, action: &str, body: Value) -> String {
    let url = format!("http://localhost/api/v1/{action}");
    host::sh(&format!("curl -s --unix-socket {SOCKET} -X {method} -d '{body}' {url}"))
}

fn await_end(vmm: Process, name: &str) {
    drop(vmm);
    wait_until("it has ended", || {
        host::sh("ls /run/ringfence").lines().all(|it| !it.starts_with(name))
    });
}

#[test]
fn a_clients_devices_are_opened_by_ringfence_and_go_back_to_the_host() {
    for (version, slot) in [("53", "0000:00:10.0"), ("51", "0000:00:02.0")] {
        let (vmm, name) = stand_in(version);
        let device = |address, id| json!({ "path": host::sysfs(address), "id": id });
        let payload =
            json!({ "kernel": "/boot/vmlinux", "cmdline": "ringfence.policy=direct-map" });
        let vm = json!({ "payload": payload, "memory": { "size": 32 * MIB }, "devices": [device(EDU, "first")] });
        assert_eq!(call("PUT", "vm.create", vm) + &call("PUT", "vm.boot", json!({})), "");
        wait_until("the IOMMU has found it", || {
            Status::of(&name).device(EDU)["guest_address"] == slot
        });
        assert_eq!(host::pinned_kib(), 32 << 10);

        assert_eq!(call("PUT", "vm.add-device", device(SECOND_EDU, "second")), "");
        assert_eq!(host::pinned_kib(), 64 << 10);
        assert_eq!(call("PUT", "vm.remove-device", json!({ "id": "first" })), "");
        wait_until("the host has it back", || host::pinned_kib() == 32 << 10);
        let info: Value = serde_json::from_str(&call("GET", "vm.info", json!({}))).unwrap();
        assert_eq!(info["config"]["devices"][0]["path"], host::sysfs(SECOND_EDU));
        assert_eq!(info["device_tree"]["second"]["ids"], "11e81234");

        assert_eq!(call("PUT", "vm.delete", json!({})), "");
        wait_until("nothing is pinned", || host::pinned_kib() == 0);
        await_end(vmm, &name);
    }
}

#[test]
fn ringfence_follows_its_vmm_into_a_cgroup_before_the_vm_boots() {
    let (cgroup, (vmm, name)) = (Cgroup::new("domain"), stand_in("51"));
    let pid = Status::of(&name).count("pid");
    cgroup.set("cgroup.procs", &vmm.id().to_string());
    let cgroup_of_ringfence = || host::sh(&format!("cat /proc/{pid}/cgroup"));
    assert_eq!(cgroup_of_ringfence(), "0::/");

    call("PUT", "vm.boot", json!({}));
    wait_until("it has moved", || cgroup_of_ringfence() == "0::/domain");
    wait_until("nothing is left outside the sandbox", || {
        host::sh(&format!("pgrep -P {pid} || true")).is_empty()
    });
    await_end(vmm, &name);
}
