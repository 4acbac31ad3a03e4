//! A disk over an image. A thread of its own serves the queue, so no vCPU waits for storage.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::{ActiveQueue, VirtioDevice};
use virtio_queue::QueueT;

use super::{CLASS, DEVICE_ID, QUEUE_SIZE};
use crate::engines::raw_disk::virtio_blk::{Session, give_back};
use crate::engines::raw_disk::{Chunk, Image};

pub struct RawDisk {
    image: Arc<Image>,
    ram: GuestRam,
    /// Whether the first driver is a restored guest's, whose queue is in use already.
    is_restored: AtomicBool,
    /// The thread, and the flag that ends it.
    worker: Mutex<Option<(JoinHandle<()>, Arc<AtomicBool>)>>,
}

fn serve(image: &Image, ActiveQueue { mut queue, interrupt }: ActiveQueue, session: Session) {
    let mut chunk = Chunk::new();
    while !session.stop.load(Ordering::Acquire) {
        let Some(pass) = image.gate.pass(session.stop) else { return };
        let Some(chain) = queue.pop_descriptor_chain(session.ram) else {
            drop(pass);
            thread::park();
            continue;
        };
        let (head, written) = (chain.head_index(), image.answer(chain, &mut chunk, session));
        if let Err(error) = give_back(&mut queue, session.ram, head, written) {
            return guest_warn!("the guest's disk queue is broken: {error}");
        }
        interrupt.signal();
    }
}

impl RawDisk {
    pub fn new(image: Arc<Image>, ram: &GuestRam, is_restored: bool) -> Self {
        Self { image, ram: ram.clone(), is_restored: is_restored.into(), worker: Mutex::default() }
    }
}

impl VirtioDevice for RawDisk {
    fn device_id(&self) -> u16 {
        DEVICE_ID
    }

    fn class(&self) -> u32 {
        CLASS
    }

    fn features(&self) -> u64 {
        self.image.features()
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        self.image.config(QUEUE_SIZE)
    }

    fn activate(&self, features: u64, queues: Vec<Option<ActiveQueue>>) -> io::Result<()> {
        let Some(mut active) = queues.into_iter().flatten().next() else { return Ok(()) };
        if !active.queue.is_valid(&self.ram) {
            return Err(io::Error::other("its queue is not in RAM"));
        }
        if self.is_restored.swap(false, Ordering::Relaxed) {
            // Each request that was taken has been answered, but the guest may not have heard of the last.
            let next =
                active.queue.used_idx(&self.ram, Ordering::Acquire).map_err(io::Error::other)?.0;
            active.queue.set_next_avail(next);
            active.queue.set_next_used(next);
            active.interrupt.signal();
        }
        let stop = Arc::new(AtomicBool::new(false));
        let (image, ram, told_to_stop) = (self.image.clone(), self.ram.clone(), stop.clone());
        let run =
            move || serve(&image, active, Session { ram: &ram, features, stop: &told_to_stop });
        let thread = thread::Builder::new().name("disk".into()).spawn(run)?;
        *self.worker.lock() = Some((thread, stop));
        Ok(())
    }

    fn notify(&self, _queue: u16) {
        if let Some((thread, _)) = &*self.worker.lock() {
            thread.thread().unpark();
        }
    }

    fn reset(&self) {
        self.is_restored.store(false, Ordering::Relaxed);
        if let Some((thread, stop)) = self.worker.lock().take() {
            stop.store(true, Ordering::Release);
            thread.thread().unpark();
            drop(thread.join());
        }
    }
}
