//! The example pod, as a static pod of a kubelet without a cluster.

use std::process::Command;

use ringfence_lab::host::{self, IGB_VF};
use ringfence_lab::{Guest, Nic, Process, wait_until};
use serde_json::json;

use super::containerd::{Containerd, RUST, SHELL};
use super::kata::vf_as_an_interface;
use super::{assert_nothing_is_left, tenants, write};

const MANIFEST: &str = "/etc/kubernetes/manifests/pod.yaml";

fn start_kubelet(program: &str) -> Process {
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "staticPodPath": "/etc/kubernetes/manifests", "enableServer": false, "healthzPort": 0,
        "authentication": { "webhook": { "enabled": false } }, "authorization": { "mode": "AlwaysAllow" },
        "cgroupDriver": "cgroupfs", "makeIPTablesUtilChains": false, "resolvConf": "",
        "localStorageCapacityIsolation": false, "runtimeRequestTimeout": "5m",
    });
    write("/etc/kubernetes/kubelet.json", &settings.to_string());
    Process::spawn(Command::new(program).args([
        "--config=/etc/kubernetes/kubelet.json",
        "--hostname-override=node",
        "--node-ip=127.0.0.1",
    ]))
}

#[test]
fn a_static_pod_runs_under_its_policy_and_leaves_nothing() {
    let program = host::external("KUBELET");
    let _function = host::make_virtual_function();
    // Without a cluster there is no Multus and no device plug-in, so the VF is the pod's only network.
    let network = json!({
        "cniVersion": "0.4.0", "name": "sriov", "type": "host-device", "device": vf_as_an_interface(),
        "ipam": { "type": "static", "addresses": [{ "address": "10.0.0.5/24" }] },
    });
    write("/etc/cni/net.d/10-sriov.conf", &network.to_string());
    let example = include_str!("../../../ci/packaging/fleet/pod.yaml");
    let (pod, _) = example.split_once("      resources:").unwrap();
    // Such a kubelet panics at a RuntimeClass.
    let pod = pod.replace("  runtimeClassName: kata-ringfence\n", "");
    write(MANIFEST, &format!("{pod}      securityContext: {{privileged: true}}\n"));
    let _containerd = Containerd::start(RUST);
    let _state = host::change(
        "mkdir -p /var/lib/kubelet; mount -t tmpfs pods /var/lib/kubelet",
        "umount -Rl /var/lib/kubelet",
    );
    let _kubelet = start_kubelet(&program);

    let find = r#"for id in $(ctr -n k8s.io containers ls -q 'labels."io.kubernetes.container.name"==main'); do
        ctr -n k8s.io tasks ls | awk "/$id.*RUNNING/ { print \$1 }"; done"#;
    wait_until("the container runs", || !host::sh(find).is_empty());
    assert_eq!(tenants(), ["default_example-node"]);
    let mut exec = Command::new("ctr");
    exec.args(["-n", "k8s.io", "tasks", "exec", "--exec-id", "shell", &host::sh(find)]);
    let pod = Guest::new("default_example-node", Process::spawn(exec.args(["sh", "-c", SHELL])));
    pod.log_in("");
    Nic::named(&pod, "eth0".into(), "10.0.0.5").assert_carries_data();
    assert_eq!(pod.status().text("policy_in_force"), Some("persistent"));

    std::fs::remove_file(MANIFEST).unwrap();
    assert_nothing_is_left(IGB_VF);
}
