//! What the two sides of a move tell each other. docs/moving.md has the order.

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use super::FramesIn;
use super::stream::{Kind, misplaced};
use crate::host::disk::Stamp;

#[derive(Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// The destination has passed all checks, and can take pages.
    Ready,
    /// The guest has not made the switch that the manifest names, and moves under its own policy.
    Unswitched,
    /// The source asks for this to be sent back, to learn when the pages ahead of it have arrived.
    Echo,
    /// The guest has stopped its devices.
    Parked,
    /// The source has let go of the disks, which are as these stamps say.
    Released(Vec<Stamp>),
    /// The destination has the whole guest, and has not let it run.
    Loaded,
    /// The source will not run the guest again by itself.
    Go,
    /// The destination is about to run the guest.
    Going,
    Running,
    /// The guest has started its devices, or why it has not.
    Woken(Option<String>),
    /// The guest has its own policy again, or why it has not.
    Settled(Option<String>),
    /// The source tells the operator's command how many bytes of this round it has looked at.
    Progress {
        round: u32,
        done: u64,
        total: u64,
    },
    /// The source tells that command of a failure after which the guest may not run as before.
    Failed(String),
}

impl Step {
    pub fn await_on(self, frames: &mut FramesIn) -> anyhow::Result<()> {
        ensure!(frames.json::<Self>(Kind::Step)? == self, misplaced(Kind::Step));
        Ok(())
    }
}
