//! From a spec to a cloud-hypervisor that only has to be started.

use std::sync::Arc;

use anyhow::{Context, ensure};

use super::api::Api;
use super::binary::{Binary, Version};
use super::boot_links::BootLinks;
use super::caller::Caller;
use super::control::{AtPowerOff, Control, Vmm};
use super::landlock::Rules;
use super::named_files::{HandedOver, NamedFiles};
use super::new_vmm::Recipe;
use super::pipes::{Fifo, Reader};
use super::process::{Launcher, relies_on_file_capabilities};
use super::proxy::ApiSocket;
use super::{
    CloudHypervisor, VMM_SOCKET, adapting, cgroup, command_line, consoles, freezer, holding,
    monitor, vmm_log,
};
use crate::config::{Checked, SerialMode, TenantSpec, flag};
use crate::confine::sandbox::{Files, confine_server, has_landlock};
use crate::engines::boot_files::open_boot_file;
use crate::engines::helper::Helper;
use crate::engines::vfio_user::Offers;
use crate::engines::{Engine, EnginePlan, Site};
use crate::process::installed::Installed;
use crate::process::{logging, socket};

pub struct Plan {
    binary: Binary,
    checked: Checked,
}

/// Refuses all that is wrong with the VM's memory and files, without claiming any.
pub fn check(Checked { spec, shape, .. }: &Checked, has_devices: bool) -> anyhow::Result<()> {
    ensure!(
        spec.boots_a_guest() || (spec.api_socket.is_some() && !has_devices),
        "there is nothing to boot; give --kernel or --firmware"
    );
    if has_devices {
        shape.check_takes_devices()?;
    }
    spec.boot_files().iter().try_for_each(|(flag, path)| open_boot_file(*flag, path).map(drop))?;
    NamedFiles::check(spec)
}

fn at_power_off(spec: &TenantSpec, version: &dyn Version) -> AtPowerOff {
    if spec.is_standing_in() || !version.can_outlast_a_power_off() {
        AtPowerOff::Ends
    } else if spec.api_socket.is_some() && spec.engine_flags.has("--no-shutdown") {
        AtPowerOff::StaysForClient
    } else {
        AtPowerOff::Stays
    }
}

/// Adds the files that ringfence itself opens or removes while the VM runs.
fn add_files(mut files: Files, spec: &TenantSpec, api: Option<&ApiSocket>, rules: &Rules) -> Files {
    if let Ok(SerialMode::Socket(path)) = spec.serial_mode() {
        files.remove(&path);
    }
    if let Some(ApiSocket::Made(socket)) = api {
        files.remove(&socket.path);
    }
    spec.vsock_socket().into_iter().for_each(|path| files.remove(path));
    // A snapshot notes what these hold.
    spec.disks.iter().flat_map(|it| &it.path).for_each(|it| files.read(it));
    if api.is_some() {
        rules.open_to(&mut files);
        let operators = spec.engine_flags.values("--landlock-rules");
        operators.filter_map(|rule| rule.text("path")).for_each(|path| files.share(path));
    }
    files
}

impl Plan {
    pub fn new(spec: TenantSpec) -> anyhow::Result<Self> {
        let binary = Binary::find(&spec.host)?;
        binary.become_it_if_only_asked(&spec.engine_flags)?;
        let checked = spec.check()?;
        check(&checked, !checked.spec.devices.is_empty())?;
        Ok(Self { binary, checked })
    }
}

impl EnginePlan for Plan {
    fn checked(&self) -> &Checked {
        &self.checked
    }

    fn hears_serial(&self) -> bool {
        consoles::is_serial_heard(&self.checked.spec)
    }

