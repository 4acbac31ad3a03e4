//! Moving a device from its driver to vfio-pci, and back.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, ensure};
use ringfence_backend::vfio::{is_vfio_driver, link_name};

use super::device::{Device, RECORDS, Record, VFIO, names_in};
use super::namespaces::{carries_another_namespace, has_hidden_interface};
use super::routes::{carrier_of_routes, interfaces_on};
use crate::process::outcome::Ending;

const DRIVERS: &str = "/sys/bus/pci/drivers";
const LOADING_PATIENCE: Duration = Duration::from_secs(120);

fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

/// udev loads a module for new VFs, whose driver takes all of them before it gets its file for unbinding.
fn unbind(driver: &Path, address: &str) -> anyhow::Result<()> {
    let (file, start) = (driver.join("unbind"), Instant::now());
    while driver.exists() && !file.exists() && start.elapsed() < LOADING_PATIENCE {
        thread::sleep(Duration::from_millis(20));
    }
    if driver.exists() { write(&file, address) } else { Ok(()) }
}

/// Gives it to this driver, or leaves it without one.
pub(super) fn move_to(device: &Device, driver: Option<&str>) -> anyhow::Result<()> {
    let (path, address) = (device.path(), &device.address);
    write(&path.join("driver_override"), driver.unwrap_or("\n"))?;
    if link_name(path.join("driver")).as_deref() != driver {
        unbind(&path.join("driver"), address)?;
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

/// Who would be cut off if the device left its driver, and what to do about it.
fn user_of(device: &Device) -> io::Result<Option<String>> {
    if device.net_folders().any(|folder| has_hidden_interface(&folder)) {
        return Ok(Some("has an interface in another network namespace; move it back".into()));
    }
    for name in &device.interfaces {
        if let Some(carrier) = carrier_of_routes(name)? {
            return Ok(Some(format!("carries the host's routes, through {carrier}; remove them")));
        }
        if let Some(upper) = interfaces_on(name).first() {
            return Ok(Some(format!("carries the traffic of {upper}; take it out of that")));
        }
        if carries_another_namespace(name)? {
            return Ok(Some(
                "carries an interface of another network namespace; remove that".into(),
            ));
        }
    }
    Ok(None)
}

pub fn check_bind(device: &Device, force: bool) -> anyhow::Result<()> {
    let refuse = |why: &str| Err(Ending::Refused.because(format!("{} {why}", device.address)));
    match () {
        _ if device.is_on_vfio() => Ok(()),
        _ if device.group.is_none() => {
            refuse("is behind no IOMMU; `ringfence host check` has the fix")
        }
        _ if device.number("sriov_numvfs").is_some_and(|count| count > 0) => {
            refuse("has virtual functions; bind one of them, or set its sriov_numvfs to 0")
        }
        _ if force => Ok(()),
        _ if !device.is_network && device.driver.is_some() => {
            refuse("is no NIC, and the host may need it; give --force if it does not")
        }
        _ => user_of(device)
            .context("cannot find out who uses it; run this as root, or give --force")?
            .map_or(Ok(()), |user| refuse(&format!("{user}, or give --force"))),
    }
}

pub fn bind(device: &Device) -> anyhow::Result<()> {
    if device.is_on_vfio() {
        return Ok(());
    }
    if !Path::new(DRIVERS).join(VFIO).exists() {
        // If it fails, so does the move, which says so.
        let _ = Command::new("modprobe").arg(VFIO).output();
    }
    let record = Record { driver: device.driver.clone(), interfaces: device.interfaces.clone() };
    fs::create_dir_all(RECORDS)
        .with_context(|| format!("cannot make {RECORDS}; run this as root"))?;
    write(&device.record_path(), &serde_json::to_string(&record)?)?;
    move_or_undo(device, Some(VFIO)).inspect_err(|_| _ = fs::remove_file(device.record_path()))
}

/// Handles a device that someone else bound. The kernel's own choice would be vfio-pci again, if that
/// has its id. It stays without a driver if none takes it.
fn offer_to_own_drivers(device: &Device) {
    if let Ok(alias) = fs::read_to_string(device.path().join("modalias")) {
        // The host may have no module for it.
        let _ = Command::new("modprobe").arg(alias.trim()).output();
    }
    let mut drivers =
        names_in(DRIVERS).into_iter().filter(|name| !is_vfio_driver(name) && name != "pci-stub");
    let takes_it = |name: String| {
        fs::write(Path::new(DRIVERS).join(name).join("bind"), &device.address).is_ok()
    };
    if !device.path().join("driver").exists() && !drivers.any(takes_it) {
        log::warn!("no other driver takes {}, so it has none now", device.address);
    }
}

pub fn release(device: &Device) -> anyhow::Result<()> {
    if !device.is_on_vfio() {
        return Ok(());
    }
    match device.record() {
        Some(record) => move_or_undo(device, record.driver.as_deref())?,
        None => move_or_undo(device, None).map(|()| offer_to_own_drivers(device))?,
    }
    // There may be none.
    let _ = fs::remove_file(device.record_path());
    Ok(())
}

#[test]
fn a_driver_that_is_still_loading_is_waited_for() {
    let driver = tempfile::tempdir().unwrap();
    let file = driver.path().join("unbind");
    thread::scope(|scope| {
        let unbinding = scope.spawn(|| unbind(driver.path(), "0000:03:10.0"));
        thread::sleep(Duration::from_millis(100));
        fs::File::create_new(&file).unwrap();
        unbinding.join().unwrap().unwrap();
    });
    assert_eq!(fs::read_to_string(file).unwrap(), "0000:03:10.0");
}
