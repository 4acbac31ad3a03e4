//! The Kubernetes pod that a stand-in runs. Kata tells its VMM nothing of it, but its shim is our
//! parent, and works in the sandbox's bundle.

use std::fs::File;
use std::io::{BufReader, Read};
use std::os::unix::process::parent_id;
use std::path::Path;

use serde_json::Value;

use crate::config::{Label, TenantSpec};
use crate::process::{TenantName, socket};

/// Kubernetes allows 256 KiB of annotations.
const MAX_SPECIFICATION: u64 = 4 << 20;
/// The length that a name keeps when a process id is added.
const STEM: usize = 56;

pub struct Pod {
    namespace: String,
    name: String,
}

/// What the name of a pod's tenant always starts with.
pub fn name_stem(namespace: &str, pod: &str) -> String {
    format!("{namespace}_{pod}").chars().take(STEM).collect()
}

impl Pod {
    pub fn of_caller() -> Option<Self> {
        Self::in_bundle(format!("/proc/{}/cwd", parent_id()).as_ref())
    }

    fn in_bundle(folder: &Path) -> Option<Self> {
        // Opening a pipe would wait for its writer.
        let file = File::open(Some(folder.join("config.json")).filter(|it| it.is_file())?).ok()?;
        let specification: Value =
            serde_json::from_reader(BufReader::new(file.take(MAX_SPECIFICATION))).ok()?;
        let annotation = |key| {
            Some(
                specification["annotations"][format!("io.kubernetes.cri.sandbox-{key}")]
                    .as_str()?
                    .into(),
            )
        };
        Some(Self { namespace: annotation("namespace")?, name: annotation("name")? })
    }

    /// Gives the tenant the pod's name and labels, unless it has its own.
    pub fn name_tenant(&self, spec: &mut TenantSpec) {
        let name = || self.name_unless(socket::is_running, std::process::id());
        spec.name = spec.name.take().or_else(name);
        for Label { key, value } in self.labels() {
            spec.labels.entry(key).or_insert(value);
        }
    }

    /// No name of Kubernetes has an underscore. A pod's last sandbox may still be ending.
    fn name_unless(&self, is_taken: impl Fn(&TenantName) -> bool, pid: u32) -> Option<TenantName> {
        let whole = format!("{}_{}", self.namespace, self.name);
        let own = || format!("{}_{pid}", name_stem(&self.namespace, &self.name)).parse().ok();
        whole.parse().ok().filter(|name| !is_taken(name)).or_else(own)
    }

    fn labels(&self) -> impl Iterator<Item = Label> {
        let labels = [format!("namespace={}", self.namespace), format!("pod={}", self.name)];
        labels.into_iter().filter_map(|label| label.parse().ok())
    }
}

#[test]
fn a_pod_names_its_tenant_if_it_can() {
    let bundle = tempfile::tempdir().unwrap();
    let name = |pod: &str, is_taken| {
        let annotations = serde_json::json!({ "annotations": {
            "io.kubernetes.cri.sandbox-namespace": "shop", "io.kubernetes.cri.sandbox-name": pod,
        } });
        std::fs::write(bundle.path().join("config.json"), annotations.to_string()).unwrap();
        Pod::in_bundle(bundle.path())
            .unwrap()
            .name_unless(|_| is_taken, 4194304)
            .map(|it| it.to_string())
    };
    assert!(Pod::in_bundle(bundle.path()).is_none());
    assert_eq!(name("web-0", false).unwrap(), "shop_web-0");
    assert_eq!(name("web-0", true).unwrap(), "shop_web-0_4194304");
    assert_eq!(name(&"x".repeat(253), false).unwrap(), format!("shop_{}_4194304", "x".repeat(51)));
    assert_eq!(name("../../etc", false), None);
}
