//! `ringfence serve`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use ringfence_backend::iommu::Iommu;

use super::output::Output;
use crate::cloud_hypervisor::{Upstream, anothers};
use crate::control::{self, EngineHandle, Identity, Tenant, TenantName};
use crate::export::{Exports, Shared};
use crate::flags::{DeviceFlag, MachineFlags, ProtectionFlags, memory_size};
use crate::host_config::HostConfig;
use crate::life::Life;
use crate::outcome::Ending;
use crate::own_user::{self, Needs};
use crate::policy_choice::PolicyChoice;
use crate::protected::Sizing;
use crate::sandbox::{Files, confine_server};
use crate::{logging, rlimits, signals, systemd};

const GLANCE: Duration = Duration::from_millis(100);

/// Offer protected devices over vfio-user to a VMM that someone else starts
///
/// The command prints cloud-hypervisor's flags for the sockets. That VMM holds the devices, so their DMA
/// outlives a killed ringfence: make the VMM end with it, as ringfence-vmm@.service does.
#[derive(Args)]
#[command(after_help = "\
Example:
  ringfence serve --name t1 --vcpus 2 --device path=/sys/bus/pci/devices/0000:03:00.0")]
pub struct Serve {
    /// What other commands call this tenant
    #[arg(long)]
    name: TenantName,
    /// The most vCPUs that the guest will have; each gets a request queue
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    vcpus: u16,
    /// Memory for the host to have back: [size=]<bytes>[,free_page_reporting=on][,deflate_on_oom=on][,unpinned=on]. The VMM must have no balloon of its own
    #[arg(long)]
    balloon: Option<String>,
    /// The most RAM that the VMM may add later, which is then as fast as the rest
    #[arg(long, value_parser = memory_size)]
    hotplug_size: Option<u64>,
    /// cloud-hypervisor's --api-socket, through which a stop presses the guest's power button [default: vmm.sock, beside the devices' sockets]
    #[arg(long)]
    vmm_api: Option<PathBuf>,
    #[command(flatten)]
    protection: ProtectionFlags,
}

struct Handle {
    shared: Arc<Shared>,
    vmm: Upstream,
    stop: mpsc::Sender<()>,
}

impl Serve {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        if self.protection.own_user {
            own_user::check_safe_for_root(&HostConfig::path())?;
        }
        let host = HostConfig::load()?;
        let policies =
            PolicyChoice::new(self.protection.policy.as_deref(), &Default::default(), &host)?;
        let terms = policies.for_tenant("")?;
        let devices = DeviceFlag::parse_all(&self.protection.device, &terms.policy, true);
        let devices = devices.context("--device")?;
        ensure!(!devices.is_empty(), "there is nothing to serve; give --device");
        let mut machine = MachineFlags { balloon: self.balloon, ..Default::default() };
        let balloon = machine.spell_out().and_then(|()| machine.balloon())?;
        balloon.map_or(Ok(()), |it| it.check(u64::MAX, &terms.policy)).context("--balloon")?;
        let sizing =
            Sizing { vcpus: self.vcpus, balloon, hotplug_bytes: self.hotplug_size.unwrap_or(0) };
        rlimits::raise_soft_limits();
        signals::hold();

        let socket = control::Socket::claim(&self.name)?;
        let folder = socket.make_folder()?;
        if self.protection.own_user {
            socket.vouch_for(None).context("cannot note that the tenant has no file")?;
            own_user::enter(&self.name, &folder.0, &Needs::of_devices(&devices))?;
        }
        if !self.protection.no_sandbox {
            confine_server(Files::of_tenant(&socket.path), &folder.0)?;
        }
        logging::stop_waiting()?;
        let life = Arc::<Life>::default();
        let mut exports =
            Exports::new(&folder.0, terms, sizing, self.protection.assignment(&host), None, &life)?;
        exports.shared.iommu.doubt_memory(Some(anothers::UNKNOWN_VMM));
        // The size of the guest's RAM is known only once the VMM connects.
        let offers = exports.add(&devices, &[], 0)?;
        let (stop, stopped) = mpsc::channel();
        let vmm = Upstream::of_another(self.vmm_api.unwrap_or(folder.0.join("vmm.sock")));
        let engine = Arc::new(Handle { shared: exports.shared.clone(), vmm, stop });
        let ProtectionFlags { label: labels, stop_timeout, .. } = self.protection;
        let identity = Identity { name: self.name, labels, file: None, stop_timeout };
        let tenant = control::serve(&socket, Tenant::new(identity, engine.clone(), life.clone()))?;

        let flags: Vec<_> = offers.iter().map(|offer| offer.flag_value()).collect();
        let flags = format!("--user-device {}", flags.join(" "));
        fs::write(
            folder.0.join(own_user::VMM_SETTINGS),
            format!("{}{flags}\n", own_user::DEVICES_SETTING),
        )?;
        output.line(&offers, || flags)?;
        systemd::say_ready().context("cannot tell systemd that the sockets are ready")?;
        let followed = follow_guest(&engine, &folder.0, &life, &stopped);
        if (tenant.has_failed() || followed.is_err()) && !engine.vmm.does("vmm.shutdown") {
            log::warn!("end the VMM now: it keeps the devices, for which the host may be waiting");
        }
        drop(exports);
        tenant.conclude(followed.map(|()| 0)).map(|_| Ending::Done)
    }
}

/// Until the stop. All that is known of another VMM's guest is whether its RAM is there.
fn follow_guest(
    engine: &Handle,
    folder: &Path,
    life: &Life,
    stopped: &mpsc::Receiver<()>,
) -> anyhow::Result<()> {
    let (iommu, mut had_ram, mut goes_on) = (&engine.shared.iommu, false, true);
    while goes_on {
        goes_on = stopped.recv_timeout(GLANCE) == Err(RecvTimeoutError::Timeout);
        let has_ram = engine.shared.ram.bytes() > 0;
        match (std::mem::replace(&mut had_ram, has_ram), has_ram) {
            (false, true) => {
                life.note_boot();
                anothers::inspect(folder, &engine.vmm.briefly(), iommu)?;
            }
            (true, false) => {
                life.note_power_off();
                iommu.doubt_memory(Some(anothers::UNKNOWN_VMM));
            }
            _ => {}
        }
    }
    Ok(())
}

impl EngineHandle for Handle {
    fn name(&self) -> &'static str {
        "external"
    }

    fn vcpus(&self) -> u16 {
        self.shared.vcpus
    }

    fn memory_bytes(&self) -> u64 {
        self.shared.ram.bytes()
    }

    fn iommu(&self) -> Arc<Iommu> {
        self.shared.iommu.clone()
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
