//! `ringfence migrate`. The tenant is confined, so this connects to the destination, offers the guest
//! there, and then passes the connection to the tenant.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use anyhow::{Context, anyhow, ensure};
use clap::Args;

use super::{Choice, describe_times, follow};
use crate::api::{self, client};
use crate::cli::output::{Output, mebibytes};
use crate::cli::snapshot::explain;
use crate::host::lease;
use crate::process::outcome::Ending;
use crate::process::{TenantName, socket, systemd, threads};
use crate::tenant::moving::{Destination, offer};
use crate::tenant::power::comes_true;
use crate::tenant::snapshot::stream::Kind;
use crate::tenant::snapshot::{Link, Manifest, Moving, Report};

/// Move running tenants, with their NICs' addresses and connections, to another host
///
/// The destination is ssh://[USER@]HOST[:PORT], or unix:PATH for a waiting `ringfence run --incoming unix:PATH`.
/// Both hosts have to share the disks. The guest goes on here if anything fails.
#[derive(Args)]
#[command(
    override_usage = "ringfence migrate [OPTIONS] [TENANT]... <DESTINATION>",
    after_help = "\
Examples:
  ringfence migrate t1 ssh://host2
  ringfence migrate --label tier=web --dry-run ssh://host2"
)]
pub struct Migrate {
    /// The tenants' names, and last the destination
    #[arg(required = true, value_name = "TENANT|DESTINATION")]
    words: Vec<String>,
    #[command(flatten)]
    choice: Choice,
    /// The tenant's name at the destination
    #[arg(long)]
    name: Option<TenantName>,
    /// A device of the destination, in place of the tenant's next one, as for `ringfence run`
    #[arg(long)]
    device: Vec<String>,
    /// Where the destination has the tenant's next disk, as for `ringfence run`
    #[arg(long)]
    disk: Vec<String>,
}

enum Place {
    Ssh(String),
    Unix(PathBuf),
}

impl Place {
    fn parse(text: &str) -> anyhow::Result<Self> {
        match text.split_once(':').map(|(scheme, rest)| (scheme.to_lowercase(), rest)) {
            Some((scheme, rest)) if scheme == "ssh" && rest.starts_with("//") => {
                Ok(Self::Ssh(format!("ssh:{rest}")))
            }
            Some((scheme, path)) if scheme == "unix" => Ok(Self::Unix(path.into())),
            _ => Err(anyhow!(
                "{text:?} is no destination; give ssh://HOST or unix:PATH, because a guest's memory never crosses a network in the clear"
            )),
        }
    }
}

/// The process that carries the connection, which ends when both ends have closed that.
struct Tunnel(Child);

impl Drop for Tunnel {
    fn drop(&mut self) {
        // The other side may still be enabling the tenant's unit.
        comes_true(client::PATIENCE, || !matches!(self.0.try_wait(), Ok(None)));
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// How the packaged unit has the tenant, which the destination's then does too.
#[derive(Clone, Copy, Default)]
struct Unit {
    is_active: bool,
    is_enabled: bool,
}

impl Migrate {
    fn connect(
        &self,
        place: &Place,
        name: &TenantName,
        unit: Unit,
        has_own_user: bool,
    ) -> anyhow::Result<(UnixStream, Option<Tunnel>)> {
        let url = match place {
            Place::Ssh(url) => url,
            Place::Unix(path) => {
                let fix = format!(
                    "cannot reach {0}; start `ringfence run --incoming unix:{0}` first",
                    path.display()
                );
                return Ok((UnixStream::connect(path).context(fix)?, None));
            }
        };
        let (ours, theirs) = UnixStream::pair()?;
        let switches = [
            ("--own-user", has_own_user),
            ("--unit", unit.is_active),
            ("--enable", unit.is_enabled),
            ("--dry-run", self.choice.dry_run),
        ];
        let mut command = Command::new("ssh");
        // A host that falls silent would keep the guest paused for minutes.
        command.args(["-T", "-o", "ServerAliveInterval=5", "--", url, "ringfence", "receive"]);
        // The remote shell reads these words, and a name has nothing that it would act on.
        command
            .arg(self.name.as_ref().unwrap_or(name).to_string())
            .args(switches.iter().filter(|it| it.1).map(|it| it.0));
        let child =
            command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs)).spawn();
        Ok((ours, Some(Tunnel(child.context("cannot run ssh; install it")?))))
    }

