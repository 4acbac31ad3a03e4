//! A raw disk that ringfence serves to cloud-hypervisor over vhost-user. That program fails a write
//! that finds no room, and no watch from outside sees every way to run out of it in time.

use std::cell::RefCell;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rayon::iter::{IntoParallelIterator, ParallelIterator};
use rayon::{ThreadPool, ThreadPoolBuilder};
use ringfence_backend::guest_warn;
use ringfence_backend::ram::GuestRam;
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures};
use vhost_user_backend::bitmap::BitmapMmapRegion;
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon, VringMutex, VringT};
use virtio_queue::{DescriptorChain, QueueT};
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::event::{
    EventConsumer, EventFlag, EventNotifier, new_event_consumer_and_notifier,
};

use crate::engines::raw_disk::virtio_blk::{Session, give_back};
use crate::engines::raw_disk::{Chunk, Image};
use crate::engines::{vfio_user, vhost_user};

/// The requests that are at the host's storage at a time.
const WORKERS: usize = 8;
/// A thread's queues are the bits of one word.
pub const MAX_QUEUES: u32 = 32;
const F_MULTIQUEUE: u64 = 1 << 12;
const F_INDIRECT_DESCRIPTORS: u64 = 1 << 28;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

thread_local!(static CHUNK: RefCell<Box<Chunk>> = Chunk::new().into());

type DaemonsRam = GuestMemoryAtomic<GuestMemoryMmap<BitmapMmapRegion>>;

pub struct ServedDisk {
    pub image: Image,
    queues: usize,
    queue_size: u16,
    workers: ThreadPool,
    /// Set for the boot that is ending, whose writes then stop waiting for room.
    stop: AtomicBool,
}

/// One boot's connection.
struct Backend {
    disk: Arc<ServedDisk>,
    /// ringfence notes its own writes on both engines, so it needs none of the daemon's logging.
    ram: ArcSwap<GuestRam>,
    features: AtomicU64,
}

impl ServedDisk {
    /// Serves the disk until the process ends.
    pub fn start(
        image: Image,
        queues: usize,
        queue_size: u16,
        socket: &Path,
    ) -> anyhow::Result<Arc<Self>> {
        let workers = ThreadPoolBuilder::new().num_threads(WORKERS).thread_name(|_| "disk".into());
        let disk =
            Self { image, queues, queue_size, workers: workers.build()?, stop: false.into() };
        let (disk, mut listener) = (Arc::new(disk), Listener::from(UnixListener::bind(socket)?));
        let served = disk.clone();
        let serve = move || {
            loop {
                if let Err(error) = served.serve_a_boot(&mut listener) {
                    guest_warn!("cannot serve {} yet: {error}", served.image.path.display());
                    thread::sleep(RETRY_PAUSE);
                }
            }
        };
        thread::Builder::new().name("disk".into()).spawn(serve)?;
        Ok(disk)
    }

    fn serve_a_boot(self: &Arc<Self>, listener: &mut Listener) -> vhost_user_backend::Result<()> {
        let ram = DaemonsRam::new(GuestMemoryMmap::new());
        let backend = Backend { disk: self.clone(), ram: ArcSwap::default(), features: 0.into() };
        let mut daemon = VhostUserDaemon::new("disk".into(), Arc::new(backend), ram)?;
        daemon.start(listener)?;
        self.stop.store(false, Ordering::Release);
        // Each connection ends in an error, because the VMM just closes it.
        let _ = daemon.wait();
        self.give_up_waiting();
        Ok(())
    }

    /// cloud-hypervisor cannot end a boot while a write waits.
    pub fn give_up_waiting(&self) {
        self.stop.store(true, Ordering::Release);
    }
}

impl VhostUserBackend for Backend {
    type Bitmap = BitmapMmapRegion;
    type Vring = VringMutex<DaemonsRam>;

    fn num_queues(&self) -> usize {
        self.disk.queues
    }

    fn max_queue_size(&self) -> usize {
        self.disk.queue_size.into()
    }

    fn features(&self) -> u64 {
        self.disk.image.features()
            | F_MULTIQUEUE
            | F_INDIRECT_DESCRIPTORS
            | vhost_user::FEATURES.bits()
    }

    fn acked_features(&self, features: u64) {
        self.features.store(features, Ordering::Release);
    }

    fn protocol_features(&self) -> VhostUserProtocolFeatures {
        vhost_user::PROTOCOL_FEATURES
    }

    fn set_event_idx(&self, _enabled: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        vhost_user::config_part(self.disk.image.config(self.disk.queue_size), offset, size)
    }

    fn update_memory(&self, ram: DaemonsRam) -> io::Result<()> {
        self.ram.store(vfio_user::map_again(&ram.memory()).map_err(io::Error::other)?.into());
        Ok(())
    }

    /// Without this, the daemon's worker thread would outlast its connection.
    fn exit_event(&self, _thread: usize) -> Option<(EventConsumer, EventNotifier)> {
        new_event_consumer_and_notifier(EventFlag::NONBLOCK | EventFlag::CLOEXEC).ok()
    }

    /// The queue stays locked until its requests are done, so that none outlasts its reset.
    fn handle_event(
        &self,
        queue: u16,
        _: EventSet,
        vrings: &[Self::Vring],
        _: usize,
    ) -> io::Result<()> {
        let Some(mut vring) = vrings.get(usize::from(queue)).map(VringT::get_mut) else {
            return Ok(());
        };
        let Some(_pass) = self.disk.image.gate.pass(&self.disk.stop) else { return Ok(()) };
        // Each request that was taken has been answered. For a restored guest, cloud-hypervisor would skip the rest.
        let answered = vring.get_queue().next_used();
        vring.get_queue_mut().set_next_avail(answered);
        let (disk, ram) = (&*self.disk, self.ram.load_full());
        let session = Session {
            ram: &ram,
            features: self.features.load(Ordering::Acquire),
            stop: &disk.stop,
        };
        let chains = std::iter::from_fn(|| vring.get_queue_mut().pop_descriptor_chain(&*ram));
        let chains = Vec::from_iter(chains.take(disk.queue_size.into()));
        let vring = Mutex::new(&mut *vring);
        let serve = |chain: DescriptorChain<&GuestRam>| {
            let head = chain.head_index();
            let written = CHUNK.with_borrow_mut(|chunk| disk.image.answer(chain, chunk, session));
            let mut vring = vring.lock();
            match give_back(vring.get_queue_mut(), &ram, head, written) {
                // Only a full counter fails, and then an interrupt is pending already.
                Ok(()) => _ = vring.signal_used_queue(),
                Err(error) => guest_warn!("the guest's disk queue is broken: {error}"),
            }
        };
        match chains.len() {
            ..=1 => chains.into_iter().for_each(serve),
            _ => disk.workers.install(|| chains.into_par_iter().for_each(serve)),
        }
        Ok(())
    }
}
