//! Gives a guest to a cloud-hypervisor without a VM, as if another one were migrating it there.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::Upstream;
use super::http::Response;
use super::migration::{self, Layout};
use crate::config::vm_json::items;
use crate::engines::vhost_user;
use crate::process::descriptors;

/// Each request is a round trip, so small runs of pages are gathered up to this size.
const BATCH: usize = 256 << 10;

/// Dropping this calls the migration off, and returns once cloud-hypervisor takes calls again.
pub struct Receiver {
    pub peer: UnixStream,
    /// `vm.receive-migration`, which is answered only at the end.
    call: Option<JoinHandle<anyhow::Result<Response>>>,
    table: Vec<u8>,
    bytes: Vec<u8>,
}

/// A restored vhost-user device keeps only the features that its guest has accepted, and the log of writes is
/// none of the guest's. Without it, the VM could never migrate again. All such devices are ringfence's own.
fn keep_logs_of_writes(state: &mut Value) {
    let devices =
        state.pointer_mut("/snapshots/device-manager/snapshots").and_then(Value::as_object_mut);
    for text in
        devices.into_iter().flatten().filter_map(|(_, it)| it.pointer_mut("/snapshot_data/state"))
    {
        let own = text.as_str().filter(|it| it.contains("acked_protocol_features"));
        let Some(mut own) = own.and_then(|it| serde_json::from_str::<Value>(it).ok()) else {
            continue;
        };
        if let Some(features) = own["acked_features"].as_u64() {
            own["acked_features"] = (features | vhost_user::FEATURES.bits()).into();
            *text = own.to_string().into();
        }
    }
}

impl Receiver {
    /// `folder` is the tenant's.
    pub fn connect(vmm: &Upstream, folder: &Path) -> anyhow::Result<Self> {
        let (socket, vmm) = (super::freezer::workplace(folder).join("incoming.sock"), vmm.clone());
        // An earlier one may have left it.
        let _ = fs::remove_file(&socket);
        let body = json!({ "receiver_url": format!("unix:{}", socket.display()) });
        let call = thread::Builder::new()
            .name("receiver".into())
            .spawn(move || vmm.call("PUT", "vm.receive-migration", Some(body)))?;
        while !call.is_finished() {
            match UnixStream::connect(&socket) {
                Ok(peer) => {
                    return Ok(Self {
                        peer,
                        call: Some(call),
                        table: Vec::new(),
                        bytes: Vec::new(),
                    });
                }
                Err(_) => thread::sleep(Duration::from_millis(1)),
            }
        }
        call.join().ok().context("the call to cloud-hypervisor has failed")??.into_result()?;
        bail!("cloud-hypervisor has not waited for the guest")
    }

    /// Has it check the machine and prepare the RAM. `ram` are the files that have that already, if any do.
    pub fn configure(&mut self, layout: &Layout, ram: &[(u64, File)]) -> anyhow::Result<()> {
        self.tell(migration::START, &[], &[], "migration")?;
        for region in items(&layout.memory_manager_data["guest_ram_mappings"])
            .iter()
            .filter(|_| !ram.is_empty())
        {
            let file = ram.iter().find(|(address, _)| region["gpa"] == *address);
            let ((_, file), slot) =
                file.zip(region["slot"].as_u64()).context("a region of RAM has no file")?;
            self.peer.write_all(&migration::head(migration::MEMORY_FILE, size_of::<u32>()))?;
            descriptors::send(&self.peer, &(slot as u32).to_le_bytes(), &[file])?;
            self.hear("RAM")?;
        }
        self.tell(migration::CONFIG, &serde_json::to_vec(layout)?, &[], "configuration or its CPU")
    }

    fn hear(&mut self, what: &str) -> anyhow::Result<()> {
        let is_taken =
            migration::read_head(&mut self.peer).is_ok_and(|(status, _)| status == migration::OK);
        ensure!(is_taken, "cloud-hypervisor refuses the guest's {what}; the tenant's log says why");
        Ok(())
    }

    /// The head's length covers only the first part.
    fn tell(
        &mut self,
        command: u16,
        first: &[u8],
        second: &[u8],
        what: &str,
    ) -> anyhow::Result<()> {
        let start = [&migration::head(command, first.len()), first].concat();
        // If it has stopped reading, its answer says so.
        let _ = self.peer.write_all(&start).and_then(|()| self.peer.write_all(second));
        self.hear(what)
    }

    pub fn pages(&mut self, address: u64, bytes: &[u8]) -> anyhow::Result<()> {
        let entry = [address, bytes.len() as u64].map(u64::to_le_bytes);
        if bytes.len() >= BATCH / 4 {
            return self
                .flush()
                .and_then(|()| self.tell(migration::MEMORY, entry.as_flattened(), bytes, "RAM"));
        }
        self.table.extend(entry.as_flattened());
        self.bytes.extend(bytes);
        if self.table.len() + self.bytes.len() < BATCH { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        let (table, bytes) = (std::mem::take(&mut self.table), std::mem::take(&mut self.bytes));
        if table.is_empty() { Ok(()) } else { self.tell(migration::MEMORY, &table, &bytes, "RAM") }
    }

    /// cloud-hypervisor connects to its devices and locks its disks now.
    pub fn state(&mut self, mut state: Value) -> anyhow::Result<()> {
        keep_logs_of_writes(&mut state);
        self.flush()
            .and_then(|()| self.tell(migration::STATE, &serde_json::to_vec(&state)?, &[], "state"))
    }

    pub fn complete(&mut self, runs: bool) -> anyhow::Result<()> {
        self.tell(
            if runs { migration::COMPLETE } else { migration::COMPLETE_PAUSED },
            &[],
            &[],
            "start",
        )
    }

    /// cloud-hypervisor's answer to the call, once the migration has ended.
    pub fn answer(mut self) -> anyhow::Result<Response> {
        self.call
            .take()
            .and_then(|call| call.join().ok())
            .context("the call to cloud-hypervisor has failed")?
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        // Without this word, cloud-hypervisor would keep a VM that it has got the state of.
        let _ = self.peer.write_all(&migration::head(migration::ABANDON, 0));
        let _ = self.peer.shutdown(std::net::Shutdown::Write);
        self.call.take().map(JoinHandle::join);
    }
}
