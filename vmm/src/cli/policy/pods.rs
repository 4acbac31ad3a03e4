//! Switching the tenants of Kubernetes pods. kubectl runs this command in ringfence's pod on each node, so
//! the cluster decides who may.

use std::process::{Output, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use serde::Deserialize;
use serde_json::Value;
use tokio::process::Command;

use super::job::{Job, Report};
use crate::config::vm_json::items;
use crate::engines::cloud_hypervisor::pod::name_stem;
use crate::process::outcome::Ending;

/// As `node.yaml` has them.
const AGENTS_NAMESPACE: &str = "--namespace=ringfence";
const AGENTS: &str = "--selector=app.kubernetes.io/name=ringfence-node";
/// For kubectl to reach the cluster, and a node through that.
const CLUSTER_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Selection {
    /// The Kubernetes pods that this label selector picks, on all nodes, in place of names. It runs kubectl
    #[arg(long, value_name = "SELECTOR", conflicts_with_all = ["label", "save", "trial"], value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub pods: Option<String>,
    /// The namespace of those pods [default: kubectl's]
    #[arg(long, short, requires = "pods")]
    namespace: Option<String>,
    /// Pick the pods of every namespace
    #[arg(long, short = 'A', requires = "pods", conflicts_with = "namespace")]
    all_namespaces: bool,
}

#[derive(Clone)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    /// ringfence's own pod on that node.
    agent: Option<String>,
}

/// `work` is how long the node itself may take.
async fn kubectl(arguments: &[&str], work: Duration) -> anyhow::Result<Output> {
    let mut command = Command::new("kubectl");
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(CLUSTER_PATIENCE + work, output).await;
    let output =
        output.map_err(|_| Ending::TimedOut.because("kubectl has got no answer in time"))?;
    output.context("cannot run kubectl")
}

fn complaint(output: &Output) -> String {
    format!("kubectl says: {}", String::from_utf8_lossy(&output.stderr).trim())
}

async fn list(flags: &[&str]) -> anyhow::Result<Vec<Pod>> {
    let output =
        kubectl(&[&["get", "pods", "--output=json"], flags].concat(), Duration::ZERO).await?;
    ensure!(output.status.success(), complaint(&output));
    let pod = |pod: &Value| {
        let text = |pointer| Some(pod.pointer(pointer)?.as_str()?.to_owned());
        let (namespace, name) = (text("/metadata/namespace")?, text("/metadata/name")?);
        Some(Pod { namespace, name, node: text("/spec/nodeName"), agent: None })
    };
    let all: Value =
        serde_json::from_slice(&output.stdout).context("kubectl has printed no JSON")?;
    items(&all["items"]).iter().map(|it| pod(it).context("a pod has no name")).collect()
}

impl Selection {
    /// Pods that have ended are left out.
    pub async fn find(&self, selector: &str) -> anyhow::Result<Vec<Pod>> {
        let selector = format!("--selector={selector}");
        let namespace = self.namespace.as_ref().map(|it| format!("--namespace={it}"));
        let mut flags =
            vec![&*selector, "--field-selector=status.phase!=Succeeded,status.phase!=Failed"];
        flags.extend(namespace.as_deref().or(self.all_namespaces.then_some("--all-namespaces")));
        let mut pods = list(&flags).await?;
        ensure!(
            !pods.is_empty(),
            "no pod has those labels; `kubectl get pods --show-labels` shows them"
        );
        let agents =
            list(&[AGENTS_NAMESPACE, AGENTS, "--field-selector=status.phase=Running"]).await?;
        for pod in &mut pods {
            pod.agent = agents.iter().find(|it| it.node == pod.node).map(|it| it.name.clone());
        }
        Ok(pods)
    }
}

impl Pod {
    pub async fn switch(&self, job: &Job) -> anyhow::Result<Report> {
        let refused = |reason: &str| Ending::Refused.because(reason);
        self.node.as_ref().ok_or_else(|| refused("it has no node yet"))?;
        let agent = self.agent.as_ref();
        let agent = agent
            .ok_or_else(|| refused("the DaemonSet ringfence-node does not run on its node"))?;
        let command = [
            format!("--label=namespace={}", self.namespace),
            format!("--label=pod={}", self.name),
            format!("--name-prefix={}", name_stem(&self.namespace, &self.name)),
            format!("--timeout={}ms", job.timeout.as_millis()),
            job.policy.to_string(),
        ];
        let mut words =
            vec!["exec", AGENTS_NAMESPACE, agent, "--", "ringfence", "policy", "set", "--json"];
        words.extend(command.iter().map(String::as_str).chain(job.dry_run.then_some("--dry-run")));
        // The node first asks for the labels, and then switches.
        let output = kubectl(&words, 2 * job.timeout).await?;
        // A pod whose sandbox is being replaced has two tenants for a moment.
        if let Ok(reports) = serde_json::from_slice::<Vec<Report>>(&output.stdout) {
            let worst = reports.into_iter().max_by_key(|it| it.reason.is_some());
            return worst.context("its node has reported nothing");
        }
        let failure: Value =
            serde_json::from_slice(&output.stdout).map_err(|_| anyhow!(complaint(&output)))?;
        Err(match Ending::deserialize(&failure["outcome"])? {
            Ending::Refused => {
                refused("it has no tenant, because it has not started or has another RuntimeClass")
            }
            ending => ending.because(failure["reason"].as_str().unwrap_or_default()),
        })
    }
}
