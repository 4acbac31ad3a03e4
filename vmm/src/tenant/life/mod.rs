//! A guest's life, on either engine: its boots, crashes, pauses and end. Engines tell it what has
//! happened, and ask it what is to follow.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::events::{Event, Events};
use ringfence_backend::iommu::{Crash, CrashWatcher};
use ringfence_policies::options::format_duration;
use serde::{Deserialize, Serialize};

use crate::process::outcome::Ending;
use crate::tenant::console::Console;

mod story;

use story::Story;

/// What the operator wants of a guest that does not simply power off.
#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub no_reboot: bool,
    pub timeout: Option<Duration>,
    pub require_exit_code: bool,
    /// False if a guest comes only when a client or another VMM brings one.
    pub boots_a_guest: bool,
    /// Whether the guest comes from elsewhere. It may have a machine here, and yet stay there.
    pub takes_a_guest_in: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum GuestState {
    /// Before its first boot, or after a client has shut it down.
    Off,
    #[default]
    Running,
    Paused,
    Crashed,
    /// Held back in a reboot loop.
    Rebooting,
}

impl GuestState {
    pub const ALL: [(&str, Self); 5] = [
        ("off", Self::Off),
        ("running", Self::Running),
        ("paused", Self::Paused),
        ("crashed", Self::Crashed),
        ("rebooting", Self::Rebooting),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].0
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LifeStatus {
    pub guest_state: GuestState,
    pub boots: u64,
    pub crashes: u64,
    /// Why the guest has crashed, while it is in that state.
    pub crash: Option<String>,
}

#[derive(Default)]
pub struct Life {
    rules: Rules,
    pub console: Arc<Console>,
    pub events: Events,
    story: Mutex<Story>,
}

/// What engines tell.
impl Life {
    pub fn new(rules: Rules) -> Arc<Self> {
        Arc::new(Self { rules, ..Self::default() })
    }

    fn tell<T>(&self, change: impl FnOnce(&mut Story, Instant) -> T) -> T {
        let (mut story, now) = (self.story.lock(), Instant::now());
        story.end_delay_if_due(now);
        let was_paused = story.state() == GuestState::Paused;
        let value = change(&mut story, now);
        match (was_paused, story.state()) {
            (false, GuestState::Paused) => self.events.push(Event::Paused),
            (true, GuestState::Running) => self.events.push(Event::Resumed),
            _ => {}
        }
        value
    }

    pub fn note_boot(&self) {
        if self.tell(|story, _| story.has_ended() && !story.has_ended_by_reset) {
            // A client boots it again.
            *self.console.clues.lock() = Default::default();
        }
        let Some(boots) = self.tell(Story::boot) else { return };
        self.events.push(Event::Booted { boots });
        if boots == 1 && !self.rules.takes_a_guest_in {
            self.say_ready();
        }
    }

    pub fn say_ready(&self) {
        crate::process::systemd::say_ready()
            .unwrap_or_else(|error| log::warn!("cannot tell systemd: {error}"));
    }

    fn describe_crash(&self, told: Option<Crash>) -> String {
        match (self.console.clues.lock().panic(), told) {
            (Some(message), _) => format!("the guest's kernel has panicked: {message}"),
            (None, Some(Crash::Dump)) => "the guest's kernel has crashed into kdump".into(),
            (None, _) => "the guest's kernel has panicked".into(),
        }
    }

    fn announce_crash(&self, reason: String) {
        guest_warn!("{reason}");
        self.events.push(Event::Crashed { reason });
    }

    /// `None` is a panic that only the console has shown.
    fn note_crash(&self, told: Option<Crash>) {
        let reason = self.describe_crash(told);
        if self.tell(|story, now| story.crash(told, reason.clone(), now)) {
            self.announce_crash(reason);
        }
    }

    /// The callback through which the frontend and pvpanic report a crash.
    pub fn crash_watcher(self: &Arc<Self>) -> CrashWatcher {
        let life = self.clone();
        Arc::new(move |crash| match crash {
            Some(_) => life.note_crash(crash),
            None => {
                // A new kernel runs, as after kexec or after a reset that only another VMM has seen.
                if life.tell(|story, _| story.recover(true)) {
                    *life.console.clues.lock() = Default::default();
                    life.note_boot();
                }
            }
        })
    }

    /// Returns whether the guest is to boot again.
    pub fn note_reset(&self) -> bool {
        self.follow_console();
        if self.console.clues.lock().panic().is_some() {
            self.note_crash(None);
        }
        let Some(delay) = self.tell(|story, now| story.reset(self.rules.no_reboot, now)) else {
            return false;
        };
        *self.console.clues.lock() = Default::default();
        log::info!("the guest reboots");
        if !delay.is_zero() {
            guest_warn!(
                "the guest keeps rebooting, so its next boot waits for {}",
                format_duration(delay)
            );
            self.events.push(Event::RebootLoop { delay_ms: delay.as_millis() as u64 });
        }
        true
    }

    /// Returns whether the guest is to boot again.
    pub fn note_power_off(&self) -> bool {
        self.follow_console();
        let boots_again = self.tell(|story, _| story.power_off());
        if boots_again {
            *self.console.clues.lock() = Default::default();
        }
        boots_again
    }

    /// The guest has been ended without its own doing.
    pub fn note_cut_off(&self) {
        self.tell(|story, _| story.cut_off());
    }

