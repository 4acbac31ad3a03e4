//! The tenant that is to get a guest, as the one that sends it sees it.

use std::io::ErrorKind;

use anyhow::anyhow;

use crate::tenant::snapshot::stream::{Kind, Refused};
use crate::tenant::snapshot::{FramesIn, FramesOut, Link, Manifest, Step};

pub struct Destination {
    pub link: Link,
    pub(super) frames_in: FramesIn,
    pub(super) frames_out: FramesOut,
}

impl Destination {
    pub fn new(link: Link) -> Self {
        Self { frames_in: link.frames_in(Vec::new()), frames_out: link.frames_out(), link }
    }

    pub(super) fn tell(&mut self, step: Step) -> anyhow::Result<()> {
        Ok(self.frames_out.tell(Kind::Step, &step)?)
    }

    pub(super) fn hear(&mut self, step: Step) -> anyhow::Result<()> {
        step.await_on(&mut self.frames_in)
    }

    /// A write fails when the destination has ended, which has usually said why.
    pub(super) fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        let is_broken = error.downcast_ref::<std::io::Error>().is_some_and(|it| {
            matches!(it.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
        });
        let said = is_broken
            .then(|| self.frames_in.frame().err())
            .flatten()
            .filter(|it| it.is::<Refused>());
        match said.unwrap_or(error) {
            error if error.is::<Refused>() => anyhow!("the destination says: {error}"),
            _ if is_broken || !self.link.is_open() => {
                anyhow!("the connection to the destination has broken")
            }
            error => error,
        }
    }

    /// Tells it why no more will come.
    pub fn call_off(&mut self, reason: &str) {
        // One that has gone needs no reason.
        let _ = self.frames_out.tell(Kind::Refusal, &reason);
        self.link.stop_sending();
    }
}

/// Returns when the destination has checked the guest, and is ready for it.
pub fn offer(link: &Link, manifest: &Manifest) -> anyhow::Result<()> {
    let mut destination = Destination::new(link.clone());
    let sent = destination.frames_out.tell(Kind::Manifest, manifest).map_err(Into::into);
    sent.and_then(|()| destination.hear(Step::Ready)).map_err(|error| destination.explain(error))
}
