//! The rules of a guest's life, apart from clocks, consoles and engines.

use std::time::{Duration, Instant};

use ringfence_backend::iommu::Crash;

use super::GuestState;

/// A boot that ends sooner is part of a loop, and so is one that crashes sooner.
const SHORT_BOOT: Duration = Duration::from_secs(10);
const SHORT_CRASHED_BOOT: Duration = Duration::from_secs(300);
/// So many short boots go undelayed. Each further one doubles the delay, from a second on.
const FREE_SHORT_BOOTS: u32 = 2;
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// The time for a kernel that has panicked to finish its report, and for a console to prove silent.
const LAST_WORDS: Duration = Duration::from_secs(2);
/// The time that a guest which only its console has called dead has to show that it heard its power button.
const SIGN_OF_LIFE: Duration = Duration::from_secs(5);

struct Crashed {
    /// `None` if only the console has shown it, which may be wrong.
    told: Option<Crash>,
    /// The same, of a start of kdump.
    is_hearsay: bool,
    reason: String,
    at: Instant,
}

#[derive(Default)]
pub struct Story {
    pub boots: u64,
    pub crashes: u64,
    /// Whether the operator has paused the guest.
    pub is_paused: bool,
    /// Whether a snapshot needs the vCPUs to stand still. Nothing but its end lets them run.
    pub is_saving: bool,
    /// Whether the engine says that the vCPUs stand still.
    pub is_still: bool,
    pub wants_reboot: bool,
    pub has_ended_by_reset: bool,
    /// Whether the guest has powered off by itself, and has not booted since.
    pub has_powered_off: bool,
    /// Whether this boot has a frontend, which would tell of a panic.
    pub would_tell: bool,
    pub is_stopping: bool,
    /// When it was last asked to power off.
    asked_at: Option<Instant>,
    /// `None` while it is off.
    booted_at: Option<Instant>,
    crashed: Option<Crashed>,
    short_boots: u32,
    delayed_until: Option<Instant>,
    console_halted_at: Option<Instant>,
}

impl Story {
    pub fn state(&self) -> GuestState {
        match () {
            _ if self.booted_at.is_none() => GuestState::Off,
            _ if self.crashed.is_some() => GuestState::Crashed,
            _ if self.delayed_until.is_some() => GuestState::Rebooting,
            _ if self.is_still => GuestState::Paused,
            _ => GuestState::Running,
        }
    }

    pub fn crash_reason(&self) -> Option<&str> {
        self.crashed.as_ref().map(|crashed| &*crashed.reason)
    }

    /// Returns its number, unless it is one that the engine could not prevent.
    pub fn boot(&mut self, now: Instant) -> Option<u64> {
        if self.has_ended_by_reset {
            return None;
        }
        if self.booted_at.is_none() && self.boots > 0 {
            self.crashed = None;
        }
        (self.booted_at, self.is_still, self.wants_reboot) =
            (Some(self.delayed_until.unwrap_or(now)), false, false);
        (self.boots, self.has_powered_off) = (self.boots + 1, false);
        (self.would_tell, self.asked_at) = (false, self.asked_at.filter(|_| self.is_stopping));
        Some(self.boots)
    }

    /// Returns whether it is a new one.
    pub fn crash(&mut self, told: Option<Crash>, reason: String, at: Instant) -> bool {
        let Some(known) = &mut self.crashed else {
            self.crashes += 1;
            self.crashed = Some(Crashed { told, is_hearsay: told.is_none(), reason, at });
            return true;
        };
        // Both the frontend and pvpanic may tell, and only the frontend knows all.
        if known.told.is_none() || told.is_some_and(|it| it != Crash::Panic) {
            known.told = told;
        }
        known.is_hearsay &= told.is_none();
        false
    }

    /// Returns whether it is a new crash.
    pub fn watch_kdump(&mut self, is_shown: bool, reason: String, now: Instant) -> bool {
        let is_only_shown = self.crashed.as_ref().is_none_or(|it| it.is_hearsay);
        if !is_shown {
            if self.crashed.as_ref().is_some_and(|it| it.told == Some(Crash::Dump)) {
                self.recover(false);
            }
            return false;
        }
        let is_new = self.crash(Some(Crash::Dump), reason, now);
        self.crashed.iter_mut().for_each(|it| it.is_hearsay = is_only_shown);
        is_new
    }

