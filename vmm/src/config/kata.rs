//! The files that make Kata start ringfence on a node.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use toml::{Table, Value};

use super::host_file::{self, HostConfig};
use super::tenant_file::save::replace;
use super::toml_text::Text;

pub const CONTAINERD: &str = "etc/containerd/config.toml";
const OUR_KATA: &str = "etc/ringfence/kata";
const KATAS_DEFAULTS: &str = "opt/kata/share/defaults/kata-containers";
const HANDLER: &str = "kata-ringfence";
/// The only annotation that reaches Kata. It obeys some others whatever its own configuration says.
const ANNOTATION: &str = "io.katacontainers.config.hypervisor.kernel_params";
const UNCHECKED_ANNOTATIONS: &str = "io.katacontainers.config.runtime.";

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Runtime {
    #[default]
    #[value(name = "runtime-rs")]
    Rust,
    /// The Go runtime, for VFs that are the pods' own interfaces
    Go,
    /// The Go runtime, for VFs that the pods get as devices
    GoDevices,
}

impl Runtime {
    /// Its shim, and its configuration for cloud-hypervisor.
    fn files(self) -> [&'static str; 2] {
        match self {
            Self::Rust => [
                "opt/kata/runtime-rs/bin/containerd-shim-kata-v2",
                "runtime-rs/configuration-clh-runtime-rs.toml",
            ],
            _ => ["opt/kata/bin/containerd-shim-kata-v2", "configuration-clh.toml"],
        }
    }
}

pub struct Change {
    pub path: PathBuf,
    /// `None` removes the file.
    contents: Option<Vec<u8>>,
    before: Option<Vec<u8>>,
}

impl Change {
    pub fn undo(self) -> anyhow::Result<()> {
        Self { path: self.path, contents: self.before, before: self.contents }.make()
    }

    pub fn make(&self) -> anyhow::Result<()> {
        let make = || match &self.contents {
            None => Ok(fs::remove_file(&self.path)?),
            Some(contents) if self.path.exists() => replace(&self.path, contents),
            Some(contents) => {
                self.path.parent().map(fs::create_dir_all).transpose()?;
                Ok(fs::write(&self.path, contents)?)
            }
        };
        make().with_context(|| format!("cannot change {}", self.path.display()))
    }
}

