//! Pausing, resuming and rebooting a guest. Each function blocks until that has happened.

use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use ringfence_policies::options::format_duration;

use super::patience::Patience;
use super::stop::PRESS_PAUSE;
use super::{Failure, Tenant};
use crate::tenant::life::GuestState;

const PATIENCE: Duration = Duration::from_secs(20);
const GLANCE: Duration = Duration::from_micros(500);

pub fn comes_true(patience: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() && start.elapsed() < patience {
        thread::sleep((start.elapsed() / 16).clamp(GLANCE, 20 * GLANCE));
    }
    holds()
}

pub(super) fn check_state(tenant: &Tenant, is_fit: bool) -> Result<(), Failure> {
    tenant.check_controls_guest()?;
    match tenant.life.status().guest_state {
        _ if tenant.stop.has_begun() => Err(Failure::refusal("it is stopping")),
        _ if tenant.snapshot_turn.is_locked() => {
            Err(Failure::refusal("a snapshot or a move is under way"))
        }
        _ if is_fit => Ok(()),
        state => Err(Failure::refusal(format!("its guest is {}", state.name()))),
    }
}

pub fn pause(tenant: &Tenant) -> Result<(), Failure> {
    check_state(tenant, tenant.life.is_alive())?;
    tenant.life.set_paused(true);
    comes_true(PATIENCE, || tenant.life.is_still()).then_some(()).ok_or(Failure::late(
        "its vCPUs have not stopped yet; `ringfence resume` takes the pause back",
    ))
}

pub fn resume(tenant: &Tenant) -> Result<(), Failure> {
    if tenant.is_in_doubt.swap(false, Ordering::SeqCst) {
        // The thread that was moving the guest lets it go on.
        drop(tenant.snapshot_turn.lock());
    }
    check_state(tenant, tenant.life.is_alive())?;
    tenant.life.set_paused(false);
    tenant.engine.resume();
    comes_true(PATIENCE, || !tenant.life.is_still())
        .then_some(())
        .ok_or(Failure::late("something else holds its guest; `ringfence status` says what"))
}

fn reset(tenant: &Tenant, has_booted: impl FnMut() -> bool) -> Result<(), Failure> {
    tenant.engine.reset().map_err(|error| Failure::busy(format!("{error:#}")))?;
    comes_true(PATIENCE, has_booted)
        .then_some(())
        .ok_or(Failure::late("its guest has not booted again yet"))
}

/// The wish stays after the timeout, so that a slow guest's power-off does not end the tenant.
fn power_cycle(tenant: &Tenant, mut has_booted: impl FnMut() -> bool) -> Result<(), Failure> {
    let mut patience = Patience::new(tenant, tenant.stop.timeout);
    let timeout = loop {
        if let Some(time) = patience.spent(tenant) {
            break time;
        }
        if tenant.life.awaits_reboot() && !tenant.life.can_power_off() {
            return reset(tenant, has_booted);
        } else if tenant.life.awaits_reboot() {
            tenant.engine.press_power_button();
        }
        if comes_true(PRESS_PAUSE, &mut has_booted) {
            return Ok(());
        }
    };
    Err(Failure::late(format!(
        "its guest has not powered off within {}, and boots again when it does; --force resets it now",
        format_duration(timeout)
    )))
}

pub fn reboot(tenant: &Tenant, force: bool) -> Result<(), Failure> {
    check_state(tenant, tenant.life.status().guest_state != GuestState::Off)?;
    let is_reset =
        force || !tenant.life.can_power_off() || tenant.stop.timeout == Some(Duration::ZERO);
    if !is_reset && !tenant.engine.outlasts_a_power_off() {
        return Err(Failure::refusal(
            "cloud-hypervisor would end at its guest's power-off; reboot it from within, or give --force",
        ));
    }
    tenant.engine.prepare_reboot().map_err(|error| Failure::refusal(format!("{error:#}")))?;
    let boots = tenant.life.status().boots;
    let has_booted = || tenant.life.status().boots > boots;
    tenant.life.ask_for_reboot();
    if is_reset { reset(tenant, has_booted) } else { power_cycle(tenant, has_booted) }
}
