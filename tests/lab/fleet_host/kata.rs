//! Kata's sandboxes under containerd, with the cloud-hypervisor that Kata ships.

use ringfence_lab::host::{self, IGB_VF};
use ringfence_lab::{Guest, MIB, Nic, assert_becomes};

use super::containerd::{Containerd, GO, GO_FOR_DEVICES, RUST};
use super::{assert_nothing_is_left, tenants};

fn with_policy(policy: &str) -> String {
    format!(
        "--annotation io.katacontainers.config.hypervisor.kernel_params=ringfence.policy={policy}"
    )
}

fn delete(mut pod: Guest) {
    host::sh(&format!(
        "ctr -n k8s.io tasks kill --signal KILL {}",
        pod.name.trim_start_matches("lab_")
    ));
    assert_eq!(pod.process.wait(), Some(137));
    assert_nothing_is_left(IGB_VF);
}

fn a_vf_is_handed_in_as_a_device(runtime: &str) {
    let containerd = Containerd::start(runtime);
    let _function = host::make_virtual_function();
    let group = host::sh(&format!("basename $(readlink {}/iommu_group)", host::sysfs(IGB_VF)));
    let device = format!("--device /dev/vfio/{group}");

    let mut refused =
        containerd.spawn_pod("greedy", &format!("{device} {}", with_policy("direct-map")));
    assert_eq!(refused.wait(), Some(1));
    assert!(
        refused.errors().contains("[limits] does not allow direct-map"),
        "{}",
        refused.errors()
    );
    assert_nothing_is_left(IGB_VF);

    let pod = containerd.run_pod("web", &device);
    assert_eq!(tenants(), ["lab_web"]);
    assert_eq!(pod.status().0["labels"]["pod"], "web");
    let nic = Nic::up(&pod, IGB_VF);
    nic.assert_carries_data();
    assert_eq!(pod.status().text("policy_in_force"), Some("bounce"));
    assert!(pod.status().count("guest/bytes_copied") >= 2_000_000);

    pod.switch_to("persistent");
    nic.assert_carries_data();
    // By the host kernel's account, because status can be a second old.
    let vmm = host::sh(&format!("ps -o ppid= {}", pod.status().count("pid")));
    let resident_mib = || host::process_bytes(vmm.trim().parse().unwrap(), &["RssShmem"]) / MIB;
    pod.use_memory("freed", 300);
    let kept = resident_mib() - 250;
    pod.free_memory("freed");
    assert_becomes("the MiB that the host backs", kept, || resident_mib().max(kept));
    nic.assert_carries_data();
    delete(pod);
}

/// Gives the VF to the host's own driver, and returns its interface.
fn vf_as_an_interface() -> String {
    let device = host::sysfs(IGB_VF);
    host::sh(&format!(
        "modprobe igbvf; echo {IGB_VF} >{device}/driver/unbind; echo igbvf >{device}/driver_override
        echo {IGB_VF} >/sys/bus/pci/drivers_probe; ls {device}/net"
    ))
}

fn a_vf_is_the_pods_own_interface(runtime: &str) {
    let containerd = Containerd::start(runtime);
    let _function = host::make_virtual_function();
    // What a CNI plug-in does.
    let _network = host::change(
        &format!(
            "ip netns add pod; ip link set {} netns pod name net1
            ip -n pod addr add 10.0.0.5/24 dev net1; ip -n pod link set net1 up",
            vf_as_an_interface()
        ),
        "ip netns delete pod",
    );
    let pod = containerd
        .run_pod("own", &format!("--with-ns network:/run/netns/pod {}", with_policy("shared")));
    assert!(pod.sh("ip addr show net1").contains("10.0.0.5/24"), "Kata's agent has set it up");
    Nic::named(&pod, "net1".into(), "10.0.0.5").assert_carries_data();
    assert_eq!(pod.status().text("policy_in_force"), Some("shared"));
    assert_eq!(pod.status().device(IGB_VF)["dma"], "translated");
    let cgroup = host::sh(&format!("cat /proc/{}/cgroup", pod.status().count("pid")));
    assert!(cgroup.contains("own") && !cgroup.contains("overhead"), "{cgroup}");
    delete(pod);
    assert!(host::sh(&format!("readlink {}/driver", host::sysfs(IGB_VF))).ends_with("igbvf"));
}

#[test]
fn go_takes_a_vf_as_a_device() {
    a_vf_is_handed_in_as_a_device(GO_FOR_DEVICES);
}

#[test]
fn go_takes_a_vf_as_an_interface() {
    a_vf_is_the_pods_own_interface(GO);
}

#[test]
fn runtime_rs_takes_a_vf_as_a_device() {
    a_vf_is_handed_in_as_a_device(RUST);
}

#[test]
fn runtime_rs_takes_a_vf_as_an_interface() {
    a_vf_is_the_pods_own_interface(RUST);
}

#[test]
fn a_node_whose_containerd_would_not_see_the_handler_is_left_as_it_was() {
    let _containerd = Containerd::start(RUST);
    let said = host::sh(
        r#"cd /etc/containerd; printf 'version = 2\nimports = ["/tmp/more.toml"]\n' | tee /tmp/before >config.toml
        printf 'version = 2\n[plugins."io.containerd.grpc.v1.cri"]\nsandbox_image = "it"' >/tmp/more.toml
        ! ringfence host kata 2>&1 && cmp config.toml /tmp/before"#,
    );
    assert!(said.contains("a file in the imports"), "{said}");
}