    /// Makes the tenant's own description one that the destination can trust.
    fn complete(&self, name: &TenantName, manifest: &mut Manifest) -> anyhow::Result<()> {
        let has_launch_devices = manifest.vouch_for(&socket::launch_of(name)?)?;
        ensure!(
            has_launch_devices || !self.device.is_empty(),
            "it has a device that was added after its launch; name the destination's devices with --device"
        );
        manifest.had_own_user = socket::has_own_user(name);
        let moving = manifest.moving.as_mut().context("it has sent no manifest of a move")?;
        (moving.from, moving.is_rehearsal, moving.handover) =
            (name.to_string(), self.choice.dry_run, None);
        moving.name = self.name.as_ref().map(ToString::to_string);
        (moving.devices, moving.disks) = (self.device.clone(), self.disk.clone());
        Ok(())
    }

    fn migrate(
        &self,
        name: &TenantName,
        place: &Place,
        text: &str,
    ) -> anyhow::Result<(Report, String)> {
        let runtime = threads::runtime()?;
        let events = runtime.block_on(client::Stream::open(name, api::EVENTS))?;
        let (mut tenant, mut from) =
            runtime.block_on(client::begin(name, api::MIGRATE, self.choice.wish()?))?;
        let mut manifest: Manifest =
            from.json(Kind::Manifest).map_err(|error| explain(name, error))?;
        let is_active = matches!(place, Place::Ssh(_)) && systemd::unit_is("active", name);
        let unit = Unit { is_active, is_enabled: systemd::unit_is("enabled", name) };
        let mut _tunnel = None;
        let mut prepare = || {
            self.complete(name, &mut manifest)?;
            let (socket, tunnel) = self.connect(place, name, unit, manifest.had_own_user)?;
            _tunnel = tunnel;
            let link = Link::new(socket)?;
            offer(&link, &manifest).map(|()| link)
        };
        let link = prepare()
            .map_err(|error| Ending::Refused.because(format!("{name} cannot move: {error:#}")))?;
        let Moving { through, rereads_ram, .. } = manifest.moving.unwrap_or_default();
        let way = |report: &Report| match &through {
            _ if report.rereads_ram => {
                ", with a pause to read all RAM, as it cannot leave direct-map".into()
            }
            Some(policy) => format!(", through a switch to {policy} and back"),
            None => String::new(),
        };
        if self.choice.dry_run {
            Destination::new(link.clone()).call_off("the source has only checked");
            link.await_close(client::PATIENCE);
            let report = Report { rereads_ram, ..Report::default() };
            let way = way(&report);
            return Ok((report, format!("{name} can move to {text}{way}")));
        }
        // Otherwise this host would boot a second copy when it starts again. This command may not live to the end.
        let set_unit = |verb| {
            unit.is_enabled.then(|| systemd::control_unit(&[verb, "--no-reload"], name)).transpose()
        };
        set_unit("disable")?;
        let withdraw_addresses = || {
            for device in &manifest.devices {
                lease::withdraw_address(&device.host_address, name)
                    .unwrap_or_else(|error| log::warn!("{name} has left, but {error:#}"));
            }
        };
        tenant.attach(vec![link.socket().try_clone()?.into()]);
        drop(link);
        let passed = tenant
            .write_all(&[1])
            .map_err(|_| Ending::Refused.because(format!("{name} broke off")));
        let report = match passed.and_then(|()| follow(name, &mut from, withdraw_addresses)) {
            Err(error) if Ending::of(&error) == Ending::Refused => {
                return Err(set_unit("enable").err().map_or(error, |it| {
                    it.context(format!("{name} stays here, but its unit is disabled"))
                }));
            }
            report => report?,
        };
        runtime.block_on(events.await_exit())?;
        let (copied, times) = (mebibytes(report.copied_bytes), describe_times(&report));
        let way = way(&report);
        Ok((report, format!("{name} has moved to {text}{way}, in {copied}; {times}")))
    }

    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let (text, names) = self.words.split_last().context("give a destination")?;
        let parse = |name: &String| {
            name.parse().map_err(|fix| anyhow!("{name:?} is no tenant's name; {fix}"))
        };
        let (place, names) =
            (Place::parse(text)?, names.iter().map(parse).collect::<Result<Vec<_>, _>>()?);
        let tenants = self.choice.tenants(&names)?;
        let is_for_one = self.name.is_some()
            || !self.device.is_empty()
            || !self.disk.is_empty()
            || matches!(place, Place::Unix(_));
        ensure!(
            tenants.len() == 1 || !is_for_one,
            "unix:PATH, --name, --device and --disk are for one tenant at a time"
        );
        self.choice.each(&tenants, output, |name| self.migrate(name, &place, text))
    }
}
