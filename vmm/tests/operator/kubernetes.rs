//! The commands for Kubernetes, without a cluster. The lab's `cluster_host` runs them on a real one.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::fleet::Fleet;

/// The node `n1` is this fleet, the node `n2` lacks ringfence's pod, and the cluster guards the node `n3`.
const KUBECTL: &str = r#"#!/bin/sh
pod() { printf '{"metadata": {"namespace": "%s", "name": "%s"}, "spec": {"nodeName": %s}}' "$@"; }
case "$*" in
get*ringfence-node*) echo "{\"items\": [$(pod ringfence a1 '"n1"'), $(pod ringfence a3 '"n3"')]}" ;;
get*=app=web*--namespace=shop) echo "{\"items\": [$(pod shop web '"n1"')]}" ;;
get*=app*--all-namespaces)
    echo "{\"items\": [$(pod shop plain '"n1"'), $(pod shop far '"n2"'), $(pod shop new null), $(pod shop kept '"n3"'), $(pod other web '"n1"')]}" ;;
get*) echo '{"items": []}' ;;
exec*a1*) shift 5; exec "$RINGFENCE" "$@" ;;
*) echo pods/exec is forbidden >&2; exit 1 ;;
esac
"#;

fn write(fleet: &Fleet, name: &str, text: &str) {
    fs::create_dir_all(fleet.path(name).parent().unwrap()).unwrap();
    fs::write(fleet.path(name), text).unwrap();
}

#[test]
fn each_selected_pod_is_switched_or_says_why_not() {
    let fleet = Fleet::new();
    let _tenants = ["shop", "other"].map(|space| {
        fleet.launch(
            &format!("{space}_web"),
            &format!("policy = 'shared'\nlabels = {{ namespace = '{space}', pod = 'web' }}"),
        )
    });
    let hung = fleet.launch("third_web", "");
    hung.signal(rustix::process::Signal::STOP);
    write(&fleet, "bin/kubectl", KUBECTL);
    fs::set_permissions(fleet.path("bin/kubectl"), PermissionsExt::from_mode(0o755)).unwrap();
    let set = |flags: &str| {
        let mut command = fleet.command(&format!("policy set {flags}"));
        command.env("PATH", fleet.path("bin")).env("RINGFENCE", env!("CARGO_BIN_EXE_ringfence"));
        let output = command.output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let policies = || {
        ["shop_web", "other_web"]
            .map(|name| fleet.json(&format!("status {name}")).1["requested_policy"].clone())
    };

    assert_eq!(
        set("--pods app=web -n shop --dry-run bounce"),
        (0, "shop/web on n1: shared -> bounce would fit, live\n".into())
    );
    assert_eq!(policies(), ["shared"; 2]);
    let (code, text) = set("--pods app=web -n shop --json bounce");
    let report = &serde_json::from_str::<serde_json::Value>(&text).unwrap()[0];
    assert_eq!(
        json!([code, report["pod"], report["node"], report["tenant"]]),
        json!([0, "shop/web", "n1", "shop_web"])
    );
    assert_eq!(policies(), ["bounce", "shared"]);

    let (code, text) = set("--pods app -A --max-failures 9 persistent");
    assert_eq!(code, 1, "{text}");
    for line in [
        "shop/plain on n1: refused: it has no tenant",
        "shop/far on n2: refused: the DaemonSet ringfence-node does not run",
        "shop/new: refused: it has no node yet",
        "shop/kept on n3: failed: kubectl says: pods/exec is forbidden",
        "other/web on n1: shared -> persistent",
    ] {
        assert!(text.contains(line), "{line}: {text}");
    }
    assert_eq!(set("--pods none bounce").0, 3);
    assert_eq!([set("--pods= bounce").0, set("--pods app --save bounce").0], [2; 2]);
}

#[test]
fn one_command_prepares_a_node_and_keeps_what_it_has() {
    const CONTAINERD: &str = "node/etc/containerd/config.toml";
    let fleet = Fleet::new();
    let read = |name| fs::read_to_string(fleet.path(name)).unwrap();
    let prepare = || fleet.run("host kata --root node");
    let own = "# Ours.\r\nversion = 2\r\n";
    write(&fleet, CONTAINERD, own);
    for file in [
        "opt/kata/runtime-rs/bin/containerd-shim-kata-v2",
        "opt/kata/share/defaults/kata-containers/runtime-rs/configuration-clh-runtime-rs.toml",
        "usr/lib/ringfence/cloud-hypervisor",
        "opt/kata/share/kata-containers/vmlinux-ringfence",
    ] {
        let (code, text) = prepare();
        assert!(code == 3 && text.contains(&format!("{file} is missing")), "{text}");
        write(&fleet, &format!("node/{file}"), "# Kata's.");
    }
    write(&fleet, "node/etc/ringfence/host.toml", "version = 1\ncloud_hypervisor = '/bin/it'");
    assert!(prepare().1.contains("policies in [limits]"));
    assert!(read(CONTAINERD) == own && !fleet.path("node/etc/ringfence/kata").exists());

    fs::remove_file(fleet.path("node/etc/ringfence/host.toml")).unwrap();
    assert_eq!(prepare().1.matches("changed").count(), 4);
    assert_eq!(read("node/etc/ringfence/kata/configuration.toml"), "# Kata's.");
    let added = read(CONTAINERD).strip_prefix(own).unwrap().to_owned();
    assert!(
        added.contains(".runtimes.runc]")
            && added.contains("grpc.v1.cri\".containerd.runtimes.kata-ringfence]")
    );
    assert_eq!(prepare(), (0, "the node is ready\n".into()));

    write(
        &fleet,
        CONTAINERD,
        "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.crun]",
    );
    assert_eq!(prepare().0, 0);
    assert!(
        !read(CONTAINERD).contains("runc")
            && read(CONTAINERD).contains("v1.runtime\".containerd.runtimes.kata-")
    );
    let too_wide = read(CONTAINERD).replace("config.hypervisor.kernel_params", "*");
    for (text, cause) in [
        ("disabled_plugins = ['cri']", "needs version 2"),
        ("version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']", "disabled_plugins"),
        (&too_wide, "leave its memory limit"),
    ] {
        write(&fleet, CONTAINERD, text);
        assert!(prepare().1.contains(cause), "{cause}");
    }
}
