//! `ringfence serve`: protected devices for a VMM that someone else starts.

use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use ringfence_backend::iommu::Iommu;

use super::cloud_hypervisor::{Upstream, VMM_SOCKET, foreign};
use super::vfio_user::{AsOffered, Offer, Offers, Shared};
use super::{Announce, Engine, EnginePlan, Site};
use crate::config::{Checked, TenantSpec};
use crate::confine::sandbox::confine_server;
use crate::process::{Folder, logging, systemd};
use crate::tenant::life::Life;
use crate::tenant::{GuestControl, Tenant};

const GLANCE: Duration = Duration::from_millis(100);

pub struct Plan(Checked);

/// The devices stop before their sockets' folder goes.
struct Serving<'a> {
    control: Arc<Control>,
    offers: Offers,
    offered: Vec<Offer>,
    stopped: mpsc::Receiver<()>,
    announce: Announce<'a>,
    folder: Folder,
}

struct Control {
    shared: Arc<Shared>,
    vmm: Upstream,
    vmm_version: Mutex<Option<String>>,
    stop: mpsc::Sender<()>,
}

impl Plan {
    pub fn new(spec: TenantSpec) -> anyhow::Result<Self> {
        spec.check().map(Self)
    }
}

impl EnginePlan for Plan {
    fn checked(&self) -> &Checked {
        &self.0
    }

    fn hears_serial(&self) -> bool {
        false
    }

    fn build<'a>(self: Box<Self>, site: Site<'a>) -> anyhow::Result<Box<dyn Engine + 'a>> {
        let (checked, folder) = (self.0, site.folder.context("the tenant has no folder")?);
        if !checked.spec.no_sandbox {
            confine_server(site.files, &folder.root)?;
        }
        logging::stop_waiting()?;
        let mut offers = Offers::new(&folder.path, &checked, Box::new(AsOffered), &site.life)?;
        offers.shared.iommu.doubt_memory(Some(foreign::UNKNOWN_VMM));
        let offered = offers.add(&checked.spec.devices, &checked.shape)?;
        let api: PathBuf = checked.spec.vmm_api.unwrap_or(folder.path.join(VMM_SOCKET));
        let (stop, stopped) = mpsc::channel();
        let control = Control {
            shared: offers.shared.clone(),
            vmm: Upstream::of_another(api),
            vmm_version: None.into(),
            stop,
        };
        let (control, announce) = (control.into(), site.announce);
        Ok(Box::new(Serving { control, offers, offered, stopped, announce, folder }))
    }
}

impl Serving<'_> {
    /// Returns at the tenant's stop. All that ringfence knows of another VMM's guest is whether its RAM is there.
    fn follow_guest(&self, life: &Life) -> anyhow::Result<()> {
        let (Control { shared, vmm, vmm_version, .. }, mut had_ram, mut goes_on) =
            (&*self.control, false, true);
        while goes_on {
            goes_on = self.stopped.recv_timeout(GLANCE) == Err(RecvTimeoutError::Timeout);
            let has_ram = shared.ram.bytes() > 0;
            match (std::mem::replace(&mut had_ram, has_ram), has_ram) {
                (false, true) => {
                    life.note_boot();
                    foreign::inspect(&self.folder.path, &vmm.briefly(), &shared.iommu)?;
                    let ping = vmm.briefly().ask("vmm.ping").unwrap_or_default();
                    *vmm_version.lock() = ping["version"].as_str().map(Into::into);
                }
                (true, false) => {
                    life.note_power_off();
                    shared.iommu.doubt_memory(Some(foreign::UNKNOWN_VMM));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Engine for Serving<'_> {
    fn control(&self) -> Arc<dyn GuestControl> {
        self.control.clone()
    }

    /// The guest boots when its VMM has been told of the sockets.
    fn boot(&mut self, _: &Arc<Tenant>) -> anyhow::Result<()> {
        let values = Vec::from_iter(self.offered.iter().map(|offer| offer.keys().to_string()));
        let flags = format!("--user-device {}", values.join(" "));
        let settings = format!("{}{flags}\n", foreign::DEVICES_SETTING);
        fs::write(self.folder.path.join(foreign::VMM_SETTINGS), settings)?;
        (self.announce)(&self.offered, &flags)?;
        systemd::say_ready().context("cannot tell systemd that the sockets are ready")
    }

    fn run(self: Box<Self>, tenant: &Arc<Tenant>) -> anyhow::Result<u8> {
        let followed = self.follow_guest(&tenant.life);
        if (tenant.has_failed() || followed.is_err()) && !self.control.vmm.does("vmm.shutdown") {
            log::warn!("end the VMM now: it keeps the devices, for which the host may be waiting");
        }
        drop(self.offers);
        followed.map(|()| 0)
    }
}

impl GuestControl for Control {
    fn vcpus(&self) -> u16 {
        self.shared.vcpus
    }

    fn memory_bytes(&self) -> u64 {
        self.shared.ram.bytes()
    }

    fn iommu(&self) -> Arc<Iommu> {
        self.shared.iommu.clone()
    }

    fn vmm_version(&self) -> Option<String> {
        self.vmm_version.lock().clone()
    }

    /// Without the VMM's API, the devices only keep working while someone else stops the guest.
    fn press_power_button(&self) -> bool {
        self.vmm.press_power_button(true);
        self.shared.ram.bytes() > 0
    }

    fn controls_guest(&self) -> bool {
        false
    }

    fn reset(&self) -> anyhow::Result<()> {
        anyhow::bail!("another VMM runs the guest")
    }

    fn stop(&self) {
        // The send fails only once the tenant is ending.
        let _ = self.stop.send(());
    }
}
