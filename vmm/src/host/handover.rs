//! Moving a device from its driver to vfio-pci, and back.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use ringfence_backend::vfio::link_name;

use super::device::{Device, RECORDS, Record, VFIO};
use super::routes::carrier_of_routes;
use crate::outcome::Ending;

fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// Gives it to this driver, or leaves it without one.
fn move_to(device: &Device, driver: Option<&str>) -> anyhow::Result<()> {
    let (path, address) = (device.path(), &device.address);
    write(&path.join("driver_override"), driver.unwrap_or("\n"))?;
    if link_name(path.join("driver")).as_deref() != driver {
        if path.join("driver").exists() {
            write(&path.join("driver/unbind"), address)?;
        }
        driver.map_or(Ok(()), |_| write(Path::new("/sys/bus/pci/drivers_probe"), address))?;
    }
    let taken = link_name(path.join("driver")).as_deref() == driver;
    ensure!(
        taken,
        "{} does not take {address}; the kernel's log may say why",
        driver.unwrap_or_default()
    );
    // Only vfio-pci needs to be insisted on.
    if driver == Some(VFIO) { Ok(()) } else { write(&path.join("driver_override"), "\n") }
}

/// Puts the device back as it was if that fails.
fn move_or_undo(device: &Device, driver: Option<&str>) -> anyhow::Result<()> {
    move_to(device, driver).map_err(|error| match move_to(device, device.driver.as_deref()) {
        Ok(()) => anyhow::anyhow!("{error:#}; it is back as it was"),
        Err(second) => anyhow::anyhow!("{error:#}; and it cannot be put back: {second:#}"),
    })
}

pub fn check_bind(device: &Device, force: bool) -> anyhow::Result<()> {
    let refuse = |why: String| Err(Ending::Refused.because(format!("{} {why}", device.address)));
    let functions = fs::read_to_string(device.path().join("sriov_numvfs")).unwrap_or_default();
    let mut checked = device.interfaces.iter().filter(|_| !force && !device.is_on_vfio());
    let carrier = checked.find_map(|name| carrier_of_routes(name).transpose()).transpose();
    let carrier = carrier.context("cannot read the host's routes; --force binds without them")?;
    match carrier {
        _ if device.is_on_vfio() => Ok(()),
        _ if device.group.is_none() => {
            refuse("is behind no IOMMU; `ringfence host check` has the fix".into())
        }
        _ if !["", "0"].contains(&functions.trim()) => {
            refuse("has virtual functions; bind one of them, or set its sriov_numvfs to 0".into())
        }
        _ if force => Ok(()),
        Some(carrier) => refuse(format!(
            "carries the host's routes, through {carrier}; remove them, or give --force"
        )),
        None if !device.is_network && device.driver.is_some() => {
            refuse("is no NIC, and the host may need it; give --force if it does not".into())
        }
        None => Ok(()),
    }
}

pub fn bind(device: &Device) -> anyhow::Result<()> {
    if device.is_on_vfio() {
        return Ok(());
    }
    if !Path::new("/sys/bus/pci/drivers/vfio-pci").exists() {
        // If it fails, so does the move, which says so.
        let _ = Command::new("modprobe").arg(VFIO).output();
    }
    let record = Record { driver: device.driver.clone(), interfaces: device.interfaces.clone() };
    fs::create_dir_all(RECORDS)
        .with_context(|| format!("cannot make {RECORDS}; run this as root"))?;
    write(&device.record_path(), &serde_json::to_string(&record)?)?;
    move_or_undo(device, Some(VFIO)).inspect_err(|_| _ = fs::remove_file(device.record_path()))
}

pub fn check_release(device: &Device) -> anyhow::Result<()> {
    match device.is_in_use() {
        true => {
            Err(Ending::Refused
                .because(format!("{} is in use; stop its tenant first", device.address)))
        }
        false => Ok(()),
    }
}

pub fn release(device: &Device) -> anyhow::Result<()> {
    if !device.is_on_vfio() {
        return Ok(());
    }
    match device.record() {
        Some(record) => move_or_undo(device, record.driver.as_deref())?,
        // Someone else bound it, so the kernel has to choose.
        None => move_or_undo(device, None)
            .and_then(|()| write(Path::new("/sys/bus/pci/drivers_probe"), &device.address))?,
    }
    // There may be none.
    let _ = fs::remove_file(device.record_path());
    Ok(())
}
