//! A VF's MAC address while its guest moves. A NIC keeps the packets for the addresses of its own VFs, so
//! the new VF gets the address only when the guest has parked, and the old one loses it at once.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::{Terms, apply, terms_of};
use crate::host::device::Device;
use crate::process::TenantName;

const PATIENCE: Duration = Duration::from_secs(20);

/// The tenant's line to a lease's keeper. The tenant itself is confined, and cannot change a VF.
pub struct AddressToCome(pub(super) UnixStream);

impl AddressToCome {
    pub fn set(&self) -> anyhow::Result<()> {
        let (mut line, mut failure) = (&self.0, String::new());
        let asked = line.set_read_timeout(Some(PATIENCE)).and_then(|()| line.write_all(&[1]));
        asked
            .and_then(|()| line.read_to_string(&mut failure))
            .context("the keeper of a VF does not answer")?;
        ensure!(failure == "\n", "a VF has not got the guest's address: {failure}");
        Ok(())
    }
}

/// The keeper's pause between two looks. A request on the line ends it early, and is the line's only one.
pub(super) fn serve_for(pause: Duration, line: &mut Option<UnixStream>, address: &str) {
    let Some(mut open) = line.as_ref() else { return thread::sleep(pause) };
    match open.set_read_timeout(Some(pause)).and_then(|()| open.read(&mut [0])) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return,
        Ok(1) => {
            let set =
                || apply(&Device::find(address)?, terms_of(address)?.awaited_settings.as_ref());
            // A tenant that has gone needs no answer.
            let _ = writeln!(
                open,
                "{}",
                set().map_or_else(|error| format!("{error:#}"), |()| String::new())
            );
        }
        _ => {}
    }
    *line = None;
}

/// Whether a tenant of this name has the device on lease.
pub fn is_leased_to(address: &str, tenant: &str) -> bool {
    terms_of(address).is_ok_and(|terms| terms.tenant == tenant)
}

/// Call it once this tenant's guest runs elsewhere. The tenant takes a while to end and give its VF back.
pub fn withdraw_address(address: &str, tenant: &TenantName) -> anyhow::Result<()> {
    match terms_of(address) {
        Ok(Terms { tenant: holder, earlier_settings, .. }) if holder == tenant.to_string() => {
            apply(&Device::find(address)?, earlier_settings.as_ref())
        }
        _ => Ok(()),
    }
}
