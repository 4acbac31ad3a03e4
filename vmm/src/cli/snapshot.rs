//! `ringfence snapshot`. The tenant cannot open files, so it sends the snapshot, and this stores it.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use clap::Args;
use rustix::fs::{FlockOperation, flock};
use serde_json::json;

use super::output::{Output, mebibytes};
use crate::api::{self, client};
use crate::confine::sandbox::folder_of;
use crate::process::outcome::Ending;
use crate::process::{TenantName, socket, threads};
use crate::tenant::snapshot::stream::{Kind, Reader, Refused, Writer};
use crate::tenant::snapshot::{GUEST_FILE, Manifest, Report, TENANT_FILE, Verdict};

/// Save a running tenant with its NICs, for `ringfence run --restore`
///
/// The guest's network is down and its vCPUs are paused while it is saved.
#[derive(Args)]
#[command(after_help = "Example:\n  ringfence snapshot t1 /var/lib/ringfence/t1.saved --stop")]
pub struct Snapshot {
    name: TenantName,
    /// The folder to make
    folder: PathBuf,
    /// End the tenant once the snapshot is safe on disk, so that its disks stay as they are
    #[arg(long)]
    stop: bool,
}

/// A hidden folder that gets the snapshot's name only when it is whole. Otherwise it is removed.
struct Draft {
    path: PathBuf,
    folder: File,
}

impl Draft {
    fn beside(target: &Path) -> anyhow::Result<Self> {
        let is_free =
            !target.exists() || fs::read_dir(target).is_ok_and(|mut all| all.next().is_none());
        if !is_free {
            return Err(
                Ending::Refused.because("it exists already; remove it, or name another folder")
            );
        }
        let name = target.file_name().context("it has no name")?.to_string_lossy();
        let path = folder_of(target).join(format!(".{name}.partial"));
        let lock = |path: &Path| {
            let folder = File::open(path)?;
            flock(&folder, FlockOperation::NonBlockingLockExclusive)
                .context("another snapshot is being written there")?;
            anyhow::Ok(folder)
        };
        // A command that was killed has left it.
        if path.exists() {
            lock(&path).and_then(|_held| Ok(fs::remove_dir_all(&path)?))?;
        }
        DirBuilder::new().mode(0o700).create(&path)?;
        Ok(Self { folder: lock(&path)?, path })
    }

    fn create(&self, name: &str) -> io::Result<File> {
        File::options().write(true).create_new(true).mode(0o600).open(self.path.join(name))
    }

    fn finish(&self, target: &Path) -> io::Result<()> {
        self.folder.sync_all()?;
        fs::rename(&self.path, target)?;
        File::open(folder_of(target))?.sync_all()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // A finished one has another name by now.
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// For an error in reading what a tenant sends.
pub fn explain(name: &TenantName, error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Refused(reason)) => Ending::Refused.because(format!("{name} says: {reason}")),
        None => error.context(format!("{name} broke off")),
    }
}

impl Snapshot {
    /// Returns the bytes that the guest takes on disk.
    fn store(&self, from: &mut Reader<impl Read>, draft: &Draft) -> anyhow::Result<u64> {
        let mut guest = Writer::new(BufWriter::new(draft.create(GUEST_FILE)?));
        loop {
            let (kind, payload) = from.frame().map_err(|error| explain(&self.name, error))?;
            if kind == Kind::Manifest {
                let mut manifest: Manifest = serde_json::from_slice(payload)?;
                manifest.vouch_for(&socket::launch_of(&self.name)?)?;
                let mut file = draft.create(TENANT_FILE)?;
                file.write_all(manifest.tenant_file.as_bytes())?;
                file.sync_all()?;
            }
            guest.frame(kind, &[payload])?;
            if kind == Kind::End {
                let file = guest.into_inner().into_inner()?;
                file.sync_all()?;
                draft.finish(&self.folder)?;
                return Ok(file.metadata()?.len());
            }
        }
    }

    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let (name, folder, runtime) = (&self.name, self.folder.display(), threads::runtime()?);
        let failed = || format!("cannot save {name} in {folder}");
        let draft = Draft::beside(&self.folder).with_context(failed)?;
        let events = self
            .stop
            .then(|| runtime.block_on(client::Stream::open(name, api::EVENTS)))
            .transpose()?;
        let (mut link, mut from) =
            runtime.block_on(client::begin(name, api::SNAPSHOT, Vec::new()))?;
        let bytes = self.store(&mut from, &draft).with_context(failed)?;

        let verdict = if self.stop { Verdict::Stop } else { Verdict::GoOn };
        let report = link
            .write_all(&[verdict as u8])
            .map_err(Into::into)
            .and_then(|()| from.json(Kind::Report));
        let Report { pause_ms, outage_ms, failure, .. } = report.with_context(|| {
            format!("{folder} is whole, but {name} has not said what became of its guest; `ringfence status {name}` shows that")
        })?;
        failure
            .map_or(Ok(()), |it| Err(anyhow!("{folder} is whole, and {name} runs, but {it}")))?;
        events.map(|events| runtime.block_on(events.await_exit())).transpose()?;

        let result = json!({ "tenant": name.to_string(), "bytes": bytes, "pause_ms": pause_ms, "outage_ms": outage_ms, "stopped": self.stop });
        let fate = match self.stop {
            true => "it has ended".into(),
            false => {
                format!("its vCPUs paused for {pause_ms} ms, and its devices for {outage_ms} ms")
            }
        };
        output.print(&result, || {
            format!("{name} is saved in {folder}, in {}; {fate}", mebibytes(bytes))
        })?;
        Ok(Ending::Done)
    }
}
