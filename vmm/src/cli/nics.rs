//! How `status`, `list` and `top` show each NIC's traffic.

use ringfence_backend::iommu::status::{DeviceStatus, Flow, Traffic};

use super::output::{heading, mebibytes, table};
use crate::api::TenantStatus;

/// Zeros would look like a dead NIC, so a device without figures has the reason for that.
fn traffic(tenant: &TenantStatus, device: &DeviceStatus) -> Result<Traffic, &'static str> {
    device.traffic.ok_or(match device.driver {
        _ if device.in_user_space => "not counted: a process of the guest has the device",
        _ if tenant.protection.guest.is_none() => "not counted: the guest has no frontend",
        None => "not counted: the frontend has named no driver",
        Some(_) => "not counted: no network interface has been up",
    })
}

pub fn status_rows(tenant: &TenantStatus, device: &DeviceStatus) -> Vec<(&'static str, String)> {
    let describe =
        |it: Flow| format!("{} packets, {}, {} dropped", it.packets, mebibytes(it.bytes), it.drops);
    match traffic(tenant, device) {
        Ok(Traffic { sent, received }) => {
            vec![("  received", describe(received)), ("  sent", describe(sent))]
        }
        Err(reason) => vec![("  traffic", reason.into())],
    }
}

fn row(tenant: &TenantStatus, device: &DeviceStatus) -> Vec<String> {
    let cells = |it: Flow| [it.packets.to_string(), mebibytes(it.bytes), it.drops.to_string()];
    let figures = match traffic(tenant, device) {
        Ok(Traffic { sent, received }) => [cells(received), cells(sent)].concat(),
        Err(reason) => vec![format!("({reason})")],
    };
    [vec![tenant.name.clone(), device.host_address.clone()], figures].concat()
}

/// `None` if no tenant has a device.
pub fn as_table<'a>(tenants: impl Iterator<Item = &'a TenantStatus>) -> Option<String> {
    let head = [
        "tenant",
        "device",
        "rx-packets",
        "rx-bytes",
        "rx-drops",
        "tx-packets",
        "tx-bytes",
        "tx-drops",
    ];
    let rows =
        tenants.flat_map(|tenant| tenant.protection.devices.iter().map(move |it| row(tenant, it)));
    let rows = Vec::from_iter([heading(&head)].into_iter().chain(rows));
    (rows.len() > 1).then(|| table(rows))
}
