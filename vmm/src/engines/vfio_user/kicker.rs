//! The kicker: a vhost-user device whose kicks stand for those of the IOMMU's lanes. vfio-user has no
//! ioeventfd, so a kick of the IOMMU itself is an exit to the VMM and then a round trip to us.
//!
//! Its queues carry nothing. So unlike the usual vhost-user server, it maps none of the guest's RAM.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;

use parking_lot::Mutex;
use ringfence_backend::iommu::wire;
use ringfence_backend::virtio::F_VERSION_1;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandler};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use super::Shared;
use crate::engines::vhost_user;

pub const QUEUE_SIZE: u16 = 2;
/// What the VMM's connection is known by among the queues' events.
const CONNECTION: u64 = u64::MAX;

pub fn queues(shared: &Shared) -> u16 {
    shared.iommu.lanes().min(wire::KICKER_QUEUES_MAX)
}

/// One connection.
struct Kicker {
    shared: Arc<Shared>,
    events: Epoll,
    kicks: Mutex<Vec<Option<File>>>,
}

/// Returns the work of serving one connection, which fails if there is none to be had.
pub fn server(socket: UnixListener, shared: Arc<Shared>) -> impl FnMut() -> io::Result<()> {
    move || {
        rustix::thread::set_name(c"kicker")?;
        let kicks = Mutex::new((0..queues(&shared)).map(|_| None).collect());
        let kicker = Kicker { shared: shared.clone(), events: Epoll::new()?, kicks };
        Arc::new(kicker).serve(socket.accept()?.0)
    }
}

impl Kicker {
    fn watch(
        &self,
        operation: ControlOperation,
        file: &impl AsRawFd,
        number: u64,
    ) -> io::Result<()> {
        self.events.ctl(operation, file.as_raw_fd(), EpollEvent::new(EventSet::IN, number))
    }

    fn serve(self: Arc<Self>, connection: UnixStream) -> io::Result<()> {
        self.watch(ControlOperation::Add, &connection, CONNECTION)?;
        let (mut requests, queues) =
            (BackendReqHandler::from_stream(connection, self.clone()), queues(&self.shared));
        let mut events = [EpollEvent::default(); wire::KICKER_QUEUES_MAX as usize];
        loop {
            let count = match self.events.wait(-1, &mut events) {
                Err(error) if error.kind() == ErrorKind::Interrupted => 0,
                count => count?,
            };
            for queue in events[..count].iter().map(EpollEvent::data) {
                if queue != CONNECTION {
                    self.kicks.lock()[queue as usize]
                        .iter_mut()
                        .for_each(|it| _ = it.read(&mut [0; 8]));
                    self.shared.iommu.kick_lanes(queue as u16, queues);
                } else if requests.handle_request().is_err() {
                    // Each connection ends so, because the VMM just closes it.
                    return Ok(());
                } else {
                    // The request may have replaced an eventfd, and a read of the new one could block.
                    break;
                }
            }
        }
    }

    fn set_kick(&self, queue: usize, file: Option<File>) -> Result<()> {
        let mut kicks = self.kicks.lock();
        let kick = kicks.get_mut(queue).ok_or(Error::InvalidParam)?;
        let change = |operation, file: &Option<File>| {
            file.as_ref()
                .map_or(Ok(()), |it| self.watch(operation, it, queue as u64))
                .map_err(Error::ReqHandlerError)
        };
        change(ControlOperation::Delete, &std::mem::replace(kick, file))
            .and(change(ControlOperation::Add, kick))
    }
}

/// Defines the requests that all have one answer.
macro_rules! answer {
    ($answer:expr; $($name:ident($($argument:ty),*) -> $value:ty;)*) => {
        $(fn $name(&self, $(_: $argument),*) -> Result<$value> { $answer })*
    };
}

impl VhostUserBackendReqHandler for Kicker {
    fn get_features(&self) -> Result<u64> {
        Ok(F_VERSION_1 | vhost_user::FEATURES.bits())
    }

    fn get_protocol_features(&self) -> Result<VhostUserProtocolFeatures> {
        Ok(vhost_user::PROTOCOL_FEATURES)
    }

    fn get_queue_num(&self) -> Result<u64> {
        Ok(queues(&self.shared).into())
    }

    fn get_config(&self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let config =
            [wire::MAGIC, queues(&self.shared).into()].into_iter().flat_map(u32::to_le_bytes);
        Ok(vhost_user::config_part(config, offset, size))
    }

    fn set_vring_kick(&self, queue: u8, file: Option<File>) -> Result<()> {
        self.set_kick(queue.into(), file)
    }

    /// This request stops the queue.
    fn get_vring_base(&self, queue: u32) -> Result<VhostUserVringState> {
        self.set_kick(queue as usize, None).map(|()| VhostUserVringState::new(queue, 0))
    }

    fn set_log_base(&self, _: &VhostUserLog, file: File) -> Result<()> {
        *self.shared.kickers_log.lock() = Some(file);
        Ok(())
    }

    // cloud-hypervisor panics if a write to the configuration fails.
    answer! { Ok(());
        set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        set_owner() -> ();
        reset_owner() -> ();
        reset_device() -> ();
        set_features(u64) -> ();
        set_protocol_features(u64) -> ();
        set_vring_num(u32, u32) -> ();
        set_vring_addr(u32, VhostUserVringAddrFlags, u64, u64, u64, u64) -> ();
        set_vring_base(u32, u32) -> ();
        set_vring_call(u8, Option<File>) -> ();
        set_vring_err(u8, Option<File>) -> ();
        set_vring_enable(u32, bool) -> ();
    }

    answer! { Ok(None);
        set_mem_table(&[VhostUserMemoryRegion], Vec<File>, Option<bool>) -> Option<Vec<VhostUserMemoryRegionBase>>;
    }

    answer! { Err(Error::InvalidOperation("the kicker does not offer that"));
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>) -> Option<VhostUserMemoryRegionBase>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
    }
}