    /// Whether the vCPUs stand still now.
    pub fn note_still(&self, is_still: bool) {
        self.tell(|story, _| story.is_still = is_still);
    }

    /// Whether they have to.
    pub fn holds_guest(&self) -> bool {
        let has_halted = self.console.clues.lock().ends_in_a_panic();
        self.tell(|story, now| story.holds_guest(has_halted, now))
    }
}

/// What the control plane does.
impl Life {
    pub fn status(&self) -> LifeStatus {
        self.tell(|story, _| LifeStatus {
            guest_state: story.state(),
            boots: story.boots,
            crashes: story.crashes,
            crash: story.crash_reason().map(Into::into),
        })
    }

    pub fn is_still(&self) -> bool {
        self.story.lock().is_still
    }

    pub fn is_paused_by_operator(&self) -> bool {
        self.story.lock().is_paused
    }

    pub fn is_saving(&self) -> bool {
        self.story.lock().is_saving
    }

    pub fn set_saving(&self, is_saving: bool) {
        self.story.lock().is_saving = is_saving;
    }

    pub fn set_paused(&self, is_paused: bool) {
        self.tell(|story, _| story.is_paused = is_paused);
    }

    /// The guest's next power-off or reset is then followed by a boot.
    pub fn ask_for_reboot(&self) {
        self.tell(Story::ask_for_reboot);
    }

    pub fn awaits_reboot(&self) -> bool {
        self.story.lock().wants_reboot
    }

    pub fn note_stopping(&self) {
        self.tell(Story::begin_stop);
    }

    pub fn can_power_off(&self) -> bool {
        self.tell(|story, now| story.can_power_off(now))
    }

    pub fn has_ended(&self) -> bool {
        self.story.lock().has_ended()
    }

    pub fn has_powered_off(&self) -> bool {
        self.story.lock().has_powered_off
    }

    /// Also if only its console calls it crashed.
    pub fn is_alive(&self) -> bool {
        self.tell(|story, _| {
            matches!(story.state(), GuestState::Running | GuestState::Paused)
                || story.may_be_alive()
        })
    }

    pub fn is_stopping(&self) -> bool {
        self.story.lock().is_stopping
    }

    fn follow_console(&self) {
        let (has_halted, is_in_kdump) = {
            let clues = self.console.clues.lock();
            (clues.ends_in_a_panic(), clues.is_in_kdump)
        };
        let reason = self.describe_crash(Some(Crash::Dump));
        if self.tell(|story, now| story.watch_kdump(is_in_kdump, reason.clone(), now)) {
            self.announce_crash(reason);
        } else if self.tell(|story, now| story.watch_console(has_halted, now)) {
            self.note_crash(None);
        }
    }

    /// Call it a few times a second. Returns whether the guest is to be cut off for its crash.
    pub fn upkeep(&self, has_frontend: bool) -> bool {
        self.story.lock().would_tell = has_frontend;
        self.follow_console();
        self.rules.no_reboot && self.tell(|story, now| story.has_crashed_for_a_while(now))
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.rules.timeout
    }

    /// The tenant's exit code, given its engine's. Call it when the console has been read to its end.
    pub fn verdict(&self, code: u8) -> anyhow::Result<u8> {
        self.follow_console();
        if self.story.lock().has_ended_by_reset && self.console.clues.lock().panic().is_some() {
            self.note_crash(None);
        }
        let own_code = self.console.clues.lock().exit_code;
        let story = self.story.lock();
        let (ending, reason) = match (story.crash_reason(), own_code) {
            (Some(reason), _) => (Ending::Failed, reason),
            _ if code != 0 || story.boots == 0 && !self.rules.boots_a_guest => return Ok(code),
            _ if story.boots == 0 => {
                (Ending::TimedOut, "the tenant was stopped before its guest booted")
            }
            _ if !story.has_powered_off && !story.has_ended_by_reset => (
                Ending::TimedOut,
                "the guest was cut off, and has lost what it had not written yet",
            ),
            (_, Some(own)) => return Ok(own),
            _ if self.rules.require_exit_code => (
                Ending::Failed,
                "the guest has ended without a line ringfence-exit=N on its serial console",
            ),
            _ if story.has_ended_by_reset => {
                (Ending::Failed, "the guest has reset, and not powered off")
            }
            _ => return Ok(0),
        };
        Err(ending.because(reason))
    }
}

#[test]
fn only_a_power_off_or_the_guests_own_word_gives_0() {
    type End = fn(&Life);
    let (power_off, reset): (End, End) = (|it| _ = it.note_power_off(), |it| _ = it.note_reset());
    let (passed, old_log) =
        ("ringfence-exit=0\n", "Kernel panic - not syncing: x\nLinux version 6\n");
    for (printed, end, code) in [
        ("", power_off, 0),
        (old_log, power_off, 0),
        (passed, reset, 0),
        ("", reset, 1),
        (passed, Life::note_cut_off, 4),
        ("", |_| {}, 4),
    ] {
        let life = Life::new(Rules { no_reboot: true, ..Default::default() });
        life.note_boot();
        life.console.print(printed.as_bytes());
        end(&life);
        assert_eq!(life.verdict(0).unwrap_or_else(|it| Ending::of(&it) as u8), code, "{printed}");
    }
}