fn strings(list: Option<&Value>) -> impl Iterator<Item = &str> {
    list.and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

/// The name of the plug-in that runs pods, and its table of runtimes.
fn runtimes_in(file: &Table) -> anyhow::Result<(&'static str, Option<&Value>)> {
    let plugin = match file.get("version").and_then(Value::as_integer) {
        Some(2) => "io.containerd.grpc.v1.cri",
        Some(3..) => "io.containerd.cri.v1.runtime",
        _ => bail!("it needs version 2 or later; `containerd config dump` prints it in that form"),
    };
    ensure!(
        !strings(file.get("disabled_plugins")).any(|it| it == plugin || it.ends_with("cri")),
        "it cannot run pods; take the CRI plug-in out of disabled_plugins"
    );
    let runtimes = || file.get("plugins")?.get(plugin)?.get("containerd")?.get("runtimes");
    Ok((plugin, runtimes()))
}

/// `dump` is what containerd makes of its files.
pub fn check_has_handler(dump: &str) -> anyhow::Result<()> {
    ensure!(
        runtimes_in(&dump.parse()?)?.1.is_some_and(|it| it.get(HANDLER).is_some()),
        "a file in the imports of /{CONTAINERD} replaces its settings for pods; move those settings into /{CONTAINERD}"
    );
    Ok(())
}

/// Only what is missing is added, so the operator's own settings and comments stay.
fn with_handler(mut text: Text, shim: &str) -> anyhow::Result<Vec<u8>> {
    let file: Table = text.content.parse()?;
    let (plugin, runtimes) = runtimes_in(&file)?;
    if let Some(handler) = runtimes.and_then(|it| it.get(HANDLER)) {
        ensure!(
            handler.get("runtime_path").and_then(Value::as_str) == Some(&format!("/{shim}")),
            "its runtime {HANDLER} does not run /{shim}; remove that table, or give another --runtime"
        );
        let is_too_wide = |pattern: &str| {
            pattern
                .split_once('*')
                .is_some_and(|(start, _)| UNCHECKED_ANNOTATIONS.starts_with(start))
        };
        ensure!(
            !strings(handler.get("pod_annotations")).any(is_too_wide),
            "its runtime {HANDLER} lets a pod leave its memory limit; set pod_annotations = [\"{ANNOTATION}\"]"
        );
        return Ok(text.to_bytes());
    }
    let table = format!("plugins.\"{plugin}\".containerd.runtimes");
    // A file that lists any runtime loses the built-in one.
    if runtimes.is_none() {
        text.content += &format!("\n[{table}.runc]\nruntime_type = \"io.containerd.runc.v2\"\n");
    }
    text.content += &format!(
        r#"
[{table}.{HANDLER}]
runtime_type = "io.containerd.kata.v2"
runtime_path = "/{shim}"
privileged_without_host_devices = true
pod_annotations = ["{ANNOTATION}"]
options = {{ ConfigPath = "/{OUR_KATA}/configuration.toml" }}
"#
    );
    text.content.parse::<Table>().context("it cannot take another runtime")?;
    Ok(text.to_bytes())
}

/// Other tenants may depend on a file that is there, so it is never changed.
fn check_host_file(path: &Path) -> anyhow::Result<()> {
    let config = HostConfig::parse(&Text::read(path)?)?;
    ensure!(
        config.cloud_hypervisor.is_some(),
        "add cloud_hypervisor = \"/opt/kata/bin/cloud-hypervisor\", or the path of another"
    );
    ensure!(
        config.limits.policy_names().is_some(),
        "any pod can ask for a policy, so list those that it may have, as policies in [limits]"
    );
    Ok(())
}

/// Returns the files that have to change below this root. It changes none.
pub fn plan(root: &Path, runtime: Runtime) -> anyhow::Result<Vec<Change>> {
    let [shim, defaults] = runtime.files();
    let defaults = format!("{KATAS_DEFAULTS}/{defaults}");
    for (file, fix) in [
        (shim, "install Kata in /opt/kata, or give another --runtime"),
        (&defaults, "install Kata with its support for cloud-hypervisor"),
        ("usr/lib/ringfence/cloud-hypervisor", "install ringfence's package"),
        (
            "opt/kata/share/kata-containers/vmlinux-ringfence",
            "build Kata's kernel with the frontend and your NIC's driver, as docs/kata.md describes",
        ),
    ] {
        ensure!(root.join(file).exists(), "{} is missing; {fix}", root.join(file).display());
    }
    let in_kata = |name| root.join(OUR_KATA).join(name);
    let (containerd, host_file) = (root.join(CONTAINERD), root.join(&host_file::DEFAULT_PATH[1..]));
    let text =
        if containerd.exists() { Text::read(&containerd) } else { Text::decode(b"version = 2\n") };
    let handler = text.and_then(|text| with_handler(text, shim));
    let handler = handler.with_context(|| containerd.display().to_string())?;
    let interfaces = include_bytes!("../../../ci/packaging/fleet/kata-go-interfaces.toml");
    let mut files = vec![
        (in_kata("configuration.toml"), Some(fs::read(root.join(defaults))?)),
        (
            in_kata("config.d/50-ringfence.toml"),
            Some(include_bytes!("../../../ci/packaging/fleet/kata.toml").into()),
        ),
        (
            in_kata("config.d/60-interfaces.toml"),
            (runtime == Runtime::Go).then(|| interfaces.into()),
        ),
    ];
    if host_file.exists() {
        check_host_file(&host_file).with_context(|| host_file.display().to_string())?;
    } else {
        files.push((
            host_file,
            Some(include_bytes!("../../../ci/packaging/fleet/host.toml").into()),
        ));
    }
    // Last, because pods can use the handler from then on.
    files.push((containerd, Some(handler)));
    let change = |(path, contents)| Change { before: fs::read(&path).ok(), path, contents };
    Ok(files.into_iter().map(change).filter(|it| it.before != it.contents).collect())
}
