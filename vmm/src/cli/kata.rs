//! `ringfence host kata`.

use std::path::PathBuf;

use anyhow::Context;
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

impl Kata {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let changes = kata::plan(self.root.as_deref().unwrap_or("/".as_ref()), self.runtime);
        let changes = changes.map_err(|error| Ending::Refused.because(format!("{error:#}")))?;
        changes.iter().try_for_each(kata::Change::make)?;
        let is_outdated =
            self.root.is_none() && changes.iter().any(|it| it.path.ends_with(kata::CONTAINERD));
        let restarts = is_outdated && systemd::is_init();
        if restarts {
            systemd::control(&["try-restart", "containerd"])
                .context("cannot restart containerd")?;
        }
        let paths = Vec::from_iter(changes.iter().map(|it| &it.path));
        let must_restart = is_outdated && !restarts;
        output.print(&json!({ "changed": paths, "restart_containerd": must_restart }), || {
            let lines =
                paths.iter().map(|path| plain(&format!("changed {}", path.display())) + "\n");
            let last = if must_restart { "now restart containerd" } else { "the node is ready" };
            String::from_iter(lines) + last
        })?;
        Ok(Ending::Done)
    }
}
