//! A running cloud-hypervisor: what its events mean for the guest's life, and what the control plane
//! can do with it.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::Iommu;
use ringfence_backend::vfio::AssignedDevice;

use super::api::Api;
use super::boot_links::BootLinks;
use super::monitor::Happening;
use super::process::Process;
use super::vmm_log::Fatal;
use super::{freezer, plugging};
use crate::config::DeviceSpec;
use crate::config::vm_json::items;
use crate::engines::helper::Helper;
use crate::process::installed::Installed;
use crate::tenant::GuestControl;
use crate::tenant::life::GuestState;
use crate::tenant::snapshot::Freezer;

/// What cloud-hypervisor does when its guest powers off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AtPowerOff {
    /// The program ends, just as after a fault or a signal. A stand-in and a release before v53 do so.
    Ends,
    /// The program stays, so that the guest can boot again. ringfence ends it if no reboot is wanted.
    Stays,
    /// The program stays for a client that has asked for that.
    StaysForClient,
}

/// The cloud-hypervisor that has the VM. An upgrade replaces it.
pub struct Vmm {
    pub process: Process,
    pub release: String,
    pub program: Installed,
}

pub struct Control {
    pub vmm: ArcSwap<Vmm>,
    pub helper: Option<Helper>,
    pub api: Arc<Api>,
    pub at_power_off: AtPowerOff,
    pub boot_links: Option<BootLinks>,
    /// Whether the first guest came from a snapshot or from another tenant.
    pub has_arrived: bool,
    pub fatal: Fatal,
    /// Why the guest could not boot again.
    pub failure: OnceLock<String>,
}

impl Control {
    /// Returns the old one.
    pub fn replace_vmm(&self, process: Process, release: String) -> Arc<Vmm> {
        let program = Installed::at(self.vmm.load().program.path().into());
        let old = self.vmm.swap(Arc::new(Vmm { process, release, program }));
        if old.process.was_asked_to_stop() {
            self.stop();
        }
        old
    }

    /// Returns whether a file to boot from has been replaced.
    fn follow_boot_files(&self) -> anyhow::Result<bool> {
        self.boot_links
            .as_ref()
            .zip(self.helper.as_ref())
            .map_or(Ok(false), |(links, helper)| links.follow(helper))
    }

    /// Every end of a VM has the same event.
    fn is_guests_own_end(&self) -> bool {
        !self.api.take_cut()
            && !self.vmm.load().process.was_asked_to_stop()
            && match self.at_power_off {
                AtPowerOff::Ends => self.fatal.get().is_none(),
                _ => self.api.upstream.briefly().info().is_ok_and(|info| !info.is_null()),
            }
    }

    /// A failure leaves no guest, so it ends the tenant.
    fn boot_again(&self, action: &str) -> anyhow::Result<()> {
        self.api.upstream.carry_out(action).inspect_err(|error| {
            self.failure.get_or_init(|| format!("the guest cannot boot again: {error:#}"));
            self.stop();
        })
    }

    /// A guest that reboots by itself does not wait for its links. So its boot starts over at once.
    fn replace_a_stale_boot(&self) {
        // A guest that was restored has not booted, and must not be reset.
        match (self.api.life.status().boots > 1 || !self.has_arrived)
            .then(|| self.follow_boot_files())
        {
            Some(Ok(true)) => _ = self.boot_again("vm.reboot"),
            Some(Err(error)) => {
                guest_warn!("the guest boots its earlier kernel and initramfs: {error:#}")
            }
            _ => {}
        }
    }

    fn follow_power_off(&self) {
        match (self.api.life.note_power_off(), self.at_power_off) {
            (_, AtPowerOff::Ends) | (false, AtPowerOff::StaysForClient) => {}
            (false, AtPowerOff::Stays) => self.stop(),
            (true, _) => _ = self.boot_again("vm.boot"),
        }
    }

    pub fn follow(&self, happening: &Happening) {
        let life = &self.api.life;
        match *happening {
            _ if self.api.take_expected(happening) => {}
            Happening::Boot => {
                self.api.shared().find_devices();
                life.note_boot();
                self.replace_a_stale_boot();
            }
            Happening::Still(is_still) => life.note_still(is_still),
            Happening::Crash(crash) => life.crash_watcher()(Some(crash)),
            // cloud-hypervisor cannot be kept from starting the next boot, which ends at once.
            Happening::Reset if !life.note_reset() => self.stop(),
            Happening::Reset => {}
            Happening::PowerOff if self.is_guests_own_end() => self.follow_power_off(),
            Happening::PowerOff => life.note_cut_off(),
        }
    }

