//! Takes a migration from cloud-hypervisor, for the pages that its vCPUs write and for its state. Nothing
//! else tells another process of those pages. ringfence reads their contents itself, and drops the stream's.
//!
//! cloud-hypervisor pauses its guest as soon as a round looks short, and asks nobody. So until the guest
//! has parked, each round is padded with pages that are marked in the kicker's log.

use std::fs;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use ringfence_backend::ram;
use ringfence_backend::written::PageSet;
use ringfence_policies::PAGE_SIZE;
use serde_json::{Value, json};

use super::api::Api;
use super::migration::{self, Layout};
use crate::host::disk::GoOn;
use crate::tenant::power::comes_true;

/// cloud-hypervisor pauses when it could send a round in this time, at the rate of the last one.
const SHORT_ROUND: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(60);
/// The guest has no network while cloud-hypervisor looks for a short round.
const PARKED_PATIENCE: Duration = Duration::from_secs(10);
const YEAR_IN_SECONDS: u64 = 365 * 24 * 3600;
/// The pages of one word of a log.
const PADDING_UNIT: u64 = 64 * PAGE_SIZE;

/// Dropping this fails the migration, and returns once cloud-hypervisor takes calls again. It resumes its guest.
pub struct Sender {
    api: Arc<Api>,
    peer: Option<UnixStream>,
    /// The bytes of the present round that have yet to be read, its whole size, and when it began.
    unread: u64,
    round_bytes: u64,
    round_start: Instant,
    /// When it was asked for that round. Only the last round comes from a paused guest.
    pub ran_until: Instant,
    padding: Range<u64>,
    /// The VM's state, once cloud-hypervisor has sent that in place of a round.
    pub state: Option<Value>,
}

fn broken(error: io::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "cloud-hypervisor has broken its migration off ({error}); the tenant's log says why"
    )
}

impl Sender {
    /// Returns it with the VM's description. The VM is unchanged if it is dropped now.
    pub fn start(api: &Arc<Api>) -> anyhow::Result<(Self, Layout)> {
        let socket = super::freezer::workplace(&api.folder).join("outgoing.sock");
        // An earlier one may have left it.
        let _ = fs::remove_file(&socket);
        let listener = UnixListener::bind(&socket)?;
        let wish = json!({
            "destination_url": format!("unix:{}", socket.display()),
            "downtime_ms": SHORT_ROUND.as_millis(),
            "timeout_s": YEAR_IN_SECONDS,
        });
        api.upstream.call("PUT", "vm.send-migration", Some(wish))?.into_result()?;
        let (round_start, padding) = (Instant::now(), 0..0);
        let mut sender = Self {
            api: api.clone(),
            peer: None,
            unread: 0,
            round_bytes: 0,
            round_start,
            ran_until: round_start,
            padding,
            state: None,
        };
        rustix::net::sockopt::set_socket_timeout(
            &listener,
            rustix::net::sockopt::Timeout::Recv,
            Some(PATIENCE),
        )?;
        let peer = sender.peer.insert(listener.accept().map_err(broken)?.0);
        peer.set_read_timeout(Some(PATIENCE))?;
        migration::read_head(peer).map_err(broken)?;
        let (_, config) = sender.next_request()?;
        Ok((sender, serde_json::from_slice(&config)?))
    }

    /// Acknowledges the last one.
    fn next_request(&mut self) -> anyhow::Result<(u16, Vec<u8>)> {
        let peer = self.peer.as_mut().context("the migration has ended")?;
        let mut next = || {
            migration::acknowledge(peer)?;
            let (command, length) = migration::read_head(peer)?;
            Ok((command, migration::read_body(peer, length)?))
        };
        next().map_err(broken)
    }

    fn drain(&mut self, go_on: GoOn) -> anyhow::Result<()> {
        let (peer, mut buffer) =
            (self.peer.as_mut().context("the migration has ended")?, vec![0; 256 << 10]);
        while self.unread > 0 {
            let length = buffer.len().min(self.unread as usize);
            peer.read_exact(&mut buffer[..length]).map_err(broken)?;
            self.unread -= length as u64;
            if self.unread % (16 << 20) >= (16 << 20) - length as u64 {
                go_on()?;
            }
        }
        Ok(())
    }

