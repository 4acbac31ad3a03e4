//! The emulated host, as `ci/lab/boot-host` builds it.

use std::process::Command;

pub const IGB: &str = "0000:00:03.0";
pub const E1000E: &str = "0000:00:04.0";
pub const EDU: &str = "0000:00:05.0";
pub const SECOND_EDU: &str = "0000:00:06.0";
/// Two functions in one IOMMU group.
pub const EDU_PAIR: [&str; 2] = ["0000:00:07.0", "0000:00:07.1"];

pub fn sysfs(address: &str) -> String {
    format!("/sys/bus/pci/devices/{address}")
}

/// Runs a shell script that must succeed, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    let output = Command::new("bash").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// A change to the host, which a second script undoes when this is dropped.
pub struct Changed(String);

pub fn change(script: &str, undo: &str) -> Changed {
    sh(script);
    Changed(undo.into())
}

impl Drop for Changed {
    fn drop(&mut self) {
        sh(&self.0);
    }
}

/// Takes a device from vfio-pci.
pub fn unbind(address: &str) -> Changed {
    let driver = "/sys/bus/pci/drivers/vfio-pci";
    change(&format!("echo {address} >{driver}/unbind"), &format!("echo {address} >{driver}/bind"))
}
