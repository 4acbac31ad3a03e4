//! cloud-hypervisor's part in saving or moving its guest. ringfence reads the RAM itself, on both engines.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use anyhow::{Context, bail, ensure};
use ringfence_backend::written::PageSet;
use serde_json::{Value, json};

use super::api::Api;
use super::control::{Control, Vmm};
use super::migration::Layout;
use super::monitor::Happening;
use super::new_vmm::NewVmm;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::config::{Author, TenantSpec};
use crate::engines::raw_disk::Image;
use crate::engines::vfio_user::Handover;
use crate::host::disk::GoOn;
use crate::tenant::snapshot::{self, Frozen};

/// cloud-hypervisor writes these in this order, and stops at one that exists already.
const FILES: [&str; 3] = ["config.json", "state.json", "memory-ranges"];
const MOST_BYTES: u64 = 48 << 20;
/// Another process has a part of these devices' state, or they have memory of their own.
const UNSAVABLE: [&str; 8] = [
    "--fs",
    "--generic-vhost-user",
    "--vdpa",
    "--user-device",
    "--pmem",
    "--tpm",
    "--ivshmem",
    "--pvmemcontrol",
];

/// The one folder that cloud-hypervisor may write.
pub fn workplace(tenants_folder: &Path) -> PathBuf {
    tenants_folder.join("saving")
}

pub fn check(spec: &TenantSpec) -> anyhow::Result<()> {
    if let Some(flag) = UNSAVABLE.into_iter().find(|flag| spec.engine_flags.has(flag)) {
        bail!("the state of a device of {flag} cannot be saved");
    }
    ensure!(
        !spec.net.iter().any(|net| net.is_on("vhost_user") || net.has("fd") || net.has("fds")),
        "a --net with vhost_user= or fd= cannot be saved"
    );
    for disk in &spec.disks {
        let file = disk
            .file()
            .context("a vhost-user server has one of its disks, whose state cannot be saved")?;
        ensure!(
            disk.readonly || disk.image_type.as_ref().is_none_or(|it| it == "raw"),
            "cloud-hypervisor keeps the tables of {} in memory, and may not have written them when the guest stops; use a raw disk",
            file.path.display()
        );
    }
    Ok(())
}

/// Each part of cloud-hypervisor's snapshot has its own state as JSON within a string.
fn own_state(part: &Value) -> anyhow::Result<Value> {
    Ok(serde_json::from_str(
        part["snapshot_data"]["state"].as_str().context("a part has no state")?,
    )?)
}

/// Pauses the VM if it runs.
fn describe(api: &Api) -> anyhow::Result<(Layout, Value)> {
    if !api.upstream.does("vm.pause") {
        ensure!(api.upstream.is("Paused"), "its vCPUs have not stopped");
    }
    let [config, state, memory] = FILES.map(|name| workplace(&api.folder).join(name));
    let clear = || [&config, &state].into_iter().for_each(|path| _ = fs::remove_file(path));
    clear();
    File::create(memory)?;
    let url = format!("file://{}", workplace(&api.folder).display());
    // The call fails at the RAM, which is what keeps that from being copied into this folder.
    let answer =
        api.upstream.call("PUT", "vm.snapshot", Some(json!({ "destination_url": url })))?;
    let read = |path| {
        anyhow::Ok(serde_json::from_reader::<_, Value>(BufReader::new(
            File::open(path)?.take(MOST_BYTES),
        ))?)
    };
    let both = read(&config).and_then(|config| Ok((config, read(&state)?)));
    clear();
    let (vm_config, state) = both.or_else(|error| answer.into_result().and(Err(error)))?;
    let layout = Layout {
        vm_config,
        common_cpuid: own_state(&state)?["common_cpuid"].take(),
        memory_manager_data: own_state(&state["snapshots"]["memory-manager"])?,
        folder: String::new(),
    };
    Ok((api.complete(layout), state))
}

pub struct Freezer {
    control: Arc<Control>,
    spec: TenantSpec,
    clients_vm: Option<Value>,
    /// The layout that the guest was offered with.
    layout: Option<Layout>,
    sender: Option<Sender>,
    /// Whether cloud-hypervisor was let to take the VM's state, and what that gave.
    was_frozen: bool,
    frozen: Option<(Layout, Value)>,
    /// It lasts from when the VM is deleted until another has taken its place.
    handover: Option<Handover>,
    new_vmm: Option<(Receiver, NewVmm)>,
    /// The process that a new one has replaced, and the call that deletes its VM.
    old_vmm: Option<(Arc<Vmm>, Option<JoinHandle<anyhow::Result<()>>>)>,
}

