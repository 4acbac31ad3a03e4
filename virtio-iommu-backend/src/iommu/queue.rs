//! Taking requests off a virtqueue, and putting replies and events on it.

use std::error::Error;

use parking_lot::Mutex;
use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT};

use super::request;
use super::service::{Service, answers};
use crate::guest_warn;
use crate::ram::{self, GuestRam};
use crate::virtio::ActiveQueue;

const MAX_CHAIN: usize = 64;

pub struct RequestQueue {
    pub active: ActiveQueue,
    request: Vec<u8>,
    reply: Vec<u8>,
    reply_buffers: Vec<(u64, usize)>,
    wants_kicks: bool,
}

impl RequestQueue {
    pub fn new(active: ActiveQueue) -> Self {
        let (request, reply, reply_buffers) = Default::default();
        Self { active, request, reply, reply_buffers, wants_kicks: true }
    }

    /// Writes only a change, because the guest spins on the same cache line.
    pub fn ask_for_kicks(
        &mut self,
        wanted: bool,
        ram: &GuestRam,
    ) -> Result<(), virtio_queue::Error> {
        match (std::mem::replace(&mut self.wants_kicks, wanted), wanted) {
            (false, true) => self.active.queue.enable_notification(ram).map(drop),
            (true, false) => self.active.queue.disable_notification(ram),
            _ => Ok(()),
        }
    }

    /// Puts an event in the next free buffer, and returns whether there was one.
    pub fn deliver(&mut self, event: &[u8], ram: &GuestRam) -> Result<bool, Box<dyn Error>> {
        let Some(chain) = self.active.queue.iter(ram)?.next() else { return Ok(false) };
        let head = chain.head_index();
        self.gather(chain, ram)?;
        self.reply = event.into();
        let written = self.scatter(ram)?;
        self.active.queue.add_used(ram, head, written)?;
        self.active.interrupt.signal();
        Ok(true)
    }

    fn gather(
        &mut self,
        chain: DescriptorChain<&GuestRam>,
        ram: &GuestRam,
    ) -> Result<(), Box<dyn Error>> {
        self.request.clear();
        self.reply_buffers.clear();
        for (index, descriptor) in chain.enumerate() {
            let (address, length) = (descriptor.addr().0, descriptor.len() as usize);
            if index == MAX_CHAIN {
                return Err("its chain has over 64 descriptors, or is a loop".into());
            } else if !ram::contains(ram, address, length) {
                return Err("a buffer is not in RAM".into());
            } else if descriptor.is_write_only() {
                self.reply_buffers.push((address, length));
            } else {
                let start = self.request.len();
                self.request.resize((start + length).min(request::MAX_SIZE), 0);
                ram::read(ram, address, &mut self.request[start..])?;
            }
        }
        Ok(())
    }

    /// Returns the bytes written.
    fn answer(
        &mut self,
        chain: DescriptorChain<&GuestRam>,
        ram: &GuestRam,
        service: &Mutex<Service>,
    ) -> Result<u32, Box<dyn Error>> {
        self.gather(chain, ram)?;
        let room = self.reply_buffers.iter().map(|(_, length)| length).sum();
        answers::serve(&mut service.lock(), &self.request, room, &mut self.reply);
        self.scatter(ram)
    }

    fn scatter(&self, ram: &GuestRam) -> Result<u32, Box<dyn Error>> {
        let mut rest = &self.reply[..];
        for &(address, length) in &self.reply_buffers {
            let (part, later) = rest.split_at(length.min(rest.len()));
            ram::write(ram, address, part)?;
            rest = later;
        }
        Ok((self.reply.len() - rest.len()) as u32)
    }

    /// At most one ring's worth, so a guest cannot hold the thread: what it adds has its own kick.
    /// The lock is taken for each request, so that status gets its turn. Returns whether there were any.
    pub fn drain(
        &mut self,
        ram: &GuestRam,
        service: &Mutex<Service>,
    ) -> Result<bool, virtio_queue::Error> {
        for served in 0..self.active.queue.size() {
            let Some(chain) = self.active.queue.iter(ram)?.next() else { return Ok(served > 0) };
            let head = chain.head_index();
            let written = self.answer(chain, ram, service).unwrap_or_else(|error| {
                guest_warn!("dropped a request of the guest: {error}");
                0
            });
            self.active.queue.add_used(ram, head, written)?;
        }
        Ok(true)
    }
}
