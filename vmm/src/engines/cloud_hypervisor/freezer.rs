//! cloud-hypervisor's part in saving or moving its guest. ringfence reads the RAM itself, on both engines.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use ringfence_backend::written::PageSet;
use serde_json::{Value, json};

use super::api::Api;
use super::control::Control;
use super::migration::Layout;
use super::replacing::Replacement;
use super::sender::Sender;
use crate::config::{Author, TenantSpec};
use crate::engines::raw_disk::Image;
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
    frozen: Option<(Layout, Value)>,
    replacement: Replacement,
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
        let (replacement, (layout, sender, frozen)) =
            (Replacement::new(control.clone()), Default::default());
        Ok(Self { control, spec, clients_vm, layout, sender, frozen, replacement })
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

    fn describe_running(&mut self) -> anyhow::Result<&Layout> {
        Ok(self.layout.insert(self.control.api.complete(Sender::start(&self.control.api)?.1)))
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
        Ok(json!(self.describe_running()?))
    }

    fn logging_fills_ram(&self) -> bool {
        true
    }

    fn log_writes(&mut self) -> anyhow::Result<()> {
        let api = &self.control.api;
        let (sender, layout) = Sender::start(api)?;
        let layout = api.complete(layout);
        self.check_is_unchanged(&layout)?;
        if self.images().next().is_some() {
            self.replacement
                .start_new_vmm(&layout)
                .context("a second cloud-hypervisor has to stand by for its disks")?;
        }
        api.has_begun_a_migration.store(true, SeqCst);
        self.sender.insert(sender).log_writes()
    }

    fn collect(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<()> {
        self.sender.iter_mut().try_for_each(|it| it.collect(pages, go_on))
    }

    fn freeze(&mut self, pages: &mut PageSet, _: GoOn) -> anyhow::Result<Frozen> {
        let is_upgrade = self.sender.is_none() && self.replacement.has_new_vmm();
        let frozen = match (&mut self.sender, self.layout.clone()) {
            (Some(sender), Some(layout)) => (layout, sender.finish(pages)?),
            _ => describe(&self.control.api).context("cloud-hypervisor cannot describe its VM")?,
        };
        let (layout, state) = self.frozen.insert(frozen).clone();
        self.check_is_unchanged(&layout)?;
        // A new VMM in the same tenant finds the served disks as they are.
        self.images().filter(|_| !is_upgrade).try_for_each(Image::freeze)?;
        Ok(Frozen { layout: json!(layout), state })
    }

    fn ran_until(&self) -> Option<Instant> {
        self.sender.as_ref().map(|it| it.ran_until)
    }

    fn let_go(&mut self, is_local: bool) -> anyhow::Result<()> {
        self.images().try_for_each(Image::unlock)?;
        if is_local && self.has_exclusive_files() { self.replacement.delete_vm() } else { Ok(()) }
    }

    fn start_new_vmm(&mut self) -> anyhow::Result<()> {
        let layout = self.describe_running()?.clone();
        self.replacement.start_new_vmm(&layout)
    }

    fn pass_to_new_vmm(&mut self) -> anyhow::Result<()> {
        let (must_wait, (_, state)) =
            (self.has_exclusive_files(), self.frozen.as_ref().context("it is not frozen")?);
        self.replacement.pass_to_new_vmm(state, must_wait)
    }

    /// Once cloud-hypervisor has begun a migration, taking the VM's state cuts its vhost-user devices off
    /// for good. If it then resumes, as it does when the migration fails, it can never pause again while
    /// one of them is in use. A guest that has parked has stopped its kicker, but not its disks.
    fn thaw(&mut self) -> anyhow::Result<()> {
        self.images().try_for_each(|image| image.lock().map(|()| image.gate.open()))?;
        let sent_state = self.sender.as_mut().and_then(|it| it.state.take());
        if let Some(state) = sent_state.as_ref().filter(|_| self.replacement.has_new_vmm()) {
            return self.replacement.fall_back_on_new_vmm(state);
        }
        self.sender = None;
        let is_cut_off = self.control.api.has_begun_a_migration.load(SeqCst)
            && (sent_state.is_some() || self.frozen.is_some());
        if is_cut_off && !self.replacement.lacks_vm() {
            self.frozen = Some(describe(&self.control.api)?);
            self.replacement.delete_vm()?;
        }
        match self.frozen.take().filter(|_| self.replacement.lacks_vm()) {
            Some((layout, state)) => self.replacement.reload(layout, &state),
            None => Ok(()),
        }
    }

    fn abandon(&mut self) -> bool {
        self.sender.take().is_some_and(|sender| sender.complete().is_ok())
    }
}

impl Drop for Freezer {
    fn drop(&mut self) {
        self.sender = None;
        self.control.api.is_freezing.store(false, SeqCst);
    }
}
