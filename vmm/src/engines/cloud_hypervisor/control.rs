//! A running cloud-hypervisor: what its events mean for the guest's life, and what the control plane
//! can do with it.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::bail;
use ringfence_backend::guest_warn;
use ringfence_backend::iommu::Iommu;

use super::api::Api;
use super::boot_links::BootLinks;
use super::monitor::Happening;
use super::process::Process;
use super::vmm_log::Fatal;
use super::{plugging, saving};
use crate::config::DeviceSpec;
use crate::config::vm_json::items;
use crate::host::disk::GoOn;
use crate::process::installed::Installed;
use crate::tenant::GuestControl;
use crate::tenant::life::GuestState;
use crate::tenant::snapshot::Frozen;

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

pub struct Control {
    pub process: Process,
    pub release: String,
    pub program: Installed,
    pub api: Arc<Api>,
    pub at_power_off: AtPowerOff,
    pub boot_links: Option<BootLinks>,
    pub fatal: Fatal,
    /// Why the guest could not boot again.
    pub failure: OnceLock<String>,
}

impl Control {
    /// Every end of a VM has the same event.
    fn is_guests_own_end(&self) -> bool {
        !self.api.take_cut()
            && !self.process.was_asked_to_stop()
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
        match self.boot_links.as_ref().map(BootLinks::follow) {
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
        let may_lack_event = self.at_power_off == AtPowerOff::Ends && self.process.is_our_child();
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
        Some(self.release.clone())
    }

    fn is_vmm_replaced(&self) -> bool {
        self.program.is_replaced()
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

    fn check_can_freeze(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.outlasts_a_power_off(),
            "a snapshot needs cloud-hypervisor v53 or later"
        );
        saving::check(&self.api.launched.lock().clone(), &self.api)
    }

    fn freeze(&self, go_on: GoOn) -> anyhow::Result<Frozen> {
        let spec = self.api.launched.lock().clone();
        saving::freeze(&spec, &self.api, go_on)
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
        self.boot_links.as_ref().map_or(Ok(()), |links| links.follow().map(drop))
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
        self.process.stop();
        self.give_up_waiting_for_room();
    }
}
