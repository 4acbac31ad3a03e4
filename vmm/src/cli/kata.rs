//! `ringfence host kata`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, ensure};
use clap::Args;
use serde_json::json;

use super::output::{Output, plain};
use crate::config::kata::{self, Runtime};
use crate::process::outcome::Ending;
use crate::process::systemd;

/// Prepare this node for pods of the RuntimeClass kata-ringfence
///
/// It configures ringfence, Kata and containerd, and restarts containerd if that has changed. Run it again after you upgrade Kata.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence host kata")]
pub struct Kata {
    /// Which of Kata's runtimes starts the pods
    #[arg(long, value_enum, default_value_t)]
    runtime: Runtime,
    /// Prepare the node's image that is in this folder, and restart nothing
    #[arg(long, value_name = "FOLDER")]
    root: Option<PathBuf>,
}

/// Returns whether the operator has to restart containerd.
fn activate(is_outdated: bool) -> anyhow::Result<bool> {
    let dump = Command::new("containerd").args(["config", "dump"]).output();
    let dump = dump.context("cannot run containerd")?;
    ensure!(
        dump.status.success(),
        "containerd says: {}",
        String::from_utf8_lossy(&dump.stderr).trim()
    );
    kata::check_has_handler(&String::from_utf8_lossy(&dump.stdout))?;
    let restarts =
        is_outdated && systemd::is_init() && systemd::control(&["is-active", "containerd"]).is_ok();
    if restarts {
        systemd::control(&["restart", "containerd"]).context("cannot restart containerd")?;
    }
    Ok(is_outdated && !restarts)
}

impl Kata {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let changes = kata::plan(self.root.as_deref().unwrap_or("/".as_ref()), self.runtime);
        let changes = changes.map_err(|error| Ending::Refused.because(format!("{error:#}")))?;
        changes.iter().try_for_each(kata::Change::make)?;
        let is_outdated = changes.iter().any(|it| it.path.ends_with(kata::CONTAINERD));
        let must_restart = match self.root.is_none().then(|| activate(is_outdated)).transpose() {
            Ok(must_restart) => must_restart == Some(true),
            // Otherwise a second run would find nothing to do, and call the node ready.
            Err(error) => {
                changes.into_iter().try_for_each(kata::Change::undo)?;
                return Err(error.context("the node's files are as they were"));
            }
        };
        let paths = Vec::from_iter(changes.iter().map(|it| &it.path));
        output.print(&json!({ "changed": paths, "restart_containerd": must_restart }), || {
            let lines =
                paths.iter().map(|path| plain(&format!("changed {}", path.display())) + "\n");
            let last = if must_restart { "now restart containerd" } else { "the node is ready" };
            String::from_iter(lines) + last
        })?;
        Ok(Ending::Done)
    }
}
