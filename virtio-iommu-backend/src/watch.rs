//! A thread that works whenever an eventfd is signalled, or a pause has passed.

use std::io;
use std::os::fd::AsRawFd;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use vmm_sys_util::eventfd::EventFd;

use crate::pci::new_eventfd;

/// The thread has ended once this is dropped.
pub struct Watch {
    stop: EventFd,
    thread: Option<JoinHandle<()>>,
}

/// Returns which of them are signalled.
#[allow(unsafe_code)]
fn wait(events: [&EventFd; 2], pause: Option<Duration>) -> [bool; 2] {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    use rustix::fd::BorrowedFd;

    // SAFETY: the eventfds are borrowed, and so open, for all of this call.
    let files = events.map(|event| unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) });
    let mut polled = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
    // After an interruption, the work is only done early.
    let _ = poll(&mut polled, pause.and_then(|it| Timespec::try_from(it).ok()).as_ref());
    polled.map(|it| !it.revents().is_empty())
}

impl Watch {
    /// `work` is told whether the event was signalled. It returns the pause after which it is to be
    /// called even without a signal, and is first called at once.
    pub fn start(
        name: &str,
        event: EventFd,
        mut work: impl FnMut(bool) -> Option<Duration> + Send + 'static,
    ) -> io::Result<Self> {
        let stop = new_eventfd()?;
        let told_to_stop = stop.try_clone()?;
        let run = move || {
            let mut pause = Some(Duration::ZERO);
            while let [false, is_signalled] = wait([&told_to_stop, &event], pause) {
                pause = work(is_signalled && event.read().is_ok());
            }
        };
        Ok(Self { stop, thread: Some(thread::Builder::new().name(name.into()).spawn(run)?) })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // The counter is 0, so the write cannot fail.
        let _ = self.stop.write(1);
        self.thread.take().map(JoinHandle::join);
    }
}
