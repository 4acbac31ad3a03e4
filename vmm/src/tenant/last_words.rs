//! What a tenant leaves beside its socket, so that `status`, `logs` and `wait` can answer after its end.
//! The files follow the tenant while it runs, because a killed one has no time to write them.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use ringfence_backend::iommu::status::Protection;

use super::console::Spool;
use super::life::{GuestState, LifeStatus};
use super::status::{End, TenantStatus};
use crate::config::TenantSpec;
use crate::process::{Socket, TenantName, heirlooms, socket};

const STATUS: &str = ".last-status";
const CONSOLE: &str = ".last-console";
/// The files are in memory, and a CI host never uses a name twice. So only the latest tenants' stay.
const MOST_KEPT: usize = 100;
/// A tenant with a user of its own could write anything.
const MOST_READ: u64 = 2 << 20;

pub struct LastWords {
    status: File,
    console: File,
    /// The end of the console's output when it was last saved.
    saved_to: u64,
}

fn path_of(name: &TenantName, suffix: &str) -> PathBuf {
    socket::folder().join(format!("{name}{suffix}"))
}

fn forget(name: &TenantName) {
    // A file that stays is replaced by the next launch.
    [STATUS, CONSOLE].iter().for_each(|suffix| _ = fs::remove_file(path_of(name, suffix)));
}

fn forget_the_oldest() {
    let mut names = socket::names_with(STATUS).unwrap_or_default();
    if names.len() > MOST_KEPT {
        names.retain(|name| !socket::is_running(name));
        names.sort_by_cached_key(|name| {
            Reverse(path_of(name, STATUS).metadata().and_then(|it| it.modified()).ok())
        });
        names.iter().skip(MOST_KEPT).for_each(forget);
    }
}

fn replace(file: &File, bytes: &[u8]) -> io::Result<()> {
    if !heirlooms::are_ours() {
        return Ok(());
    }
    file.write_all_at(bytes, 0).and_then(|()| file.set_len(bytes.len() as u64))
}

/// Keeps what is still true of a tenant that has ended. A killed one's counts are unknown.
fn after_end(status: TenantStatus, end: End) -> TenantStatus {
    let TenantStatus {
        name,
        labels,
        file,
        pid,
        engine,
        version,
        vmm_version,
        vcpus,
        memory_bytes,
        life,
        protection,
        ..
    } = status;
    let Protection { requested_policy, limits, frontend_version, faults, rejections, host, .. } =
        protection;
    let (faults, rejections, host) =
        if end == End::unannounced() { Default::default() } else { (faults, rejections, host) };
    TenantStatus {
        ended: Some(end),
        life: LifeStatus { guest_state: GuestState::Off, ..life },
        protection: Protection {
            requested_policy,
            limits,
            frontend_version,
            faults,
            rejections,
            host,
            ..Default::default()
        },
        name,
        labels,
        file,
        pid,
        engine,
        version,
        vmm_version,
        vcpus,
        memory_bytes,
        ..Default::default()
    }
}

impl LastWords {
    /// Forgets the last tenant of this name. Whoever may use the socket may read the new files.
    pub fn begin(name: &TenantName, socket: &Socket) -> io::Result<Self> {
        if heirlooms::are_ours() {
            forget(name);
            forget_the_oldest();
        }
        let create = |suffix| {
            heirlooms::take_or_open(suffix, || socket.create_beside(&path_of(name, suffix)))
        };
        let files = create(STATUS).and_then(|status| Ok((status, create(CONSOLE)?)));
        let (status, console) = files.inspect_err(|_| forget(name))?;
        Ok(Self { status, console, saved_to: 0 })
    }

    pub fn save_console(&mut self, output: &Spool) -> io::Result<()> {
        match std::mem::replace(&mut self.saved_to, output.end()) == self.saved_to {
            true => Ok(()),
            false => replace(&self.console, &output.read(0, usize::MAX).0),
        }
    }

    /// Notes why a launch has failed, so that nobody takes the last tenant's result for this one's.
    pub fn save_refusal(&self, spec: &TenantSpec, end: End) -> io::Result<()> {
        let (name, engine) = (spec.tenant_name().to_string(), spec.engine_name().name().into());
        let (pid, version) = (std::process::id(), Some(env!("CARGO_PKG_VERSION").into()));
        self.save_status(
            TenantStatus {
                name,
                engine,
                pid,
                version,
                file: spec.file.clone(),
                ..Default::default()
            },
            end,
        )
    }

    pub fn save_status(&self, status: TenantStatus, end: End) -> io::Result<()> {
        replace(&self.status, &serde_json::to_vec(&after_end(status, end))?)
    }
}

fn read(name: &TenantName, suffix: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path_of(name, suffix)).ok()?.take(MOST_READ).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Call it only for a tenant that does not run.
pub fn status_of(name: &TenantName) -> Option<TenantStatus> {
    serde_json::Deserializer::from_slice(&read(name, STATUS)?).into_iter().next()?.ok()
}

/// Call it only for a tenant that does not run.
pub fn console_of(name: &TenantName) -> Option<Vec<u8>> {
    status_of(name).and(read(name, CONSOLE))
}
