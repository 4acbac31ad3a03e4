//! A disk over an image. A thread of its own serves the queue, so no vCPU waits for storage.

use std::error::Error;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::ram::GuestRam;
use ringfence_backend::virtio::{ActiveQueue, F_VERSION_1, VirtioDevice};
use virtio_queue::{DescriptorChain, QueueT};

use super::image::{Chunk, Image};
use super::{CLASS, CONFIG_SIZE, DEVICE_ID, QUEUE_SIZE};

const F_SEG_MAX: u64 = 1 << 2;
const F_READ_ONLY: u64 = 1 << 5;
const F_FLUSH: u64 = 1 << 9;

pub struct RawDisk {
    image: Arc<Image>,
    ram: GuestRam,
    /// The thread, and the flag that ends it.
    worker: Mutex<Option<(JoinHandle<()>, Arc<AtomicBool>)>>,
}

pub(super) struct Worker {
    pub image: Arc<Image>,
    pub ram: GuestRam,
    /// A driver that cannot ask for a flush gets one with every write.
    pub write_through: bool,
    pub stop: Arc<AtomicBool>,
}

impl Worker {
    fn run(&self, mut active: ActiveQueue) {
        let mut chunk = Chunk::new();
        while !self.stop.load(Ordering::Acquire) {
            let Some(chain) = active.queue.pop_descriptor_chain(&self.ram) else {
                thread::park();
                continue;
            };
            let head = chain.head_index();
            let written = self.answer(chain, &mut chunk).unwrap_or_else(|error| {
                guest_warn!("dropped a disk request of the guest: {error}");
                0
            });
            if let Err(error) = active.queue.add_used(&self.ram, head, written) {
                return guest_warn!("the guest's disk queue is broken: {error}");
            }
            active.interrupt.signal();
        }
    }

    /// Returns the bytes written.
    pub(super) fn answer(
        &self,
        chain: DescriptorChain<&GuestRam>,
        chunk: &mut Chunk,
    ) -> Result<u32, Box<dyn Error>> {
        let (mut input, mut output) = (chain.clone().reader(&self.ram)?, chain.writer(&self.ram)?);
        let room = output.available_bytes().checked_sub(1).ok_or("it has no status byte")?;
        let (mut status, length) = (output.split_at(room)?, input.available_bytes());
        let mut result =
            self.image.serve((&mut input, length), (&mut output, room), chunk, &self.stop);
        if self.write_through && room == 0 {
            result = result.and_then(|()| self.image.flush());
        }
        status.write_all(&[match result {
            Ok(()) => 0,
            Err(error) if error.kind() == ErrorKind::Unsupported => 2,
            Err(error) => {
                guest_warn!("a disk request of the guest failed: {error}");
                1
            }
        }])?;
        Ok(output.bytes_written() as u32 + 1)
    }
}

impl RawDisk {
    pub fn new(image: Arc<Image>, ram: &GuestRam) -> Self {
        Self { image, ram: ram.clone(), worker: Mutex::default() }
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
        F_VERSION_1 | F_SEG_MAX | F_FLUSH | if self.image.readonly { F_READ_ONLY } else { 0 }
    }

    fn queue_sizes(&self) -> Vec<u16> {
        vec![QUEUE_SIZE]
    }

    fn config(&self) -> Vec<u8> {
        let mut config = vec![0; CONFIG_SIZE];
        config[..8].copy_from_slice(&self.image.sectors.to_le_bytes());
        // The header and the status take a descriptor each.
        config[12..14].copy_from_slice(&(QUEUE_SIZE - 2).to_le_bytes());
        config
    }

    fn activate(&self, features: u64, queues: Vec<Option<ActiveQueue>>) -> io::Result<()> {
        let Some(active) = queues.into_iter().flatten().next() else { return Ok(()) };
        if !active.queue.is_valid(&self.ram) {
            return Err(io::Error::other("its queue is not in RAM"));
        }
        let stop = Arc::new(AtomicBool::new(false));
        let worker = Worker {
            image: self.image.clone(),
            ram: self.ram.clone(),
            write_through: features & F_FLUSH == 0,
            stop: stop.clone(),
        };
        let thread =
            thread::Builder::new().name("disk".into()).spawn(move || worker.run(active))?;
        *self.worker.lock() = Some((thread, stop));
        Ok(())
    }

    fn notify(&self, _queue: u16) {
        if let Some((thread, _)) = &*self.worker.lock() {
            thread.thread().unpark();
        }
    }

    fn reset(&self) {
        if let Some((thread, stop)) = self.worker.lock().take() {
            stop.store(true, Ordering::Release);
            thread.thread().unpark();
            drop(thread.join());
        }
    }
}
