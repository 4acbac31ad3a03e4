//! From a spec to a running guest, and to its exit code. `run`, `serve` and standing in all come here.

use anyhow::{Context, anyhow};
use serde_json::{Map, Value};

use super::{Announce, EnginePlan, Site};
use crate::api::Server;
use crate::config::{SerialMode, TenantSpec, flag};
use crate::confine::own_user::{self, Needs};
use crate::confine::sandbox::Files;
use crate::process::outcome::Ending;
use crate::process::{Folder, Socket, rlimits, signals};
use crate::tenant::Tenant;
use crate::tenant::console::{Outlet, terminal};
use crate::tenant::life::{Life, Rules};

/// How much of the console is logged after a crash or a hang.
const LAST_LINES: usize = 20;

/// Returns `None` without `--own-user`. It changes nothing, and reads no file.
fn needs_of_own_user(spec: &TenantSpec) -> anyhow::Result<Option<Needs>> {
    if !spec.own_user {
        return Ok(None);
    }
    let name = spec
        .name
        .as_ref()
        .context("--own-user makes a user that stays; give the tenant a --name")?;
    let needs = Needs::of(spec);
    needs.check(name).map(|()| Some(needs))
}

/// Does all that needs root, for a spec that passes the checks. The tenant's files are read only afterwards, as its own user.
fn become_own_user(spec: &TenantSpec, needs: &Needs) -> anyhow::Result<(Socket, Option<Folder>)> {
    let (name, shape) = (spec.tenant_name(), spec.clone().check()?.shape);
    let most_bytes = shape.memory_bytes.saturating_add(shape.sizing.hotplug_bytes);
    // A client or another VMM can bring a VM of any size.
    let memory_bytes = if spec.boots_a_guest() { most_bytes } else { u64::MAX };
    let socket = Socket::claim(&name)?;
    let folder = socket.make_folder()?;
    socket.vouch_for(spec.file.as_deref()).context("cannot note the tenant's file")?;
    own_user::bound_memory(memory_bytes, spec.devices.len())
        .context("cannot bound the tenant's memory")?;
    own_user::enter(&name, &folder.0, needs)?;
    Ok((socket, Some(folder)))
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
pub fn rehearse(spec: TenantSpec) -> anyhow::Result<Map<String, Value>> {
    rlimits::raise_soft_limits();
    needs_of_own_user(&spec)?;
    let plan = plan(spec)?;
    plan.rehearse()?;
    for obstacle in plan.checked().passing_obstacles() {
        log::warn!("here and now, a launch would fail: {obstacle}");
    }
    Ok(plan.checked().describe())
}

/// Runs the tenant until it ends, and returns its exit code.
pub fn launch(mut spec: TenantSpec, announce: Announce) -> anyhow::Result<u8> {
    rlimits::raise_soft_limits();
    signals::hold();
    let own_place = needs_of_own_user(&spec)?.map(|it| become_own_user(&spec, &it)).transpose()?;
    // The default name has the process id, which a stand-in leaves to cloud-hypervisor.
    spec.name = Some(spec.tenant_name());
    let plan = plan(spec.clone())?;

    let claim = || Socket::claim(&spec.tenant_name()).map(|socket| (socket, None));
    let (socket, mut folder) = own_place.map_or_else(claim, Ok)?;
    if folder.is_none() && plan.needs_folder() {
        folder = Some(socket.make_folder()?);
    }
    terminal::keep_running_in_the_background();
    let TenantSpec { no_reboot, timeout, require_exit_code, .. } = spec;
    let boots_a_guest = spec.boots_a_guest();
    let life = Life::new(Rules { no_reboot, timeout, require_exit_code, boots_a_guest });
    let files = Files::of_tenant(&socket.path);
    let mut engine = plan.build(Site { life: life.clone(), files, folder, announce })?;

    let tenant = Tenant::new(&spec, engine.control(), life);
    let server = Server::new(tenant.clone());
    server.start(&socket)?;
    engine.boot()?;
    let verdict = tenant.conclude(engine.run(&tenant));
    server.finish();
    match verdict {
        // A fleet engine ends each of its guests by a cut, and takes any line of ours for a failure.
        Err(error) if spec.is_standing_in() && Ending::of(&error) == Ending::TimedOut => {
            Ok(Ending::TimedOut as u8)
        }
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
