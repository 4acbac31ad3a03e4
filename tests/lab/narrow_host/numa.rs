//! The host's node 0 has CPUs 0 and 1, and node 1 has CPU 2. Tests may use CPUs 1 and 2.

use ringfence_lab::{Launch, Status, assert_becomes, host, wait_until};
use ringfence_openapi::assert_is;
use serde_json::json;

use crate::bad_input::assert_refused;

const EDU_ON_NODE_1: &str = "0000:81:00.0";

/// By the kernel's own account: the CPUs of the threads with this name, and the KiB of RAM on each node.
fn placement(launch: &Launch, threads: &str) -> (String, [u64; 2]) {
    let pid = Status::of(launch.name()).count("pid");
    let processes = format!("for pid in {pid} $(pgrep -P {pid} -x cloud-hyperviso); do");
    let cpus = host::sh(&format!(
        "{processes} cat /proc/$pid/task/*/status; done 2>/dev/null |
        awk '/^Name/ {{ name = $2 }} /^Cpus_allowed_list/ && name ~ /^{threads}/ {{ print $2 }}' | sort -u"
    ));
    let pages_on = |node| {
        let sum = format!(
            "{processes} grep -v 'file=/[lu]' /proc/$pid/numa_maps; done | grep -o ' N{node}=[0-9]*' | awk -F= '{{ sum += $2 }} END {{ print sum * 4 }}'"
        );
        host::sh(&sum).parse().unwrap()
    };
    (cpus, [0, 1].map(pages_on))
}

fn check(launch: Launch) {
    let launch = launch.set("--memory", "size=128M,prefault=on").vcpus(2).device(EDU_ON_NODE_1);
    let start = |launch: &Launch, numa: serde_json::Value| {
        let tenant = launch.spawn_in_background();
        launch.attend("events").expect("booted");
        assert_becomes("its nodes", numa, || Status::of(launch.name()).0["numa"].take());
        assert_is(&Status::of(launch.name()).0, "Status");
        tenant
    };

    let near = launch.clone().set("--numa", "auto");
    let tenant = start(
        &near,
        json!({ "ram_percent": { "1": 100 }, "vcpu_nodes": [1], "remote_devices": [] }),
    );
    let (cpus, [far_kib, near_kib]) = placement(&near, "");
    assert!(
        cpus == "2" && near_kib >= 128 << 10 && far_kib < 8 << 10,
        "{cpus} {far_kib} {near_kib}"
    );
    drop(tenant);
    wait_until("it is free", || !host::is_in_use(EDU_ON_NODE_1));

    // The control, with a vCPU on each node.
    let far = launch.set("--numa", "0").set("--affinity", "2,1");
    let tenant = start(
        &far,
        json!({ "ram_percent": { "0": 100 }, "vcpu_nodes": [0, 1], "remote_devices": [EDU_ON_NODE_1] }),
    );
    assert_eq!(["vcpu0", "vcpu1"].map(|thread| placement(&far, thread).0), ["2", "1"]);
    assert!(placement(&far, "").1[0] >= 128 << 10);
    assert!(host::sh(&format!("ringfence status {}", far.name())).contains("wrong node"));
    drop(tenant);

    assert_refused(
        &far.clone().set("--name", "absent").set("--affinity", "2,9"),
        &[],
        ["no CPU 9", "lscpu"],
    );
    assert_refused(&far.set("--name", "absent").set("--numa", "2"), &[], ["no node 2", "[0, 1]"]);
}

#[test]
fn ram_and_threads_stay_on_the_devices_node_and_status_names_a_wrong_one() {
    check(Launch::idle());
}

#[test]
fn on_cloud_hypervisor() {
    check(Launch::for_disks().set("--engine", "cloud-hypervisor"));
}