    fn build<'a>(self: Box<Self>, site: Site<'a>) -> anyhow::Result<Box<dyn Engine + 'a>> {
        let (Self { binary: Binary { path, release, version }, checked }, life) =
            (*self, site.life);
        let (spec, shape) = (&checked.spec, &checked.shape);
        let folder = site.folder.context("the tenant has no folder")?;
        // The VM as cloud-hypervisor gets it, with links, pipes and sockets in the places of its files.
        let mut vm = spec.clone();

        // cloud-hypervisor refuses the socket that a killed predecessor has left.
        spec.vsock_socket().map(socket::remove_if_stale).transpose().context(flag::VSOCK)?;
        let (mut saved, workplace) = (site.saved, freezer::workplace(&folder.path));
        std::fs::create_dir(&workplace)
            .with_context(|| format!("cannot make {}", workplace.display()))?;
        let shim = Caller::shim(spec).context("cannot watch the pod's shim")?;
        let boot_links =
            spec.is_only_client().then(|| BootLinks::make(&mut vm, &folder.path)).transpose()?;
        let mut named = NamedFiles::open(&mut vm, shape, &spec.own_files())?;
        saved.iter_mut().try_for_each(|saved| saved.check_disks(&checked))?;
        let fatal = vmm_log::Fatal::default();
        // A caller that takes ringfence for cloud-hypervisor reads that program's log itself.
        let log = (!spec.is_standing_in()).then(|| vmm_log::pipe(fatal.clone())).transpose();
        let (log, errors) = log.context("cannot make a pipe for cloud-hypervisor's log")?.unzip();
        let (socket, events_pipe) = (folder.path.join(VMM_SOCKET), folder.path.join("events.pipe"));
        let at_power_off = at_power_off(spec, version);
        let start_helper = |links: &BootLinks| {
            let mut flags = vm.engine_flags.clone();
            command_line::add_life_flags(&mut flags, spec, at_power_off, &events_pipe);
            let (flags, inherited) = (adapting::without_vm(flags), links.inherited.clone());
            let (stdio, errors) = (named.stdio.as_ref(), errors.as_ref());
            let recipe = Recipe {
                program: &path,
                spec,
                flags,
                folder: &folder.path,
                stdio,
                errors,
                inherited,
            };
            // Landlock would cost a new one those capabilities. A successor starts it as a launch does.
            let vmm = (spec.no_sandbox || !relies_on_file_capabilities(&path))
                .then(|| recipe.into_errand());
            Helper::start(spec.boot_files(), site.successor, vmm)
        };
        let helper = boot_links.as_ref().map(start_helper).transpose()?;
        let (launcher, process) =
            Launcher::new(&path, &vm, &named.made, named.stdio.take(), errors)?;

        let api_socket = spec.api_socket.as_deref().map(ApiSocket::open).transpose()?;
        let pipe = monitor::callers_pipe(&spec.engine_flags);
        let caller = shim.or_else(|| Caller::by_files(api_socket.as_ref()?, pipe?));
        let follower =
            (spec.is_standing_in() && !spec.boots_a_guest()).then(cgroup::Follower::start);
        let follower =
            follower.transpose().context("cannot prepare to follow cloud-hypervisor's cgroup")?;
        let rules = (!spec.no_sandbox).then(Rules::new).transpose();
        let rules = rules.context("cannot list / for Landlock")?;
        let its_rules = rules.clone().filter(|_| has_landlock());
        if let Some(rules) = &rules {
            confine_server(add_files(site.files, spec, api_socket.as_ref(), rules), &folder.root)?;
        }
        logging::stop_waiting()?;

        let mut offers = Offers::new(&folder.path, &checked, version.placement(&socket), &life)?;
        if let Some(saved) = &mut saved {
            (offers.keeps_iommu, offers.conveyed) =
                (adapting::has_iommu(saved), saved.conveyed.take());
        }
        let offered = offers.add(&spec.devices, shape)?;
        saved.iter().try_for_each(|saved| saved.check_devices(&offers.shared.iommu))?;
        let HandedOver { files, mut monitor, serial } =
            named.hand_over(&mut vm, &folder.path, &life.console)?;
        let (fifo, events) =
            Fifo::make(&events_pipe).context("cannot make the event monitor's pipe")?;
        let mut arguments = command_line::render(&vm, shape, &offered, &socket);
        command_line::add_landlock(&mut arguments, spec, its_rules.as_ref(), &folder.path);
        command_line::add_life_flags(&mut arguments, spec, at_power_off, &fifo.0);
        let adapt = |saved| {
            adapting::adapt(saved, &vm, &arguments, &checked.pinning, &offered, &folder.path)
        };
        let layout = saved.as_ref().map(adapt).transpose()?;
        let arguments = if saved.is_some() { adapting::without_vm(arguments) } else { arguments };

        let api = Api::new(&folder.path, spec.clone(), offers, files, its_rules, version, life);
        *api.follower.lock() = follower;
        holding::start(api.clone()).context("cannot watch the disks' room")?;
        let failure = Default::default();
        let control = Arc::new(Control {
            vmm: Arc::new(Vmm { process, release, program: Installed::at(path) }).into(),
            helper,
            has_arrived: saved.is_some(),
            api,
            at_power_off,
            boot_links,
            fatal,
            failure,
        });
        let following = control.clone();
        let follow =
            move |bytes: &[u8]| monitor.read(bytes).into_iter().for_each(|it| following.follow(it));
        let sources = serial.into_iter().chain(log).chain([(events, Box::new(follow) as _)]);
        let reader =
            Reader::start(sources.collect()).context("cannot follow cloud-hypervisor's events")?;
        Ok(Box::new(CloudHypervisor {
            control,
            launcher,
            arguments: version.adapt(arguments),
            boots_a_guest: spec.boots_a_guest(),
            saved: saved.zip(layout),
            api_socket,
            caller,
            reader,
            _monitor: fifo,
            _folder: folder,
        }))
    }
}