    /// Call it once cloud-hypervisor has exited with this code, and its events have been followed.
    pub fn conclude(&self, code: u8) -> anyhow::Result<u8> {
        let life = &self.api.life;
        // cloud-hypervisor exits without waiting until its last event is out.
        let may_lack_event =
            self.at_power_off == AtPowerOff::Ends && self.vmm.load().process.is_our_child();
        if code == 0 && may_lack_event && life.status().guest_state != GuestState::Off {
            self.follow(&Happening::PowerOff);
        }
        match (self.failure.get(), self.fatal.get()) {
            (Some(failure), _) => bail!("{failure}"),
            (_, Some(fatal)) if !life.has_powered_off() => {
                bail!("cloud-hypervisor has failed, and ended the guest: {fatal}")
            }
            _ => Ok(code),
        }
    }

    fn give_up_waiting_for_room(&self) {
        self.api.files.served.iter().for_each(|disk| disk.give_up_waiting());
    }
}

impl GuestControl for Control {
    fn vcpus(&self) -> u16 {
        self.api.shared().vcpus
    }

    fn memory_bytes(&self) -> u64 {
        self.api.shared().ram.bytes()
    }

    fn iommu(&self) -> Arc<Iommu> {
        self.api.shared().iommu.clone()
    }

    fn vmm_version(&self) -> Option<String> {
        Some(self.vmm.load().release.clone())
    }

    fn is_vmm_replaced(&self) -> bool {
        self.vmm.load().program.is_replaced()
    }

    fn add_device(&self, device: DeviceSpec) -> anyhow::Result<()> {
        self.api.with_offers(|offers| plugging::add(&self.api, offers, device))?.into_result()
    }

    fn remove_device(&self, name: &str) -> anyhow::Result<String> {
        self.api.with_offers(|offers| plugging::remove_by_name(&self.api, offers, name))
    }

    fn devices(&self) -> Option<Vec<DeviceSpec>> {
        Some(self.api.with_offers(|offers| offers.devices()))
    }

    fn assigned(&self) -> Vec<Arc<AssignedDevice>> {
        self.api.shared().assigned()
    }

    fn freezer(self: Arc<Self>) -> anyhow::Result<Box<dyn Freezer>> {
        Ok(Box::new(freezer::Freezer::new(self)?))
    }

    fn can_replace_vmm(&self) -> bool {
        self.helper.as_ref().is_some_and(Helper::can_start_vmm)
    }

    fn start_successor(&self) -> anyhow::Result<(u32, UnixStream)> {
        self.helper.as_ref().context("this tenant cannot be upgraded")?.start_successor()
    }

    fn full_disks(&self) -> Vec<PathBuf> {
        let ours = self.api.files.served.iter().map(|disk| &disk.image);
        let ours = ours.filter(|image| image.is_full()).map(|image| image.path.clone());
        ours.chain(self.api.files.full_disks()).collect()
    }

    fn bytes_written(&self) -> Option<u64> {
        let (upstream, served) = (self.api.upstream.briefly(), &self.api.files.served);
        let (info, counters) = (upstream.info().ok()?, upstream.ask("vm.counters").ok()?);
        let list = |key: &str| items(&info["config"][key]);
        let servers = list("disks").iter().filter(|disk| disk["vhost_user"] == true).count();
        let is_in_sight =
            servers == served.len() && list("fs").is_empty() && list("pmem").is_empty();
        let devices = counters.as_object().filter(|_| is_in_sight)?.values();
        let theirs = devices.flat_map(|it| [&it["write_bytes"], &it["tx_bytes"]]);
        let ours = served.iter().map(|disk| disk.image.bytes_written());
        Some(theirs.filter_map(|it| it.as_u64()).chain(ours).fold(0, u64::wrapping_add))
    }

    /// A guest counts until its end has been followed, so that no stop gets ahead of that.
    fn press_power_button(&self) -> bool {
        let Api { life, upstream, files, .. } = &*self.api;
        upstream.press_power_button(files.full_disks().is_empty() && !life.is_saving())
            || life.status().guest_state != GuestState::Off
    }

    fn outlasts_a_power_off(&self) -> bool {
        self.at_power_off != AtPowerOff::Ends
    }

    fn prepare_reboot(&self) -> anyhow::Result<()> {
        self.follow_boot_files().map(drop)
    }

    fn reset(&self) -> anyhow::Result<()> {
        self.give_up_waiting_for_room();
        self.boot_again("vm.reboot")
    }

    fn resume(&self) {
        let Api { life, upstream, files, .. } = &*self.api;
        if !life.holds_guest() && files.full_disks().is_empty() && upstream.is("Paused") {
            upstream.does("vm.resume");
        }
    }

    fn stop(&self) {
        self.vmm.load().process.stop();
        self.give_up_waiting_for_room();
    }
}
