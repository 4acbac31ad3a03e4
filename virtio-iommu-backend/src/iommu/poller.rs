//! A thread that watches the request queues while they are busy, so that the guest need not exit.

use std::io;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Instant;

use super::Iommu;

/// The thread ends when this is dropped.
#[derive(Default)]
pub struct Poller(OnceLock<Thread>);

impl Poller {
    pub fn wake(&self) {
        self.0.get().into_iter().for_each(Thread::unpark);
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.wake();
    }
}

impl Iommu {
    /// Without this, `poll=` has no effect. The thread sleeps until a kick under such a policy.
    pub fn start_poller(self: &Arc<Self>) -> io::Result<()> {
        if self.poller.0.get().is_some() {
            return Ok(());
        }
        let iommu = Arc::downgrade(self);
        let run = move || {
            thread::park();
            while let Some(iommu) = iommu.upgrade() {
                iommu.poll_until_idle();
                drop(iommu);
                thread::park();
            }
        };
        let started = thread::Builder::new().name("poller".into()).spawn(run)?;
        self.poller.0.get_or_init(|| started.thread().clone());
        Ok(())
    }

    fn poll_until_idle(&self) {
        let mut last_request = Instant::now();
        loop {
            let service = self.service.lock();
            let (ram, patience) = (
                service.enforcement.domains.host.ram.clone(),
                service.enforcement.policy.settings.poll,
            );
            drop(service);
            let is_idle = patience.is_none_or(|patience| last_request.elapsed() >= patience);
            // The last pass asks for kicks again, and then serves what was posted without one.
            for index in 0..self.queue_count() {
                if self.serve_queue(index, &ram, Some(is_idle)) {
                    last_request = Instant::now();
                }
            }
            if is_idle {
                return;
            }
            std::hint::spin_loop();
        }
    }
}