impl Freezer {
    pub fn new(control: Arc<Control>) -> anyhow::Result<Self> {
        let api = &control.api;
        ensure!(api.version.can_outlast_a_power_off(), "that needs cloud-hypervisor v53 or later");
        ensure!(
            api.shared().ram.bytes() > 0,
            "cloud-hypervisor shares a guest's RAM only with a tenant that has a device"
        );
        let launched = api.launched.lock().clone();
        let clients_vm = (!launched.is_only_client()).then(|| api.clients_vm()).transpose()?;
        let spec =
            clients_vm.as_ref().map_or(Ok(launched), |vm| api.spec_of(vm, Author::ApiClient))?;
        check(&spec)?;
        api.is_freezing.store(true, SeqCst);
        let (layout, sender, frozen, handover, new_vmm, old_vmm) = Default::default();
        Ok(Self {
            control,
            spec,
            clients_vm,
            layout,
            sender,
            was_frozen: false,
            frozen,
            handover,
            new_vmm,
            old_vmm,
        })
    }

    fn images(&self) -> impl Iterator<Item = &Image> {
        self.control.api.files.served.iter().map(|disk| &disk.image)
    }

    /// A client of the API socket can change the VM at any time.
    fn check_is_unchanged(&self, now: &Layout) -> anyhow::Result<()> {
        ensure!(
            self.layout.as_ref().is_none_or(|it| it.vm_config == now.vm_config),
            "its VM has changed meanwhile"
        );
        Ok(())
    }

    /// Whether a second VM on this host could not have all that this one has.
    fn has_exclusive_files(&self) -> bool {
        let writable = self.spec.disks.iter().filter(|disk| !disk.readonly).count();
        !self.spec.net.is_empty() || self.spec.vsock.is_some() || writable > self.images().count()
    }

    /// Leaves the functions and the RAM as they are, and tells the tenant's life nothing.
    fn prepare_to_delete(&mut self) {
        let api = &self.control.api;
        self.handover = Some(Handover::begin(api.shared()));
        api.files.served.iter().for_each(|disk| disk.give_up_waiting());
        api.expect(Happening::PowerOff);
    }

    fn delete(&mut self) -> anyhow::Result<()> {
        self.prepare_to_delete();
        self.control.api.upstream.carry_out("vm.delete")
    }

    /// The VM is paused afterwards.
    fn load(&self, receiver: &mut Receiver) -> anyhow::Result<()> {
        let (_, state) = self.frozen.as_ref().context("the VM's state is lost")?;
        self.control.api.expect(Happening::Boot);
        receiver.state(state).and_then(|()| receiver.complete(false))
    }

    /// Gives cloud-hypervisor the guest again, in a new VM.
    fn reload(&mut self) -> anyhow::Result<()> {
        let api = self.control.api.clone();
        if self.handover.is_none() {
            self.frozen = Some(describe(&api)?);
            self.delete()?;
        }
        let (mut layout, _) = self.frozen.clone().context("the VM's state is lost")?;
        // The process is confined already, and Linux allows it only 16 layers of that.
        api.has_landlock.fetch_or(layout.vm_config["landlock_enable"].take() == true, SeqCst);
        layout.vm_config["landlock_enable"] = false.into();
        let mut receiver = Receiver::connect(&api.upstream, &api.folder)?;
        receiver.configure(&layout, &api.shared().ram.files()?)?;
        self.load(&mut receiver)?;
        self.end_handover();
        Ok(())
    }

    fn end_handover(&mut self) {
        self.handover.take().map(Handover::finish);
        self.control.api.has_begun_a_migration.store(false, SeqCst);
    }
}

impl snapshot::Freezer for Freezer {
    fn disks(&self) -> anyhow::Result<Vec<File>> {
        let open = |path: &PathBuf| match self.images().find(|image| image.path == *path) {
            Some(image) => image.try_clone_file(),
            None => File::open(path),
        };
        let paths = self.spec.disks.iter().flat_map(|disk| &disk.path);
        paths.map(|path| open(path).with_context(|| path.display().to_string())).collect()
    }

    fn clients_vm(&self) -> Option<Value> {
        self.clients_vm.clone()
    }

    fn layout(&mut self) -> anyhow::Result<Value> {
        let layout = self.control.api.complete(Sender::start(&self.control.api)?.1);
        Ok(json!(self.layout.insert(layout)))
    }

    fn logging_fills_ram(&self) -> bool {
        true
    }

