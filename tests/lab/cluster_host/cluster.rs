//! The cluster of `ci/lab/run-cluster`, set up as docs/kata.md says. The tests run beside its control plane.

use std::process::Command;
use std::sync::Once;
use std::thread;

use ringfence_lab::{Guest, Guide, Process, host, wait_until};
use serde_json::Value;

use crate::fleet_host::{NODE, SHELL};

pub const NODES: [&str; 2] = ["host2", "host3"];
pub const MANIFESTS: &str = "/src/ci/packaging/fleet";
/// A pod's start is slow when two emulated nodes share a small machine.
const WAIT: &str = "kubectl wait --timeout=5m";

/// The blocks of code in the guide, in order.
pub enum Block {
    Node,
    Cluster,
    Pair,
    Switch,
    Grant,
    Monitoring,
    Scraping,
    Upgrade,
}

pub fn guide(block: Block) -> String {
    Guide::new(include_str!("../../../docs/kata.md")).block(block as usize).into()
}

#[track_caller]
pub fn follow(block: Block) -> String {
    host::sh(&format!("cd {MANIFESTS}; {}", guide(block).replace("NODE", &NODES.join(" "))))
}

/// The script can use the functions of both files `node.sh`.
#[track_caller]
pub fn on(node: &str, script: &str) -> String {
    let whole = format!("{NODE}{}{script}", include_str!("node.sh"));
    host::sh(&format!("ssh {node} bash -e <<'END OF SCRIPT'\n{whole}\nEND OF SCRIPT"))
}

fn start_node(node: &str, prepare: &str) {
    wait_until("the node is up", || host::sh(&format!("ssh {node} echo up || true")) == "up");
    let number = &node[4..];
    on(
        node,
        &format!(
            "sysctl kernel.hostname={node}; make_virtual_function; install_ringfence; install_kata
            {prepare}start_containerd; import_image; join_cluster {number}"
        ),
    );
    let has_vf = r"--for=jsonpath='{.status.allocatable.intel\.com/sriov_netdevice}'=1";
    host::sh(&format!("{WAIT} --for=create node/{node}; {WAIT} {has_vf} node/{node}"));
}

/// Sets the cluster up for the first test, and removes an earlier test's pods.
pub fn start() {
    static START: Once = Once::new();
    START.call_once(|| {
        host::sh("cd $KUBERNETES; kubectl create -f network-attachment-definitions.yaml -f podmonitors.yaml");
        let prepare = guide(Block::Node);
        thread::scope(|scope| NODES.iter().for_each(|node| _ = scope.spawn(|| start_node(node, &prepare))));
        follow(Block::Cluster);
    });
    host::sh("kubectl delete pods --all");
}

/// Runs a manifest with these replacements.
pub fn apply(manifest: &str, replacements: &[(&str, &str)]) {
    let text = std::fs::read_to_string(format!("{MANIFESTS}/{manifest}")).unwrap();
    let changed = replacements.iter().fold(text, |text, (old, new)| {
        assert!(text.contains(old), "{manifest} lacks {old}");
        text.replace(old, new)
    });
    host::sh(&format!("kubectl apply -f - <<'END'\n{changed}\nEND"));
}

pub struct Pod {
    pub shell: Guest,
    pub node: String,
}

pub fn field(pod: &str, path: &str) -> String {
    host::sh(&format!("kubectl get pod {pod} -o jsonpath='{{{path}}}'"))
}

impl Pod {
    /// Waits until it runs, and opens a shell in it.
    #[track_caller]
    pub fn enter(name: &str) -> Self {
        host::sh(&format!(
            "{WAIT} --for=condition=Ready pod/{name} || {{ kubectl describe pod {name} >&2; false; }}"
        ));
        // A shell under `kubectl exec` would end with kubelet or containerd.
        host::sh(&format!(
            r#"kubectl exec {name} -- sh -c 'echo "{SHELL}" >/tmp/shell
            setsid socat TCP-LISTEN:23 EXEC:"sh /tmp/shell" >/dev/null 2>&1 & sleep 1'"#
        ));
        let address = format!("TCP:{}:23,retry=50", field(name, ".status.podIP"));
        let connection = Process::spawn(Command::new("socat").args(["-", &address]));
        let shell = Guest::new(&format!("default_{name}"), connection);
        shell.log_in("");
        Self { shell, node: field(name, ".spec.nodeName") }
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&on(
            &self.node,
            &format!("ringfence status {} --json", self.shell.name),
        ))
        .unwrap()
    }

    pub fn policy(&self) -> String {
        self.status()["policy_in_force"].as_str().unwrap().into()
    }
}

/// No process, pin or socket of a pod is left on the node, and its own driver has the VF.
#[track_caller]
pub fn assert_is_clean(node: &str) {
    let leftovers = r"pgrep -a -r RSD -f '^\S*(cloud-hypervisor|virtiofsd|shim-kata|self/exe|ringfence (follow|run))' || true
        cat /proc/[0-9]*/status 2>/dev/null | grep -E '^Vm(Lck|Pin):\s+[1-9]' || true
        ls -A /run/ringfence
        [ -d /sys/bus/pci/devices/0000:00:13.0/net/eth? ] || echo the VF is away";
    ringfence_lab::assert_becomes("what is left", String::new(), || on(node, leftovers));
}
