//! The pod of `pod.yaml`, many times over on one node.

use ringfence_lab::{MIB, assert_becomes, host, wait_until};

use super::cluster::{self, NODES, Pod, apply, assert_is_clean, on};

const NODE: &str = NODES[0];

fn run_example(changes: &[(&str, &str)]) {
    let place = format!("spec:\n  nodeSelector: {{kubernetes.io/hostname: {NODE}}}");
    apply("network.yaml", &[]);
    apply("pod.yaml", &[changes, &[("spec:", &place)]].concat());
}

fn delete_example() {
    host::sh("kubectl delete pod example");
    assert_is_clean(NODE);
}

#[test]
fn a_policy_that_the_node_forbids_is_refused_with_the_reason() {
    cluster::start();
    run_example(&[("policy=persistent", "policy=direct-map")]);
    wait_until("the pod's events have the reason", || {
        host::sh("kubectl describe pod example").contains("[limits] does not allow direct-map")
    });
    delete_example();
}

#[test]
fn a_pods_limit_counts_its_pins_and_its_freed_memory_comes_back() {
    cluster::start();
    let escape = "annotations:\n    io.katacontainers.config.runtime.sandbox_cgroup_only: 'false'";
    run_example(&[("{limits: {", "{limits: {memory: 512Mi, "), ("annotations:", escape)]);
    let pod = Pod::enter("example");
    assert_eq!(pod.policy(), "persistent");
    pod.shell.sh("ping -c 3 192.0.2.254");
    let (status, uid) = (pod.status(), cluster::field("example", ".metadata.uid"));
    let cgroup = on(NODE, &format!("find /sys/fs/cgroup -name pod{uid}"));
    let read = |file| on(NODE, &format!("cat {cgroup}/{file}")).parse::<u64>().unwrap();
    assert_eq!(read("memory.max"), (512 + 146) * MIB);

    // A page counts against the process that first touches it, which for a pin can be either of these.
    let pid = &status["pid"];
    let places = on(NODE, &format!("cat /proc/{{{pid},$(($(ps -o ppid= {pid})))}}/cgroup"));
    assert_eq!(places.matches(&uid).count(), 2, "{places}");
    let figure = |file: &str, key| {
        on(NODE, &format!("awk '$1 == \"{key}\" {{ print $2 }}' {file}")).parse::<u64>().unwrap()
    };
    let shared = || figure(&format!("{cgroup}/memory.stat"), "shmem");
    let (pinned, mapped) = (
        status["pinned_bytes"].as_u64().unwrap(),
        figure(&format!("/proc/{pid}/status"), "RssShmem:") << 10,
    );
    assert!(pinned > MIB && shared() >= pinned.max(mapped), "{pinned} {mapped} {}", shared());

    let before = shared();
    pod.shell.sh("(dd if=/dev/zero bs=300M count=1 2>/dev/null | sleep 1000 &) >/dev/null");
    wait_until("the pod has used the memory", || shared() > before + 250 * MIB);
    pod.shell.sh("killall dd");
    let kept = (before + 50 * MIB) / MIB;
    assert_becomes("the MiB that the pod has", kept, || kept.max(shared() / MIB));
    delete_example();
}

/// The bytes that the pod's VF takes in of 100 kB that are sent to this MAC address.
fn bytes_that_reach(pod: &Pod, address: &str) -> u64 {
    let received = || pod.shell.number("cat /sys/class/net/net1/statistics/rx_bytes");
    let before = received();
    host::sh(&format!(
        "ip neigh replace 192.0.2.200 lladdr {address} dev peer
        for n in $(seq 100); do printf %1000s >/dev/udp/192.0.2.200/9; done"
    ));
    // This answer comes behind them.
    pod.shell.sh("ping -c 1 -W 30 192.0.2.254");
    received() - before
}

#[test]
fn twenty_pods_get_the_same_vf_and_nothing_of_each_other() {
    cluster::start();
    let mut earlier = None::<String>;
    for number in 1..=20 {
        // Every other pod names its MAC address, which the next must not inherit. The others get the VF's own.
        let (named, ip) =
            (format!("02:00:00:00:00:{number:02x}"), format!("192.0.2.{}/24", 10 + number));
        let mac = if number % 2 == 1 { format!(r#", "mac": "{named}""#) } else { String::new() };
        run_example(&[(r#"192.0.2.3/24"]"#, &format!(r#"{ip}"]{mac}"#))]);
        let pod = Pod::enter("example");
        assert_eq!(pod.status()["devices"][0]["host_address"], host::IGB_VF);
        assert_eq!(pod.shell.sh("ip -o -4 addr show net1 | awk '{ print $4 }'"), ip);
        let own = pod.shell.sh("cat /sys/class/net/net1/address");
        assert!(
            own == named || mac.is_empty() && !own.starts_with("02:00:00:00:00:"),
            "pod {number} has {own}"
        );
        pod.shell.sh("until ping -c 1 -W 1 192.0.2.254; do true; done");
        if let Some(last) = &earlier {
            assert!(
                bytes_that_reach(&pod, last) < 10_000,
                "pod {number} gets the packets for {last}"
            );
        }
        assert!(bytes_that_reach(&pod, &own) > 50_000);
        println!("Pod {number} had {own}");
        earlier = Some(own);
        delete_example();
    }
}