    fn log_writes(&mut self) -> anyhow::Result<()> {
        let api = &self.control.api;
        let (sender, layout) = Sender::start(api)?;
        self.check_is_unchanged(&api.complete(layout))?;
        api.has_begun_a_migration.store(true, SeqCst);
        self.sender.insert(sender).log_writes()
    }

    fn collect(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<()> {
        // Any round can be the last, if cloud-hypervisor pauses against all reckoning.
        self.sender.iter_mut().try_for_each(|it| it.collect(pages, go_on)).inspect_err(|_| {
            self.was_frozen |= self.control.api.life.is_still();
        })
    }

    fn freeze(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<Frozen> {
        self.was_frozen = true;
        let frozen = match (&mut self.sender, self.layout.clone()) {
            (Some(sender), Some(layout)) => (layout, sender.finish(pages, go_on)?),
            _ => describe(&self.control.api).context("cloud-hypervisor cannot describe its VM")?,
        };
        self.check_is_unchanged(&frozen.0)?;
        // A new VMM in the same tenant finds the served disks as they are.
        self.images().filter(|_| self.new_vmm.is_none()).try_for_each(Image::freeze)?;
        let (layout, state) = self.frozen.insert(frozen);
        Ok(Frozen { layout: json!(layout), state: state.clone() })
    }

    fn let_go(&mut self, is_local: bool) -> anyhow::Result<()> {
        self.images().try_for_each(Image::unlock)?;
        if is_local && self.has_exclusive_files() { self.delete() } else { Ok(()) }
    }

    fn start_new_vmm(&mut self) -> anyhow::Result<()> {
        let (Control { api, helper, .. }, ram) =
            (&*self.control, self.control.api.shared().ram.files()?);
        let (new, layout) = (
            NewVmm::start(helper.as_ref().context("it has no helper")?)?,
            api.complete(Sender::start(api)?.1),
        );
        let mut receiver = Receiver::connect(&new.upstream, &api.folder)?;
        receiver.configure(&layout, &ram)?;
        (self.layout, self.new_vmm) = (Some(layout), Some((receiver, new)));
        Ok(())
    }

    fn pass_to_new_vmm(&mut self) -> anyhow::Result<()> {
        let (mut receiver, mut new) =
            self.new_vmm.take().context("no new cloud-hypervisor waits")?;
        let (control, must_wait) = (self.control.clone(), self.has_exclusive_files());
        self.prepare_to_delete();
        // Freeing a VM takes longer the more RAM it has, and its connections close before that.
        let old = control.api.upstream.clone();
        let deleting = thread::Builder::new()
            .name("deleting".into())
            .spawn(move || old.carry_out("vm.delete"))?;
        let mut deleting = Some(deleting);
        let mut await_deletion =
            || deleting.take().map(|it| it.join().ok().context("the call has failed")?).transpose();
        let loaded = if must_wait { await_deletion().map(drop) } else { Ok(()) }
            .and_then(|()| self.load(&mut receiver));
        if let Err(error) =
            loaded.and_then(|()| Ok(fs::rename(&new.upstream.path, &control.api.upstream.path)?))
        {
            self.handover.iter().for_each(Handover::disown_connections);
            drop((new, receiver));
            return await_deletion().and(Err(error));
        }
        self.end_handover();
        let old = control
            .replace_vmm(new.process.take().context("it has no process")?, new.release.clone());
        self.old_vmm = Some((old, deleting));
        Ok(())
    }

    fn thaw(&mut self) -> anyhow::Result<()> {
        // cloud-hypervisor may run the guest again at once, so the disks' gates open first.
        self.images().try_for_each(|image| image.lock().map(|()| image.gate.open()))?;
        (self.sender, self.new_vmm) = (None, None);
        // Once cloud-hypervisor has begun a migration, taking the VM's state cuts its vhost-user devices off.
        let is_cut_off = std::mem::take(&mut self.was_frozen)
            && self.control.api.has_begun_a_migration.load(SeqCst);
        if is_cut_off || self.handover.is_some() { self.reload() } else { Ok(()) }
    }

    fn abandon(&mut self) -> bool {
        self.sender.take().is_some_and(|sender| sender.complete().is_ok())
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        (self.sender, self.new_vmm) = (None, None);
        self.control.api.await_expected();
        if let Some((old, deleting)) = self.old_vmm.take() {
            old.process.kill();
            deleting.map(JoinHandle::join);
        }
        self.control.api.is_freezing.store(false, SeqCst);
    }
}