    pub fn may_be_alive(&self) -> bool {
        self.crashed.as_ref().is_some_and(|it| it.is_hearsay) && self.delayed_until.is_none()
    }

    /// Notes a sign of a running kernel. Returns whether that ends a crash.
    pub fn recover(&mut self, is_certain: bool) -> bool {
        let can_end = |it: &mut Crashed| is_certain || it.is_hearsay;
        self.delayed_until.is_none()
            && !self.has_ended_by_reset
            && self.crashed.take_if(can_end).is_some()
    }

    /// Returns whether the console has ended in a panic for long enough to believe it.
    pub fn watch_console(&mut self, has_halted: bool, now: Instant) -> bool {
        if has_halted && !self.would_tell {
            return now - *self.console_halted_at.get_or_insert(now) >= LAST_WORDS;
        }
        if self.console_halted_at.take().is_some() {
            self.recover(false);
        }
        false
    }

    /// Returns how long the next boot waits, if there is to be one.
    pub fn reset(&mut self, no_reboot: bool, now: Instant) -> Option<Duration> {
        if self.is_stopping || no_reboot && !self.wants_reboot {
            self.has_ended_by_reset = true;
            return None;
        }
        let shortest = if self.crashed.is_some() { SHORT_CRASHED_BOOT } else { SHORT_BOOT };
        let is_short =
            !self.wants_reboot && self.booted_at.is_some_and(|start| now - start < shortest);
        self.short_boots = if is_short { self.short_boots.saturating_add(1) } else { 0 };
        let Some(doublings) = self.short_boots.checked_sub(FREE_SHORT_BOOTS + 1) else {
            self.crashed = None;
            return Some(Duration::ZERO);
        };
        let delay = Duration::from_secs(1 << doublings.min(6)).min(LONGEST_DELAY);
        self.delayed_until = Some(now + delay);
        Some(delay)
    }

    /// A guest counts as crashed for as long as its next boot waits.
    pub fn end_delay_if_due(&mut self, now: Instant) {
        if !self.is_stopping && self.delayed_until.take_if(|end| now >= *end).is_some() {
            (self.crashed, self.is_still) = (None, false);
        }
    }

    /// Returns whether it is to boot again.
    pub fn power_off(&mut self) -> bool {
        // A kernel that has panicked cannot.
        self.crashed.take_if(|it| it.told.is_none());
        self.cut_off();
        self.has_powered_off = true;
        self.wants_reboot
    }

    pub fn cut_off(&mut self) {
        (self.booted_at, self.is_paused) = (None, false);
    }

    /// Whether the guest has ended for good, as far as ringfence decides that.
    pub fn has_ended(&self) -> bool {
        self.has_ended_by_reset || self.boots > 0 && self.booted_at.is_none() && !self.wants_reboot
    }

    pub fn ask_for_reboot(&mut self, now: Instant) {
        (self.wants_reboot, self.is_paused, self.delayed_until) = (!self.is_stopping, false, None);
        self.asked_at = Some(now);
    }

    pub fn begin_stop(&mut self, now: Instant) {
        (self.is_stopping, self.wants_reboot, self.is_paused) = (true, false, false);
        self.asked_at = Some(now);
    }

    /// Not one that only the console has shown, if the kernel had a better way to tell.
    fn likely_panic(&self) -> Option<&Crashed> {
        self.told_panic()
            .or(self.crashed.as_ref().filter(|it| it.told.is_none() && !self.would_tell))
    }

    fn told_panic(&self) -> Option<&Crashed> {
        self.crashed
            .as_ref()
            .filter(|it| matches!(it.told, Some(Crash::Panic | Crash::PanicForGood)))
    }

