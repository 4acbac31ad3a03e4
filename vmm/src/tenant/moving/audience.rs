//! Whoever has asked for a move, and hears how it goes.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::process::outcome::Ending;
use crate::tenant::Tenant;
use crate::tenant::snapshot::stream::Kind;
use crate::tenant::snapshot::{FramesOut, Link, Manifest, Report, Step};

type Answer<'a> = Box<dyn FnOnce(Result<&Report, &anyhow::Error>) + 'a>;

pub struct Audience<'a> {
    tenant: Arc<Tenant>,
    /// The operator's command, which calls the move off by ending.
    command: Option<(Link, Mutex<FramesOut>)>,
    /// In its place, how to answer a client of the API socket.
    answer: Mutex<Option<Answer<'a>>>,
}

impl<'a> Audience<'a> {
    pub fn command(tenant: &Arc<Tenant>, link: &Link) -> Self {
        link.wait_only_while(tenant.is_not_stopping());
        let command = Some((link.clone(), link.frames_out().into()));
        Self { tenant: tenant.clone(), command, answer: Mutex::default() }
    }

    pub fn client(tenant: &Arc<Tenant>, answer: Answer<'a>) -> Self {
        Self { tenant: tenant.clone(), command: None, answer: Some(answer).into() }
    }

    pub fn is_not_stopping(&self) -> impl Fn() -> bool + Send + use<> {
        self.tenant.is_not_stopping()
    }

    pub fn is_wanted(&self) -> impl Fn() -> bool + Send + use<> {
        let (is_not_stopping, link) =
            (self.is_not_stopping(), self.command.as_ref().map(|it| it.0.clone()));
        move || is_not_stopping() && link.as_ref().is_none_or(Link::is_open)
    }

    /// A command that has gone is noticed by [`Self::is_wanted`].
    fn tell(&self, kind: Kind, value: &impl serde::Serialize) {
        self.command.iter().for_each(|(_, out)| _ = out.lock().tell(kind, value));
    }

    pub fn describe(&self, manifest: &Manifest) {
        self.tell(Kind::Manifest, manifest);
    }

    pub fn show(&self, step: Step) {
        self.tell(Kind::Step, &step);
    }

    pub fn succeed(&self, report: &Report) {
        self.tell(Kind::Report, report);
        self.answer.lock().take().into_iter().for_each(|answer| answer(Ok(report)));
    }

    /// An error that is [`Ending::Refused`] promises that the guest runs as before.
    pub fn fail(&self, error: &anyhow::Error) {
        let reason = format!("{error:#}");
        match Ending::of(error) {
            Ending::Refused => self.tell(Kind::Refusal, &reason),
            _ => self.show(Step::Failed(reason)),
        }
        self.answer.lock().take().into_iter().for_each(|answer| answer(Err(error)));
    }
}

/// For an error that has changed nothing.
pub fn refusal(error: anyhow::Error) -> anyhow::Error {
    Ending::Refused.because(format!("{error:#}"))
}
