//! `ringfence device add` and `remove`. They do what needs root, which a running tenant no longer has.

use std::time::Duration;

use clap::Args;
use hyper::Method;
use rustix::process::geteuid;
use serde_json::json;

use super::output::Output;
use crate::api::{self, Holders, TenantStatus, client};
use crate::config::values::stop_timeout;
use crate::config::{DeviceSpec, EngineName};
use crate::confine::own_user;
use crate::host::device::{Device, in_use_by};
use crate::host::lease;
use crate::process::outcome::Ending;
use crate::process::{TenantName, socket, threads};
use crate::tenant::NO_HOT_PLUG;

/// Under direct-map, a new device has all RAM pinned first.
const ADD_PATIENCE: Duration = Duration::from_secs(30 * 60);

/// Give a running tenant one more device. The tenant's file stays as it is
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence device add t1 pf=enp3s0f0,vlan=20,id=storage")]
pub struct Add {
    name: TenantName,
    /// A value of `ringfence run --device`
    device: String,
}

/// Take a device from a running tenant, and wait until its guest has let go
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence device remove t1 storage")]
pub struct Remove {
    name: TenantName,
    /// The device's id, its PCI address on the host, or the name that its interface had
    device: String,
    /// Give up waiting after this time, with 4 [default: 30s]
    #[arg(long, value_parser = stop_timeout)]
    timeout: Option<Duration>,
}

fn report(name: &TenantName, address: &str, verb: &str, output: Output) -> anyhow::Result<Ending> {
    let result = json!({ "tenant": name.to_string(), "host_address": address });
    output.print(&result, || format!("{name} {verb} {address}"))?;
    Ok(Ending::Done)
}

/// Without root, the tenant's user has to have access to the device already, and keeps it.
fn manages_access(name: &TenantName) -> bool {
    socket::has_own_user(name) && geteuid().is_root()
}

/// A tenant keeps a device that it has open, so its user needs access only until then.
fn end_access(name: &TenantName, address: &str) -> anyhow::Result<()> {
    let device = Device::at(address).filter(|_| manages_access(name));
    device.iter().try_for_each(|device| own_user::take_device_back(name, device))
}

impl Add {
    async fn offer(&self, device: &DeviceSpec) -> anyhow::Result<()> {
        if manages_access(&self.name) {
            own_user::give_device(&self.name, device)?;
        }
        let body = serde_json::to_vec(&api::AddDevice {
            device: device.as_taken(),
            taken_as: Some(device.as_asked()),
        })?;
        client::call(&self.name, Method::PUT, api::ADD_DEVICE, body, ADD_PATIENCE).await.map(drop)
    }

    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let (name, runtime, mut device) =
            (&self.name, threads::runtime()?, DeviceSpec::from_text(&self.device)?);
        // What the tenant would refuse anyway is refused before the host changes.
        let status: TenantStatus =
            runtime.block_on(client::get(name, api::STATUS, client::PATIENCE))?;
        if status.engine == EngineName::Embedded.name() {
            return Err(Ending::Refused.because(NO_HOT_PLUG));
        }
        let lease = lease::take(
            lease::Taker { tenant: name, place: None, awaits: None },
            &mut device.path,
            &mut device.taking,
        )?;
        let address = Device::find(&device.path.to_string_lossy())?.address;
        if let Some(holder) = Holders::of(std::slice::from_ref(&device)).get(&address) {
            return Err(Ending::Refused.because(in_use_by(&address, holder)));
        }
        let offered = runtime.block_on(self.offer(&device));
        end_access(name, &address)?;
        if lease.map(drop).is_some() && offered.is_err() {
            lease::await_end(&address).unwrap_or_else(|error| log::warn!("{error:#}"));
        }
        offered.and_then(|()| report(name, &address, "has", output))
    }
}

impl Remove {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let (name, runtime) = (&self.name, threads::runtime()?);
        let status: TenantStatus =
            runtime.block_on(client::get(name, api::STATUS, client::PATIENCE))?;
        let is_its_own = |address: &String| {
            status.protection.devices.iter().any(|it| it.host_address == *address)
        };
        let address = Device::find(&self.device).ok().map(|it| it.address).filter(is_its_own);
        address.iter().try_for_each(|address| end_access(name, address))?;
        let timeout = self.timeout.unwrap_or(Duration::from_millis(api::DEFAULT_TIMEOUT_MS));
        let wish = api::RemoveDevice {
            device: address.unwrap_or(self.device),
            timeout_ms: Some(timeout.as_millis() as u64),
        };
        let asking = client::ask(
            name,
            Method::PUT,
            api::REMOVE_DEVICE,
            serde_json::to_vec(&wish)?,
            timeout + client::PATIENCE,
        );
        let api::Removed { host_address } = runtime.block_on(asking)?;
        // Root acts on the tenant's word only for a device that sysfs has.
        let known = Device::all().into_iter().find(|device| device.address == host_address);
        known
            .iter()
            .try_for_each(|it| end_access(name, &it.address).and(lease::await_end(&it.address)))?;
        report(name, &super::output::plain(&host_address), "no longer has", output)
    }
}
