//! From a spec to a running guest, and to its exit code. `run`, `serve` and standing in all come here.

use anyhow::{Context, anyhow};
use serde_json::{Map, Value};

use super::successor::Successor;
use super::{Announce, EnginePlan, Site};
use crate::api::{Holders, Server};
use crate::config::{DeviceSpec, SerialMode, Shape, TenantSpec, flag, tenant_file};
use crate::confine::own_user;
use crate::confine::sandbox::Files;
use crate::host::lease::{self, Lease, Taker};
use crate::process::outcome::{Ending, ReportedElsewhere};
use crate::process::{Folder, Socket, heirlooms, rlimits, signals};
use crate::tenant::Tenant;
use crate::tenant::console::{Outlet, terminal};
use crate::tenant::last_words::LastWords;
use crate::tenant::life::{Life, Rules};
use crate::tenant::snapshot::Saved;
use crate::tenant::status::End;

/// How much of the console is logged after a crash or a hang.
const LAST_LINES: usize = 20;

/// Sets up what a tenant with a user of its own cannot, apart from its devices and files.
fn prepare_own_user(spec: &TenantSpec, shape: &Shape, socket: &Socket) -> anyhow::Result<()> {
    let most_bytes = shape.memory_bytes.saturating_add(shape.sizing.hotplug_bytes);
    // A client or another VMM can bring a VM of any size.
    let memory_bytes = if spec.boots_a_guest() { most_bytes } else { u64::MAX };
    socket.vouch_for(spec.file.as_deref()).context("cannot note the tenant's file")?;
    own_user::bound_memory(memory_bytes, spec.devices.len())
        .context("cannot bound the tenant's memory")
}

/// What a launch has of the host by the time that it builds the tenant.
struct Claims {
    folder: Option<Folder>,
    leases: Vec<Lease>,
    socket: Socket,
    /// The tenant as a tenant file, if a command can move it.
    launched: Option<String>,
}

/// A failure only keeps the tenant from being saved or moved, and those commands say so.
fn record_launch(spec: &TenantSpec, socket: &Socket) -> Option<String> {
    let spec = TenantSpec { engine: Some(spec.engine_name()), ..spec.clone() };
    let text = tenant_file::render(&spec, &std::env::current_dir().ok()?).ok()?;
    // A successor finds the first process's record.
    heirlooms::are_ours().then(|| socket.record_launch(&text)).transpose().ok().map(|_| text)
}

/// Takes the tenant's name and devices, once its spec has passed the checks. With `--own-user`, this
/// is all that root does, and the tenant's files are read only afterwards, as that user. A successor
/// has all that from its predecessor.
fn claim(
    spec: &mut TenantSpec,
    saved: Option<&Saved>,
    last_words: &mut Option<LastWords>,
) -> anyhow::Result<(Box<dyn EnginePlan>, Claims)> {
    let (is_first, name) = (heirlooms::are_ours(), spec.tenant_name());
    let changes_user = spec.own_user && is_first;
    let early_plan = (!changes_user).then(|| plan(spec.clone())).transpose()?;
    let own_shape = changes_user.then(|| spec.clone().check()).transpose()?.map(|it| it.shape);
    spec.is_only_client().then(heirlooms::start_keeping);
    let socket = Socket::claim(&name)?;
    // A fleet engine keeps its own record of the guests that have ended.
    let begun = (!spec.is_standing_in()).then(|| LastWords::begin(&name, &socket)).transpose();
    *last_words = begun.context("cannot make the files that outlast the tenant")?;
    let needs_folder = early_plan.as_ref().is_none_or(|plan| plan.needs_folder());
    let folder = needs_folder.then(|| socket.make_folder()).transpose()?;
    own_shape.iter().try_for_each(|shape| prepare_own_user(spec, shape, &socket))?;

    let (mut leases, awaits) =
        (Vec::new(), saved.and_then(|it| Some(&*it.manifest.moving.as_ref()?.from)));
    for (place, DeviceSpec { path, taking, .. }) in
        spec.devices.iter_mut().enumerate().filter(|_| is_first)
    {
        let taker = Taker { tenant: &name, place: Some(place), awaits };
        leases.extend(lease::take(taker, path, taking).context(flag::DEVICE)?);
    }
    let launched = spec.is_only_client().then(|| record_launch(spec, &socket)).flatten();
    if let Some(folder) = folder.as_ref().filter(|_| changes_user) {
        own_user::enter(spec, &folder.path)?;
    }
    let plan = early_plan.filter(|_| leases.is_empty()).map_or_else(|| plan(spec.clone()), Ok)?;
    Ok((plan, Claims { folder, leases, socket, launched }))
}

/// The first step of a launch, which is all that `--check` takes.
fn plan(spec: TenantSpec) -> anyhow::Result<Box<dyn EnginePlan>> {
    let plan = super::plan(spec)?;
    let spec = &plan.checked().spec;
    if !spec.is_standing_in() {
        let mode = spec.serial_mode().context(flag::SERIAL)?;
        Outlet::check(&mode, &spec.own_files()).context(flag::SERIAL)?;
    }
    if spec.require_exit_code && !plan.hears_serial() {
        let error =
            anyhow!("it has to read the serial port, and cannot in this mode; use --serial file=");
        return Err(error.context(flag::REQUIRE_EXIT_CODE));
    }
    Ok(plan)
}

