//! Man pages and shell completions, for whoever packages ringfence.

use std::fs;
use std::path::PathBuf;

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Cli;
use crate::process::outcome::Ending;

/// Write the man pages and the shell completions
#[derive(Args)]
#[command(hide = true, after_help = "Example:\n  ringfence manual /usr/local/share")]
pub struct Manual {
    /// A folder that is laid out as /usr/share is
    share: PathBuf,
}

impl Manual {
    pub fn execute(self) -> anyhow::Result<Ending> {
        let folder = |name| {
            let folder = self.share.join(name);
            fs::create_dir_all(&folder).map(|()| folder)
        };
        clap_mangen::generate_to(Cli::with_keys(), folder("man/man1")?)?;
        for (shell, name) in [
            (Shell::Bash, "bash-completion/completions"),
            (Shell::Zsh, "zsh/vendor-completions"),
            (Shell::Fish, "fish/vendor_completions.d"),
        ] {
            clap_complete::generate_to(shell, &mut Cli::command(), "ringfence", folder(name)?)?;
        }
        Ok(Ending::Done)
    }
}
