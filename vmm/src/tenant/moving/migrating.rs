//! The two ways to ask for a migration: the operator's command, and a call on the API socket.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::audience::{Audience, refusal};
use super::departure::{Departure, Fate};
use super::{Wish, offer};
use crate::tenant::Tenant;
use crate::tenant::snapshot::{Link, Report};

const REASON: &str = "its guest has moved to another tenant";

fn carry_out(prepared: anyhow::Result<(Departure, Link)>, wish: &Wish, audience: &Audience) {
    let go = |(mut departure, link): (Departure, Link)| {
        let fate: Fate = departure.go(link, wish, audience, || {})?;
        departure.conclude(fate, audience, REASON);
        Ok(())
    };
    prepared.map_err(refusal).and_then(go).unwrap_or_else(|error| audience.fail(&error));
}

/// The command gets the manifest, and offers the guest itself. It then passes its connection to the
/// destination, along with one byte. This blocks until the guest has left, or runs here again.
pub fn migrate(tenant: &Arc<Tenant>, command: UnixStream, wish: &Wish) -> anyhow::Result<()> {
    let mut command = Link::new(command)?;
    let audience = Audience::command(tenant, &command);
    let mut prepare = || {
        let mut departure = Departure::begin(tenant, false)?;
        let (manifest, _) = departure.manifest()?;
        ensure!(
            manifest.clients_vm.is_none(),
            "its VM belongs to a client of the API socket; use vm.send-migration there"
        );
        audience.describe(&manifest);
        command.read_exact(&mut [0])?;
        let destination =
            command.take_files().pop().context("the command has passed no connection")?;
        Ok((departure, Link::new(destination.into())?))
    };
    carry_out(prepare(), wish, &audience);
    Ok(())
}

/// `answer` is called before the tenant ends. `is_local` passes the devices and the RAM themselves.
pub fn send_for_client(
    tenant: &Arc<Tenant>,
    connect: impl FnOnce() -> anyhow::Result<UnixStream>,
    is_local: bool,
    wish: &Wish,
    answer: impl FnOnce(Result<&Report, &anyhow::Error>),
) {
    let audience = Audience::client(tenant, Box::new(answer));
    let prepare = || {
        let mut departure = Departure::begin(tenant, is_local)?;
        let ((manifest, files), link) = (departure.manifest()?, Link::new(connect()?)?);
        link.wait_only_while(audience.is_wanted());
        link.attach(files);
        offer(&link, &manifest).map(|()| (departure, link))
    };
    carry_out(prepare(), wish, &audience);
}