    pub fn can_power_off(&self, now: Instant) -> bool {
        let has_had_time = self.asked_at.is_some_and(|at| now - at >= SIGN_OF_LIFE);
        let is_dead = self.likely_panic().is_some_and(|it| it.told.is_some() || has_had_time);
        !is_dead && self.delayed_until.is_none()
    }

    /// kdump's kernel is left to finish.
    pub fn has_crashed_for_a_while(&self, now: Instant) -> bool {
        self.likely_panic().is_some_and(|it| now - it.at >= LAST_WORDS)
    }

    /// A kernel that has panicked for good would spin. The console alone is no proof of one.
    pub fn holds_guest(&self, console_has_halted: bool, now: Instant) -> bool {
        let is_dead = self
            .told_panic()
            .is_some_and(|it| console_has_halted || it.told == Some(Crash::PanicForGood));
        self.is_paused
            || self.is_saving
            || self.delayed_until.is_some()
            || is_dead && self.has_crashed_for_a_while(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn running() -> (Story, Instant) {
        let (mut story, now) = (Story::default(), Instant::now());
        story.boot(now);
        (story, now)
    }

    #[test]
    fn a_loop_slows_down_and_a_long_boot_ends_that() {
        let (mut story, mut now) = running();
        let mut crash_after = |lifetime| {
            now += lifetime;
            story.crash(None, String::new(), now);
            let delay = story.reset(false, now).unwrap();
            assert_eq!(story.holds_guest(false, now), !delay.is_zero());
            now += delay;
            story.end_delay_if_due(now);
            story.boot(now);
            assert_eq!(story.state(), GuestState::Running);
            delay.as_secs()
        };
        assert_eq!([30 * SECOND; 11].map(&mut crash_after), [0, 0, 1, 2, 4, 8, 16, 32, 60, 60, 60]);
        assert_eq!([SHORT_CRASHED_BOOT, SECOND].map(crash_after), [0, 0]);
    }

    #[test]
    fn only_a_kernel_that_is_known_to_be_dead_is_held() {
        for (told, has_halted, is_held, is_cut_off) in [
            (Some(Crash::PanicForGood), false, true, true),
            (Some(Crash::Panic), true, true, true),
            (Some(Crash::Panic), false, false, true),
            (None, true, false, true),
            (Some(Crash::Dump), false, false, false),
        ] {
            let (mut story, now) = running();
            assert!(story.crash(told, String::new(), now) && !story.holds_guest(has_halted, now));
            let later = now + LAST_WORDS;
            let found =
                (story.holds_guest(has_halted, later), story.has_crashed_for_a_while(later));
            assert_eq!(found, (is_held, is_cut_off), "{told:?}");
        }
    }

    #[test]
    fn a_console_that_goes_on_takes_back_only_its_own_word() {
        for (told, state) in
            [(None, GuestState::Running), (Some(Crash::Panic), GuestState::Crashed)]
        {
            let (mut story, now) = running();
            assert!(!story.watch_console(true, now) && story.watch_console(true, now + LAST_WORDS));
            story.crash(told, String::new(), now);
            story.watch_console(false, now + LAST_WORDS);
            assert_eq!(story.state(), state);
        }
    }

    #[test]
    fn a_guest_that_would_tell_of_a_panic_is_not_cut_off_for_printing_one() {
        for would_tell in [false, true] {
            let (mut story, now) = running();
            story.would_tell = would_tell;
            story.crash(None, String::new(), now);
            story.begin_stop(now);
            assert!(story.can_power_off(now));
            let later = now + SIGN_OF_LIFE;
            assert_eq!(
                [story.can_power_off(later), !story.has_crashed_for_a_while(later)],
                [would_tell; 2]
            );
        }
    }

    #[test]
    fn the_operators_reboot_passes_no_reboot_once_and_a_stop_overrules_it() {
        let (mut story, now) = running();
        story.ask_for_reboot(now);
        assert!(story.reset(true, now).is_some() && story.boot(now) == Some(2));
        assert!(story.reset(true, now).is_none() && story.boot(now).is_none());
        story.ask_for_reboot(now);
        story.begin_stop(now);
        assert!(!story.power_off());
    }
}