    /// Adds the next round's pages.
    fn next_round(&mut self, pages: &mut PageSet) -> anyhow::Result<()> {
        let asked_at = Instant::now();
        let table = match self.next_request()? {
            (migration::MEMORY, table) => table,
            (migration::STATE, state) => {
                self.state = Some(serde_json::from_slice(&state)?);
                return Ok(());
            }
            (command, _) => bail!("cloud-hypervisor has sent the unknown request {command}"),
        };
        let range = |entry: &[u8; 16]| {
            let [start, length]: [u64; 2] = zerocopy::transmute!(*entry);
            start..start.saturating_add(length)
        };
        let ranges = Vec::from_iter(table.as_chunks().0.iter().map(range));
        self.round_bytes = ranges.iter().map(|it| it.end - it.start).sum();
        (self.unread, self.round_start) = (self.round_bytes, Instant::now());
        self.ran_until = asked_at;
        // Each log has its own entries, so one entry is the padding alone.
        let padding = std::mem::take(&mut self.padding);
        let padding = ranges.iter().rposition(|it| *it == padding);
        ranges
            .into_iter()
            .enumerate()
            .filter(|(at, _)| Some(*at) != padding)
            .for_each(|(_, it)| pages.insert(it));
        Ok(())
    }

    /// Returns once cloud-hypervisor logs writes. Its first round, of all RAM, has not been read yet.
    pub fn log_writes(&mut self) -> anyhow::Result<()> {
        *self.api.shared().kickers_log.lock() = None;
        self.next_round(&mut PageSet::default())
    }

    /// Makes the next round look twice as long as a short one. Returns false if the VM has no kicker.
    fn pad(&mut self) -> anyhow::Result<bool> {
        let shared = self.api.shared();
        let Some(log) = &*shared.kickers_log.lock() else { return Ok(false) };
        let region = ram::regions(&shared.iommu.ram())
            .max_by_key(|it| it.end - it.start)
            .unwrap_or_default();
        let (start, end) =
            (region.start.next_multiple_of(PADDING_UNIT), region.end / PADDING_UNIT * PADDING_UNIT);
        let byte_seconds = self.round_bytes as f64 * 2.0 * SHORT_ROUND.as_secs_f64();
        let wanted = byte_seconds / self.round_start.elapsed().max(SHORT_ROUND).as_secs_f64();
        self.padding = start
            ..end.min(start.saturating_add((wanted as u64).max(1).next_multiple_of(PADDING_UNIT)));
        ensure!(!self.padding.is_empty(), "the guest has too little RAM");
        // A slower round lowers the rate that cloud-hypervisor expects, so that less padding does.
        let least = Duration::from_secs_f64(byte_seconds / (self.padding.end - start) as f64);
        thread::sleep(least.saturating_sub(self.round_start.elapsed()));
        let bytes_of_log = |bytes: u64| bytes / PAGE_SIZE / u64::from(u8::BITS);
        log.write_all_at(
            &vec![u8::MAX; bytes_of_log(self.padding.end - start) as usize],
            bytes_of_log(start),
        )?;
        Ok(true)
    }

    /// Without a kicker, this adds nothing, and all that the guest writes is left for its pause.
    pub fn collect(&mut self, pages: &mut PageSet, go_on: GoOn) -> anyhow::Result<()> {
        self.drain(go_on)?;
        self.pad()?.then(|| self.next_round(pages)).transpose()?;
        ensure!(self.state.is_none(), "cloud-hypervisor has paused the guest too early");
        self.drain(go_on)
    }

    /// Lets cloud-hypervisor pause the guest, and returns its state. It stays paused while this lasts.
    /// Nothing calls that off halfway, because it would be unknown whether the state has been taken.
    pub fn finish(&mut self, pages: &mut PageSet) -> anyhow::Result<Value> {
        let start = Instant::now();
        loop {
            self.drain(&|| Ok(())).and_then(|()| self.next_round(pages))?;
            if let Some(state) = &self.state {
                return Ok(state.clone());
            }
            let may_go_on = self.api.life.is_still() || start.elapsed() < PARKED_PATIENCE;
            ensure!(may_go_on, "its guest writes memory faster than cloud-hypervisor can read it");
        }
    }

    /// cloud-hypervisor takes the guest for gone, and ends.
    pub fn complete(mut self) -> anyhow::Result<()> {
        self.next_request()?;
        Ok(self.peer.take().iter_mut().try_for_each(migration::acknowledge)?)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        if self.peer.take().is_some() {
            // It has no counters while it migrates. An error means that it has ended.
            comes_true(PATIENCE, || {
                !self.api.upstream.ask("vm.counters").is_ok_and(|it| it.is_null())
            });
        }
    }
}
