//! The disks and the logs of cloud-hypervisor's VM, for as long as it has them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{fs, mem};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::disks::{Disk, check_pmem_is_free};
use super::log_pipe::LogPipe;
use super::serial_port::SerialPort;
use super::served_disk::ServedDisk;
use crate::config::TenantSpec;
use crate::config::vm_json::items;
use crate::tenant::console::{Console, ConsoleLog, Outlet};

/// The consoles' keys in a VM's configuration.
const CONSOLES: [&str; 3] = ["serial", "console", "debug_console"];

pub struct VmFiles {
    folder: PathBuf,
    console: Arc<Console>,
    /// `None` unless ringfence has cloud-hypervisor's standard input and output.
    serial_port: Option<Arc<SerialPort>>,
    /// False for a fleet engine, whose serial port stays as that has asked.
    hears_serial: bool,
    pipes_ever: AtomicU32,
    disks: Mutex<Vec<Disk>>,
    pub served: Vec<Arc<ServedDisk>>,
    logs: Mutex<Vec<LogPipe>>,
    /// The logs that were made for the request that is being served.
    made: Mutex<Vec<PathBuf>>,
}

impl VmFiles {
    /// The pipes go in `folder`.
    pub fn new(
        folder: &Path,
        disks: Vec<Disk>,
        served: Vec<Arc<ServedDisk>>,
        console: Arc<Console>,
        serial_port: Option<Arc<SerialPort>>,
        hears_serial: bool,
    ) -> Self {
        let (pipes_ever, logs, made) = Default::default();
        Self {
            folder: folder.into(),
            console,
            serial_port,
            hears_serial,
            pipes_ever,
            disks: disks.into(),
            served,
            logs,
            made,
        }
    }

    /// Returns the pipe that cloud-hypervisor is to write to.
    pub fn add_log(&self, path: &Path, outlet: Outlet, is_serial: bool) -> anyhow::Result<String> {
        let number = self.pipes_ever.fetch_add(1, Ordering::Relaxed);
        let pipe = self.folder.join(format!("console{number}.pipe"));
        let started =
            LogPipe::start(&pipe, path.into(), outlet, is_serial.then(|| self.console.clone()));
        self.logs.lock().push(started.with_context(|| format!("cannot make {}", pipe.display()))?);
        Ok(pipe.to_string_lossy().into())
    }

    /// Checks the disks of a `VmConfig`, which `spec` describes, and completes them in `vm`.
    pub fn adopt(&self, spec: &TenantSpec, vm: &mut Value) -> anyhow::Result<()> {
        for (index, disk) in spec.disks.iter().enumerate() {
            let Some(mut disk) = Disk::open(disk)? else { continue };
            disk.check_room(false);
            if disk.needs_type {
                vm["disks"][index]["image_type"] = json!("Raw");
            }
            self.disks.lock().push(disk);
        }
        check_pmem_is_free(spec)
    }

    /// Puts the serial port or a pipe in the place of each console whose output ringfence has to see.
    pub fn adopt_consoles(&self, spec: &TenantSpec, vm: &mut Value) -> anyhow::Result<()> {
        for key in CONSOLES {
            let (is_serial, path) =
                (key == "serial", vm[key]["file"].as_str().unwrap_or_default().to_owned());
            let default = match key {
                "serial" => "Null",
                "console" => "Tty",
                _ => "Off",
            };
            let (outlet, path) = match vm[key]["mode"].as_str().unwrap_or(default) {
                "File" if !path.is_empty() => {
                    let log = ConsoleLog::open(path.as_ref(), &spec.own_files())?;
                    self.made.lock().extend(log.is_new.then(|| path.clone().into()));
                    (Outlet::Log(log), &*path)
                }
                "Tty" if self.has_serial_port() => (Outlet::Tty, ""),
                "Null" if is_serial && self.hears_serial => (Outlet::Nowhere, ""),
                _ => continue,
            };
            ensure!(vm[key].is_object() || vm[key].is_null(), "{key} must be a JSON object");
            match self.serial_port.as_ref().filter(|port| is_serial && !port.is_taken()) {
                Some(port) => port.take(&mut vm[key], outlet)?,
                None => {
                    vm[key]["file"] = self.add_log(path.as_ref(), outlet, is_serial)?.into();
                    vm[key]["mode"] = "File".into();
                }
            }
        }
        Ok(())
    }

    /// Puts the consoles back as the client knows them.
    pub fn name_logs(&self, vm: &mut Value) {
        self.serial_port.iter().for_each(|port| port.show(&mut vm["serial"]));
        for log in self.logs.lock().iter() {
            for key in CONSOLES {
                if !names(&vm[key]["file"], &log.pipe.0) {
                    continue;
                }
                (vm[key]["mode"], vm[key]["file"]) = match (log.log.to_string_lossy(), key) {
                    (path, _) if !path.is_empty() => ("File".into(), path.into()),
                    (_, "serial") => ("Null".into(), Value::Null),
                    _ => ("Tty".into(), Value::Null),
                };
            }
        }
    }

    pub fn has_serial_port(&self) -> bool {
        self.serial_port.is_some()
    }

    fn serial_log(&self) -> Option<String> {
        self.serial_port.as_ref()?.log()
    }

    pub fn has_disks(&self) -> bool {
        !self.disks.lock().is_empty()
    }

    pub fn has_logs(&self) -> bool {
        !self.logs.lock().is_empty() || self.serial_log().is_some()
    }

    /// Lets go of everything, at the tenant's end.
    pub fn finish(&self) {
        self.keep_only(&Value::Null);
        self.serial_port.iter().for_each(|port| port.finish());
    }

    /// Lets go of all that this `VmConfig` does not have, and removes logs that were made in vain.
    pub fn keep_only(&self, vm: &Value) {
        let mut wanted: Vec<_> = items(&vm["disks"]).iter().map(|disk| &disk["path"]).collect();
        self.disks.lock().retain(|disk| {
            let index = wanted.iter().position(|path| names(path, &disk.path));
            index.map(|index| wanted.swap_remove(index)).is_some()
        });
        self.serial_port.iter().for_each(|port| port.keep_only(&vm["serial"]));
        let mut logs = self.logs.lock();
        logs.retain(|log| CONSOLES.iter().any(|key| names(&vm[key]["file"], &log.pipe.0)));
        for path in mem::take(&mut *self.made.lock()) {
            if logs.iter().all(|log| log.log != path)
                && self.serial_log().is_none_or(|it| path != Path::new(&it))
            {
                // The file is empty, so no harm is done if it stays.
                let _ = fs::remove_file(path);
            }
        }
    }

    /// Returns whether the guest has to be paused until there is room.
    pub fn check_room(&self, is_stopping: bool) -> bool {
        self.disks.lock().iter_mut().fold(false, |any, disk| disk.check_room(is_stopping) | any)
    }

    /// The disks for which the guest is paused.
    pub fn full_disks(&self) -> Vec<PathBuf> {
        self.disks.lock().iter().filter(|disk| disk.is_full).map(|disk| disk.path.clone()).collect()
    }
}

fn names(value: &Value, path: &Path) -> bool {
    value.as_str().is_some_and(|text| Path::new(text) == path)
}
