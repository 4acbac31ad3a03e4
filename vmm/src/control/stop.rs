//! How a tenant ends: by its guest's own power-off if that comes in time, and else by a cut.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use ringfence_backend::iommu::events::Event;
use ringfence_policies::options::format_duration;
use tokio::signal::unix::{SignalKind, signal};

use super::Tenant;
use crate::outcome::Ending;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// A guest that is still booting misses a press.
pub(super) const PRESS_PAUSE: Duration = Duration::from_secs(1);
/// `timeout` and `sudo` can deliver one signal twice.
const ECHO: Duration = Duration::from_millis(100);
const CUT_PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Stop {
    pub timeout: Duration,
    began: OnceLock<Instant>,
    failure: OnceLock<(Ending, String)>,
}

impl Stop {
    pub fn new(timeout: Option<Duration>) -> Self {
        let (began, failure) = Default::default();
        Self { timeout: timeout.unwrap_or(DEFAULT_TIMEOUT), began, failure }
    }

    pub fn has_begun(&self) -> bool {
        self.began.get().is_some()
    }
}

/// As under `nohup`.
fn ignores_hangups() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (libc::SIGHUP - 1) & 1 == 1)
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

    async fn await_power_off(self: Arc<Self>) {
        if self.stop.timeout.is_zero() {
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
        if let Err(error) = thread::Builder::new().name("stop".into()).spawn(press) {
            log::error!("cannot press the guest's power button: {error}");
        }
        tokio::time::sleep(self.stop.timeout).await;
        let timeout = format_duration(self.stop.timeout);
        self.cut_off_early(&format!("{timeout} after its power button was pressed")).await;
    }

    /// For a failure that leaves the guest time to power off. Somebody waits for it, so that time is short.
    pub async fn stop_for(self: Arc<Self>, reason: String) {
        log::warn!("{reason}, so the tenant stops");
        self.stop.failure.get_or_init(|| (Ending::Failed, reason));
        self.begin_stop();
        tokio::time::sleep(DEFAULT_TIMEOUT).await;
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
        let (ending, reason) =
            self.stop.failure.get_or_init(|| (Ending::Failed, "the guest was cut off".into()));
        log::error!("{reason}; its engine did not stop within {CUT_PATIENCE:?}");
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

    pub fn has_failed(&self) -> bool {
        self.stop.failure.get().is_some()
    }

    /// For when the engine has ended with this exit code. Returns the tenant's, which it has told its streams.
    pub fn conclude(&self, of_engine: anyhow::Result<u8>) -> anyhow::Result<u8> {
        let verdict = match self.stop.failure.get() {
            Some((ending, reason)) => Err(ending.because(reason)),
            None => of_engine.and_then(|code| self.life.verdict(code)),
        };
        self.life.events.push(match &verdict {
            Ok(code) => Event::Ended { exit_code: *code, reason: None },
            Err(error) => Event::Ended {
                exit_code: Ending::of(error) as u8,
                reason: Some(format!("{error:#}")),
            },
        });
        self.streams.finish();
        verdict
    }
}