/// `--check`. Returns the tenant that would run. What depends on who launches it, and when, is only a warning.
pub fn rehearse(spec: TenantSpec, mut saved: Option<Saved>) -> anyhow::Result<Map<String, Value>> {
    rlimits::raise_soft_limits();
    spec.own_user.then(|| own_user::check(&spec)).transpose()?;
    let plan = plan(spec)?;
    plan.rehearse()?;
    saved.iter_mut().try_for_each(|it| {
        it.check_machine(plan.checked()).and_then(|()| it.check_disks(plan.checked()))
    })?;
    for obstacle in plan.checked().passing_obstacles() {
        log::warn!("here and now, a launch would fail: {obstacle}");
    }
    Ok(plan.checked().describe())
}

/// Runs the tenant until it ends, and returns its exit code.
pub fn launch(spec: TenantSpec, saved: Option<Saved>, announce: Announce) -> anyhow::Result<u8> {
    let mut last_words = None;
    let verdict = run(spec.clone(), saved, announce, &mut last_words);
    // They are still here if the tenant has not started. The copy that becomes cloud-hypervisor says nothing.
    if verdict.as_ref().is_err_and(|error| !error.is::<ReportedElsewhere>()) {
        // The operator gets the refusal itself anyway.
        last_words.iter().for_each(|it| _ = it.save_refusal(&spec, End::of(&verdict)));
    }
    verdict
}

fn run(
    mut spec: TenantSpec,
    mut saved: Option<Saved>,
    announce: Announce,
    last_words: &mut Option<LastWords>,
) -> anyhow::Result<u8> {
    rlimits::raise_soft_limits();
    signals::hold();
    saved.iter_mut().try_for_each(|saved| saved.prepare(&mut spec))?;
    (spec.own_user && heirlooms::are_ours()).then(|| own_user::check(&spec)).transpose()?;
    // The default name has the process id, which a stand-in leaves to cloud-hypervisor.
    spec.name = Some(spec.tenant_name());
    let holders = Holders::of(if heirlooms::are_ours() { &spec.devices } else { &[] });
    let (plan, Claims { socket, folder, mut leases, launched }) =
        claim(&mut spec, saved.as_ref(), last_words)?;
    let pinning = plan.checked().pinning.clone();
    plan.checked().check_cpus()?;
    if let Some(saved) = &mut saved {
        saved.check_machine(plan.checked())?;
        saved.addresses_to_come =
            leases.iter_mut().filter_map(|it| it.address_to_come.take()).collect();
    }
    let caller = saved.as_ref().and_then(Saved::caller).cloned();
    let successor = launched.and_then(|launched| Successor::of(&spec, launched).ok());
    spec.move_to_node()?;
    terminal::keep_running_in_the_background();
    let TenantSpec { no_reboot, timeout, require_exit_code, .. } = spec;
    let boots_a_guest = spec.boots_a_guest();
    let takes_a_guest_in = saved.is_some();
    let life =
        Life::new(Rules { no_reboot, timeout, require_exit_code, boots_a_guest, takes_a_guest_in });
    let files = Files::of_tenant(&socket.path);
    let site = Site { life: life.clone(), files, folder, announce, saved, successor };
    let mut engine = plan.build(site).map_err(|error| holders.explain(error))?;
    drop(leases);

    let tenant = Tenant::new(&spec, engine.control(), life, pinning, last_words.take());
    let server = Server::new(tenant.clone());
    server.start(&socket)?;
    caller.iter().for_each(|caller| caller.link.wait_only_while(tenant.is_not_stopping()));
    let verdict = tenant.conclude(engine.boot(&tenant).and_then(|()| engine.run(&tenant)));
    server.finish();
    match verdict {
        // A fleet engine ends each of its guests by a cut, and takes any line of ours for a failure.
        Err(error) if spec.is_standing_in() && Ending::of(&error) == Ending::TimedOut => {
            Ok(Ending::TimedOut as u8)
        }
        Err(saved) if Ending::of(&saved) == Ending::Done => Ok(0),
        verdict => verdict.inspect_err(|_| show_last_lines(&spec, &tenant.life)),
    }
}

/// The console's lines are lost with the tenant, unless they have gone to a file or a terminal too.
fn show_last_lines(spec: &TenantSpec, life: &Life) {
    let is_a_job = spec.timeout.is_some() || spec.require_exit_code;
    let is_only_copy = !matches!(spec.serial_mode(), Ok(SerialMode::Tty | SerialMode::File(_)));
    if is_only_copy && (is_a_job || life.status().crash.is_some()) {
        life.console.last_lines(LAST_LINES).iter().for_each(|line| log::error!("console: {line}"));
    }
}
