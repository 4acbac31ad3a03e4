//! The two pods of `pair.yaml`, which talk to each other through all that an operator does.

use ringfence_lab::{Conversation, host};

use super::cluster::{self, Block, NODES, Pod, assert_is_clean, field, follow, guide, on};
use super::monitoring;

/// `left` sends random bytes on one connection, and `right` sends them back.
fn start_conversation(left: &Pod, right: &Pod) {
    right.shell.sh("(socat -t 120 TCP-LISTEN:8 EXEC:cat >/dev/null 2>&1 &)");
    left.shell.sh(": >/tmp/heard; ({ until [ -e /tmp/enough ]; do head -c 8000 /dev/urandom; sleep 2; done | tee /tmp/said | socat -t 120 - TCP:192.0.2.2:8,retry=50 >/tmp/heard; touch /tmp/ended; } >/dev/null 2>&1 &)");
    assert_is_heard(left);
}

#[track_caller]
fn assert_is_heard(left: &Pod) {
    let conversation = Conversation(&left.shell);
    conversation.assert_goes_past(conversation.heard() + 16_000);
}

/// Runs the guide's command as this user of the cluster, and returns both of its outputs.
fn switch_as(user: &str) -> String {
    host::sh(&format!(
        "sed 's/\"admin\"/\"{user}\"/' $KUBECONFIG >/run/{user}; export KUBECONFIG=/run/{user}; exec 2>&1
        {} --timeout 150s || echo exit $?",
        guide(Block::Switch).trim()
    ))
}

fn the_cluster_decides_who_may_switch(pods: &[Pod; 2]) {
    host::sh(
        "kubectl create clusterrolebinding readers --clusterrole=view --user=operator --user=viewer",
    );
    let said = switch_as("viewer");
    assert!(
        said.contains("pods/exec") && said.contains("forbidden") && said.ends_with("exit 1"),
        "{said}"
    );
    assert_eq!(pods.each_ref().map(Pod::policy), ["bounce"; 2]);

    host::sh(&guide(Block::Grant).replace("USER", "operator"));
    let said = switch_as("operator");
    for (name, pod) in ["left", "right"].iter().zip(pods) {
        assert!(
            said.contains(&format!("default/{name} on {}: bounce -> shared", pod.node)),
            "{said}"
        );
        assert_eq!(pod.policy(), "shared");
    }
    assert!(!said.contains("exit"), "{said}");
}

#[test]
fn two_pods_talk_through_a_switch_and_restarts_and_leave_nothing() {
    cluster::start();
    follow(Block::Pair);
    let pods = ["left", "right"].map(Pod::enter);
    let [left, right] = &pods;
    assert_ne!(left.node, right.node);
    start_conversation(left, right);
    for pod in &pods {
        assert!(pod.shell.sh("readlink /sys/class/net/net1/device/driver").ends_with("igbvf"));
        assert_eq!(pod.status()["devices"][0]["dma"], "translated");
    }
    the_cluster_decides_who_may_switch(&pods);
    assert_is_heard(left);
    monitoring::check(left);

    let restart = |program| {
        format!(
            "pkill -x {program}; while pgrep -r RSD -x {program}; do sleep 0.2; done; start_{program}"
        )
    };
    on(&left.node, &restart("kubelet"));
    on(&right.node, &restart("containerd"));
    for pod in &pods {
        ringfence_lab::wait_until("the node answers", || {
            host::sh(&format!("kubectl exec {} -- echo up || true", &pod.shell.name[8..])) == "up"
        });
    }
    assert_is_heard(left);
    Conversation(&left.shell).assert_ends_whole();
    assert_eq!(["left", "right"].map(|it| field(it, "..restartCount")), ["0"; 2]);
    assert_eq!([left.policy(), right.policy()], ["shared"; 2]);

    host::sh(&format!(
        "kubectl delete pod left & kubectl drain {0} --force --ignore-daemonsets; wait $!; kubectl uncordon {0}",
        right.node
    ));
    NODES.into_iter().for_each(assert_is_clean);
}
