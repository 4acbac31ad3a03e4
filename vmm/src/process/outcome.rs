//! The ways in which a command fails, which its exit code tells apart.

use std::fmt;
use std::sync::OnceLock;

/// The program's own way to end. Tests and fuzzers have none.
pub static END_PROCESS: OnceLock<fn(i32) -> !> = OnceLock::new();

/// A failure that another process of the same command reports.
#[derive(Debug)]
pub struct ReportedElsewhere;

impl fmt::Display for ReportedElsewhere {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("the tenant did not start")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Done = 0,
    Failed = 1,
    // 2 is for a command line that makes no sense.
    /// Nothing was changed.
    Refused = 3,
    TimedOut = 4,
    /// A device has failed, and a new start may cure that. It is `EX_TEMPFAIL` of sysexits.h.
    Restartable = 75,
}

#[derive(Debug)]
struct Ended(Ending, String);

impl fmt::Display for Ended {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.1)
    }
}

impl std::error::Error for Ended {}

impl Ending {
    pub fn because(self, reason: impl Into<String>) -> anyhow::Error {
        Ended(self, reason.into()).into()
    }

    /// The end of the process ends the guest and closes its devices, whatever is stuck.
    pub fn at_once(self) {
        if let Some(end_process) = END_PROCESS.get() {
            crate::process::logging::flush();
            end_process(self as i32);
        }
    }

    pub fn of(error: &anyhow::Error) -> Self {
        error.downcast_ref::<Ended>().map_or(Self::Failed, |ended| ended.0)
    }
}

impl From<Ending> for std::process::ExitCode {
    fn from(ending: Ending) -> Self {
        (ending as u8).into()
    }
}
