//! Replacing cloud-hypervisor's VM with another that has the same RAM, devices and state: in the same
//! process, or in a new one. The new VM is paused, and the tenant's life hears nothing of it.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Context;
use serde_json::Value;

use super::control::{Control, Vmm};
use super::migration::Layout;
use super::monitor::Happening;
use super::new_vmm::NewVmm;
use super::receiver::Receiver;
use crate::engines::vfio_user::Handover;
use crate::process::socket;
use crate::tenant::power::comes_true;

const PATIENCE: Duration = Duration::from_secs(60);

type Deleting = JoinHandle<anyhow::Result<()>>;

pub struct Replacement {
    control: Arc<Control>,
    /// It lasts from when the VM goes until another has taken its place.
    handover: Option<Handover>,
    /// The process goes first, so that it does not log the migration's end as a failure.
    waiting: Option<(NewVmm, Receiver)>,
    /// The process that a new one has replaced, and the call that deletes its VM.
    old: Option<(Arc<Vmm>, Option<Deleting>)>,
}

fn join(deleting: &mut Option<Deleting>) -> anyhow::Result<()> {
    deleting.take().map_or(Ok(()), |it| it.join().ok().context("the call has failed")?)
}

impl Replacement {
    pub fn new(control: Arc<Control>) -> Self {
        Self { control, handover: None, waiting: None, old: None }
    }

    pub fn lacks_vm(&self) -> bool {
        self.handover.is_some()
    }

    pub fn has_new_vmm(&self) -> bool {
        self.waiting.is_some()
    }

    /// Starts the installed cloud-hypervisor, and has it check the machine.
    pub fn start_new_vmm(&mut self, layout: &Layout) -> anyhow::Result<()> {
        let Control { api, helper, .. } = &*self.control;
        let new = NewVmm::start(helper.as_ref().context("it has no helper")?)?;
        let receiver = Receiver::connect(&new.upstream, &api.folder)?;
        self.waiting.insert((new, receiver)).1.configure(layout, &api.shared().ram.files()?)
    }

    fn begin_handover(&mut self) {
        let api = &self.control.api;
        self.handover.get_or_insert_with(|| Handover::begin(api.shared())).disown_connections();
        api.files.served.iter().for_each(|disk| disk.give_up_waiting());
    }

    pub fn delete_vm(&mut self) -> anyhow::Result<()> {
        self.begin_handover();
        self.control.api.expect(Happening::PowerOff);
        self.control.api.upstream.carry_out("vm.delete")
    }

    fn load(&mut self, receiver: &mut Receiver, state: &Value) -> anyhow::Result<()> {
        let api = &self.control.api;
        // A cloud-hypervisor that was killed has left its socket.
        api.launched.lock().vsock_socket().map(socket::remove_if_stale).transpose()?;
        api.expect(Happening::Boot);
        receiver.state(state.clone()).and_then(|()| receiver.complete(false))?;
        self.handover.take().into_iter().for_each(Handover::finish);
        api.has_begun_a_migration.store(false, SeqCst);
        Ok(())
    }

    /// Call it once the VM is deleted.
    pub fn reload(&mut self, mut layout: Layout, state: &Value) -> anyhow::Result<()> {
        let api = self.control.api.clone();
        self.waiting = None;
        // The process is confined already, and Linux allows it only 16 layers of that.
        api.has_landlock.fetch_or(layout.vm_config["landlock_enable"].take() == true, SeqCst);
        layout.vm_config["landlock_enable"] = false.into();
        let mut receiver = Receiver::connect(&api.upstream, &api.folder)?;
        receiver.configure(&layout, &api.shared().ram.files()?)?;
        self.load(&mut receiver, state)
    }

    /// Makes the new process the tenant's, and returns the old one.
    fn adopt(&self, new: &mut NewVmm) -> anyhow::Result<Arc<Vmm>> {
        fs::rename(&new.upstream.path, &self.control.api.upstream.path)?;
        Ok(self
            .control
            .replace_vmm(new.process.take().context("it has no process")?, new.release.clone()))
    }

    /// After a failure, the old process has no VM, and can [`Self::reload`] it. With `must_wait`, the old
    /// VM has files that the new one needs.
    pub fn pass_to_new_vmm(&mut self, state: &Value, must_wait: bool) -> anyhow::Result<()> {
        let (mut new, mut receiver) =
            self.waiting.take().context("no new cloud-hypervisor waits")?;
        self.begin_handover();
        self.control.api.expect(Happening::PowerOff);
        // Freeing a VM takes longer the more RAM it has, and its connections close before that.
        let (old, thread) =
            (self.control.api.upstream.clone(), thread::Builder::new().name("deleting".into()));
        let mut deleting = Some(thread.spawn(move || old.carry_out("vm.delete"))?);
        let waited = if must_wait { join(&mut deleting) } else { Ok(()) };
        match waited
            .and_then(|()| self.load(&mut receiver, state))
            .and_then(|()| self.adopt(&mut new))
        {
            Ok(old) => {
                self.old = Some((old, deleting));
                Ok(())
            }
            Err(error) => {
                self.begin_handover();
                drop((new, receiver));
                join(&mut deleting).and(Err(error))
            }
        }
    }

    /// The same for an old process that is stuck in a migration, and is killed for it.
    pub fn fall_back_on_new_vmm(&mut self, state: &Value) -> anyhow::Result<()> {
        let (mut new, mut receiver) =
            self.waiting.take().context("no new cloud-hypervisor waits")?;
        self.begin_handover();
        let old = self.adopt(&mut new)?;
        old.process.kill();
        comes_true(PATIENCE, || old.process.has_ended());
        self.load(&mut receiver, state)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        self.control.api.await_expected();
        if let Some((old, mut deleting)) = self.old.take() {
            old.process.kill();
            // Its VM has gone either way.
            let _ = join(&mut deleting);
        }
    }
}
