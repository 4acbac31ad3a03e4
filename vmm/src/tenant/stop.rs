//! How a tenant ends: by its guest's own power-off if that comes in time, and else by a cut.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use ringfence_backend::iommu::events::Event;
use ringfence_policies::options::format_duration;
use tokio::signal::unix::{SignalKind, signal};

use super::Tenant;
use super::patience::Patience;
use super::status::End;
use crate::process::heirlooms;
use crate::process::outcome::Ending;
use crate::process::signals::ignores_hangups;
use crate::process::threads::on_a_thread;

const GLANCE: Duration = Duration::from_millis(50);
/// A guest that is still booting misses a press.
pub(super) const PRESS_PAUSE: Duration = Duration::from_secs(1);
/// `timeout` and `sudo` can deliver one signal twice.
const ECHO: Duration = Duration::from_millis(100);
const CUT_PATIENCE: Duration = Duration::from_secs(20);
/// The time for clients to get the last event of a tenant whose engine is stuck.
const LAST_EVENT_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Stop {
    pub timeout: Option<Duration>,
    began: OnceLock<Instant>,
    failure: OnceLock<(Ending, String)>,
}

impl Stop {
    pub fn new(timeout: Option<Duration>) -> Self {
        let (began, failure) = Default::default();
        Self { timeout, began, failure }
    }

    pub fn has_begun(&self) -> bool {
        self.began.get().is_some()
    }
}

/// Call it within the runtime.
pub fn stop_on_signals(tenant: &Arc<Tenant>) -> io::Result<()> {
    // A hangup is no second signal, because systemd sends one right after SIGTERM.
    let hangup = (!ignores_hangups()).then_some((SignalKind::hangup(), false));
    let insistent = [SignalKind::terminate(), SignalKind::interrupt()].map(|kind| (kind, true));
    for (kind, insists) in insistent.into_iter().chain(hangup) {
        let (mut signals, tenant) = (signal(kind)?, tenant.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                if insists && tenant.stop.began.get().is_some_and(|it| it.elapsed() > ECHO) {
                    tenant.cut_off_early("at a second signal").await;
                }
                tenant.begin_stop();
            }
        });
    }
    Ok(())
}

impl Tenant {
    /// Call it within the runtime. It does nothing the second time.
    pub fn begin_stop(self: &Arc<Self>) {
        if self.stop.began.set(Instant::now()).is_ok() {
            self.life.note_stopping();
            tokio::spawn(self.clone().await_power_off());
        }
    }

    /// Returns the time that the guest has had. `begin` is called once its activity has been noted.
    async fn run_out_of_patience(
        self: &Arc<Self>,
        timeout: Option<Duration>,
        begin: impl FnOnce() + Send + 'static,
    ) -> Duration {
        let tenant = self.clone();
        let wait = move || {
            let mut patience = Patience::new(&tenant, timeout);
            begin();
            loop {
                match patience.spent(&tenant) {
                    Some(time) => return time,
                    None => thread::sleep(GLANCE),
                }
            }
        };
        on_a_thread(wait).await.unwrap_or_else(|failure| {
            log::error!("cannot wait for the guest: {failure:#}");
            Duration::ZERO
        })
    }

    async fn await_power_off(self: Arc<Self>) {
        if self.stop.timeout == Some(Duration::ZERO) {
            return self.cut_off().await;
        }
        let (engine, life) = (self.engine.clone(), self.life.clone());
        let press = move || {
            life.events.push(Event::Stopping);
            while life.can_power_off() && engine.press_power_button() {
                thread::sleep(PRESS_PAUSE);
            }
            engine.stop();
        };
        let start_pressing = || {
            if let Err(error) = thread::Builder::new().name("stop".into()).spawn(press) {
                log::error!("cannot press the guest's power button: {error}");
            }
        };
        let time =
            format_duration(self.run_out_of_patience(self.stop.timeout, start_pressing).await);
        self.cut_off_early(&format!("{time} after its power button was pressed")).await;
    }

    /// Stops after a failure that leaves the guest time to power off. Somebody waits for it, so no timeout
    /// makes that time longer than the default.
    pub async fn stop_for(self: Arc<Self>, ending: Ending, reason: String) {
        log::warn!("{reason}, so the tenant stops");
        self.stop.failure.get_or_init(|| (ending, reason));
        self.begin_stop();
        self.run_out_of_patience(None, || {}).await;
        self.cut_off().await;
    }

    async fn cut_off_early(&self, when: &str) {
        let reason =
            format!("the guest was cut off {when}, and has lost what it had not written yet");
        self.fail(Ending::TimedOut, reason).await;
    }

    pub async fn cut_off(&self) {
        self.engine.stop();
        tokio::time::sleep(CUT_PATIENCE).await;
        let lost = "the guest was cut off, and has lost what it had not written yet";
        let (ending, reason) = self.stop.failure.get_or_init(|| (Ending::TimedOut, lost.into()));
        log::error!("{reason}; its engine did not stop within {CUT_PATIENCE:?}");
        self.announce_end(End { exit_code: *ending as u8, reason: Some(reason.clone()) });
        tokio::time::sleep(LAST_EVENT_PAUSE).await;
        ending.at_once();
    }

    pub async fn fail(&self, ending: Ending, reason: String) {
        // The guest was in time. Its console is still being written, or its RAM unpinned.
        if ending == Ending::TimedOut && self.life.has_ended() {
            return self.engine.stop();
        }
        self.stop.failure.get_or_init(|| (ending, reason));
        self.cut_off().await;
    }

    /// Gives the tenant its exit code, whatever its engine then says.
    pub(super) fn note_end(&self, ending: Ending, reason: &str) {
        self.stop.failure.get_or_init(|| (ending, reason.into()));
    }

    pub(super) fn end_with(&self, ending: Ending, reason: &str) {
        self.note_end(ending, reason);
        self.engine.stop();
    }

    pub fn is_not_stopping(self: &Arc<Self>) -> impl Fn() -> bool + Send + use<> {
        let tenant = self.clone();
        move || !tenant.stop.has_begun() && !tenant.has_failed()
    }

    pub fn has_failed(&self) -> bool {
        self.stop.failure.get().is_some()
    }

    /// Turns the engine's exit code into the tenant's, and records that as the last event.
    pub fn conclude(&self, of_engine: anyhow::Result<u8>) -> anyhow::Result<u8> {
        let verdict = match self.stop.failure.get() {
            Some((ending, reason)) => Err(ending.because(reason)),
            None => of_engine.and_then(|code| self.life.verdict(code)),
        };
        let verdict = verdict.and_then(|code| {
            let would_restart = self.launched.restartable && code == Ending::Restartable as u8;
            anyhow::ensure!(
                !would_restart,
                "the guest's exit code is {code}, which --restartable keeps for a PCIe error"
            );
            Ok(code)
        });
        self.announce_end(End::of(&verdict));
        verdict
    }

    fn announce_end(&self, end: End) {
        self.last_words.lock().take().iter_mut().for_each(|it| self.save(it, Some(end.clone())));
        self.life.events.push(match heirlooms::are_ours() {
            true => Event::Ended { exit_code: end.exit_code, reason: end.reason },
            false => Event::Upgraded,
        });
    }
}
