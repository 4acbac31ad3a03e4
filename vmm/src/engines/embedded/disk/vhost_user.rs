//! A disk that another process serves, straight from the guest's RAM.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::pci::new_eventfd;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::{ActiveQueue, F_VERSION_1, VirtioDevice};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserProtocolFeatures};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_queue::QueueT;
use vm_memory::{GuestAddress, GuestMemoryBackend};
use vmm_sys_util::eventfd::EventFd;

use super::{CLASS, DEVICE_ID, QUEUE_SIZE};
use crate::engines::raw_disk::virtio_blk::CONFIG_SIZE;

const PATIENCE: Duration = Duration::from_secs(15);
const F_PROTOCOL_FEATURES: u64 = 1 << 30;
/// The features that need nothing from us: the limits, read-only, flush, discard, zeroes, and ring options.
const PASSED_FEATURES: u64 = F_VERSION_1 | 0b110_0110_0111_0110 | 0b11 << 28;

pub struct VhostUserDisk {
    ram: GuestRam,
    features: u64,
    config: Vec<u8>,
    kick: EventFd,
    server: Mutex<Server>,
}

struct Server {
    link: Frontend,
    socket: UnixStream,
    running: bool,
}

/// Cuts the connection unless the result is dropped in time. The vhost crate would wait for ever.
fn deadline(socket: &UnixStream) -> io::Result<mpsc::Sender<()>> {
    let (socket, (guard, dropped)) = (socket.try_clone()?, mpsc::channel());
    thread::Builder::new().name("deadline".into()).spawn(move || {
        if dropped.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Timeout) {
            // The shutdown fails only if the connection is gone already.
            let _ = socket.shutdown(Shutdown::Both);
        }
    })?;
    Ok(guard)
}

impl VhostUserDisk {
    pub fn connect(socket: &Path, ram: &GuestRam) -> anyhow::Result<Self> {
        Self::greet(socket, ram).with_context(|| {
            format!("no vhost-user-blk server answers at {} (start it first)", socket.display())
        })
    }

    fn greet(socket: &Path, ram: &GuestRam) -> anyhow::Result<Self> {
        let socket = UnixStream::connect(socket)?;
        let (mut link, _deadline) =
            (Frontend::from_stream(socket.try_clone()?, 1), deadline(&socket)?);
        link.set_owner()?;
        let features = link.get_features()?;
        let needed = F_VERSION_1 | F_PROTOCOL_FEATURES;
        ensure!(features & needed == needed, "it is too old for virtio 1.0");
        let protocol = link.get_protocol_features()? & VhostUserProtocolFeatures::CONFIG;
        link.set_protocol_features(protocol)?;
        let (size, flags) = (CONFIG_SIZE as u32, VhostUserConfigFlags::empty());
        let (_, config) = link.get_config(0, size, flags, &[0; CONFIG_SIZE])?;
        Ok(Self {
            ram: ram.clone(),
            features: features & PASSED_FEATURES,
            config,
            kick: new_eventfd()?,
            server: Mutex::new(Server { link, socket, running: false }),
        })
    }

    fn start(
        &self,
        features: u64,
        ActiveQueue { queue, interrupt }: ActiveQueue,
    ) -> anyhow::Result<()> {
        ensure!(queue.is_valid(&self.ram), "its queue is not in RAM");
        let here = |address| self.ram.get_host_address(GuestAddress(address)).map(|at| at as u64);
        let rings = VringConfigData {
            queue_max_size: QUEUE_SIZE,
            queue_size: queue.size(),
            flags: 0,
            desc_table_addr: here(queue.desc_table())?,
            used_ring_addr: here(queue.used_ring())?,
            avail_ring_addr: here(queue.avail_ring())?,
            log_addr: None,
        };
        let regions = self.ram.iter().map(VhostUserMemoryRegionInfo::from_guest_region);
        let call = interrupt.eventfd()?;

        let Server { link, socket, running } = &mut *self.server.lock();
        let _deadline = deadline(socket)?;
        link.set_features(features | F_PROTOCOL_FEATURES)?;
        link.set_mem_table(&regions.collect::<Result<Vec<_>, _>>()?)?;
        link.set_vring_num(0, queue.size())?;
        link.set_vring_base(0, 0)?;
        link.set_vring_addr(0, &rings)?;
        link.set_vring_call(0, &call)?;
        link.set_vring_kick(0, &self.kick)?;
        *running = true;
        Ok(link.set_vring_enable(0, true)?)
    }
}

impl VirtioDevice for VhostUserDisk {
    fn device_id(&self) -> u16 {
        DEVICE_ID
    }

    fn class(&self) -> u32 {
        CLASS
    }

    fn features(&self) -> u64 {
        self.features
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn activate(&self, features: u64, queues: Vec<Option<ActiveQueue>>) -> io::Result<()> {
        let Some(active) = queues.into_iter().flatten().next() else { return Ok(()) };
        self.start(features, active).map_err(io::Error::other)
    }

    fn notify(&self, _queue: u16) {
        // Only a full counter fails, and then a kick is pending already.
        let _ = self.kick.write(1);
    }

    fn reset(&self) {
        let Server { link, socket, running } = &mut *self.server.lock();
        if std::mem::take(running) {
            let _deadline =
                deadline(socket).or_else(|error| socket.shutdown(Shutdown::Both).and(Err(error)));
            // The server answers the second once it has let go of the ring.
            if let Err(error) = link.set_vring_enable(0, false).and(link.get_vring_base(0)) {
                guest_warn!(
                    "a disk's vhost-user server did not stop its queue, and is cut off: {error}"
                );
                // The server could otherwise go on writing to RAM that the guest has put to other use.
                let _ = socket.shutdown(Shutdown::Both);
            }
        }
    }
}
