//! The exporter's DaemonSet, under a real Prometheus.

use std::process::Command;

use ringfence_lab::{Process, host, wait_until};
use serde_json::Value;

use super::cluster::{Block, Pod, apply, follow, guide};

/// Call it while the pods `left` and `right` run.
pub fn check(left: &Pod) {
    follow(Block::Monitoring);
    apply("pod-monitor.yaml", &[]);
    follow(Block::Upgrade);
    let of_node = format!("--field-selector spec.nodeName={}", left.node);
    wait_until("the old exporter has gone", || {
        host::sh(&format!("kubectl -n kube-system get pods {of_node} -o name")).lines().count() == 1
    });
    let exporter = |path: &str| {
        host::sh(&format!(
            "kubectl -n kube-system get pods {of_node} -o jsonpath='{{.items[0]{path}}}'"
        ))
    };
    let (name, address) = (exporter(".metadata.name"), exporter(".status.podIP"));
    let stolen = left.shell.try_sh(&format!("wget -O - http://{address}:9754/metrics 2>&1")).1;
    assert!(stolen.contains("401") && !stolen.contains("left"), "{stolen}");
    let stop =
        format!("kubectl -n kube-system exec {name} -- ringfence stop default_left 2>&1 || true");
    assert!(host::sh(&stop).contains("no tenant called default_left"));

    // This Prometheus is no pod, so it is told where the cluster is, and given the token.
    let settings =
        guide(Block::Scraping).replace("role: pod", "role: pod, kubeconfig_file: /lab/kubeconfig");
    let settings = settings.replace("/etc/prometheus/ringfence-exporter", "/run");
    std::fs::write("/run/prometheus.yml", format!("global: {{scrape_interval: 15s}}\n{settings}"))
        .unwrap();
    host::sh(
        "kubectl -n kube-system get secret ringfence-exporter -o jsonpath='{.data.token}' | base64 -d >/run/token",
    );
    let _prometheus = Process::spawn(Command::new("prometheus").args([
        "--config.file=/run/prometheus.yml",
        "--storage.tsdb.path=/run/series",
        "--web.listen-address=127.0.0.1:9090",
    ]));
    for pod in ["left", "right"] {
        let query = format!(
            r#"ringfence_nic_bytes_total{{namespace="default",pod="{pod}",node=~"host."}} > 0"#
        );
        wait_until(&query, || {
            let answer = host::sh(&format!(
                "curl -s --data-urlencode 'query={query}' 127.0.0.1:9090/api/v1/query || true"
            ));
            serde_json::from_str::<Value>(&answer)
                .is_ok_and(|it| it["data"]["result"][1].is_object())
        });
    }
}
