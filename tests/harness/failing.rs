//! Makes one of ringfence's system calls fail, by seccomp's notifications to a supervisor.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::{fs, io, thread};

use libc::*;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};

/// Those that take something from the host, or change it. A failed read or write of a socket would
/// only look like a peer that has left.
#[rustfmt::skip]
const WATCHED: &[c_long] = &[
    SYS_ioctl, SYS_pread64, SYS_pwrite64, SYS_open, SYS_openat, SYS_statx, SYS_readlink,
    SYS_getdents64, SYS_mkdir, SYS_flock, SYS_lchown, SYS_fcntl, SYS_dup, SYS_mmap, SYS_memfd_create,
    SYS_ftruncate, SYS_eventfd2, SYS_epoll_create1, SYS_epoll_ctl, SYS_pipe2, SYS_socket,
    SYS_socketpair, SYS_bind, SYS_listen, SYS_connect, SYS_accept4, SYS_clone, SYS_clone3,
    SYS_pidfd_open, SYS_seccomp, SYS_landlock_add_rule, SYS_landlock_restrict_self,
];
const KVM_RUN: u32 = 0xae80;

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub number: c_long,
    pub arguments: [u64; 6],
}

impl Call {
    /// The C library's own memory. Rust ends a program that gets none.
    fn is_for_the_heap(&self) -> bool {
        let [_, _, access, flags, ..] = self.arguments.map(|it| it as c_int);
        let is_ram = flags & MAP_NORESERVE != 0 && access != PROT_NONE;
        self.number == SYS_mmap && flags & MAP_ANONYMOUS != 0 && !is_ram
    }
}

type Choice = Box<dyn FnMut(&Call) -> bool + Send>;

#[derive(Default)]
struct Plan {
    choice: Option<Choice>,
    failed: Option<Call>,
}

#[derive(Default)]
pub struct FailingHost(Arc<Mutex<Plan>>);

fn filter() -> Vec<sock_filter> {
    let step = |code: u32, k, jt, jf| sock_filter { code: code as u16, k, jt, jf };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let unless = |value, skip| step(BPF_JMP | BPF_JEQ | BPF_K, value, 0, skip);
    let end = |action| step(BPF_RET | BPF_K, action, 0, 0);
    // The second argument, and then the call's number.
    let mut filter = vec![load(24), unless(KVM_RUN, 1), end(SECCOMP_RET_ALLOW), load(0)];
    filter.extend(
        WATCHED.iter().flat_map(|call| [unless(*call as u32, 1), end(SECCOMP_RET_USER_NOTIF)]),
    );
    filter.push(end(SECCOMP_RET_ALLOW));
    filter
}

/// Of this thread, and of the processes that it starts.
fn watch_calls() -> OwnedFd {
    let mut filter = filter();
    let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program and its steps outlive the call.
    let listener = unsafe {
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program)
    };
    assert!(listener >= 0, "seccomp: {}", io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nothing else owns it.
    unsafe { OwnedFd::from_raw_fd(listener as c_int) }
}

fn is_ringfence(thread: u32) -> bool {
    fs::read_link(format!("/proc/{thread}/exe")).is_ok_and(|path| path.ends_with("ringfence"))
}

/// Until nothing that is watched is left.
fn supervise(listener: &OwnedFd, plan: &Mutex<Plan>) {
    loop {
        let mut ready = [PollFd::new(listener, PollFlags::IN)];
        if rustix::event::poll(&mut ready, None).is_ok()
            && ready[0].revents().contains(PollFlags::HUP)
        {
            return;
        }
        // SAFETY: it is all integers.
        let mut notice: seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the request takes a notice. It fails if the caller was interrupted.
        if unsafe { ioctl(listener.as_raw_fd(), SECCOMP_IOCTL_NOTIF_RECV, &mut notice) } != 0 {
            continue;
        }
        let call = Call { number: notice.data.nr.into(), arguments: notice.data.args };
        let mut plan = plan.lock();
        let may_fail = |_: &mut Choice| !call.is_for_the_heap() && is_ringfence(notice.pid);
        let fails = plan.choice.take_if(|choice| may_fail(choice) && choice(&call)).is_some();
        plan.failed = plan.failed.or(fails.then_some(call));
        let (error, flags) =
            if fails { (-ENOMEM, 0) } else { (0, SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32) };
        let mut answer = seccomp_notif_resp { id: notice.id, val: 0, error, flags };
        // SAFETY: the request takes an answer. It too fails only if the caller was interrupted.
        unsafe { ioctl(listener.as_raw_fd(), SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
    }
}

impl FailingHost {
    /// What `start` starts has this host.
    pub fn run<T: Send>(&self, start: impl FnOnce() -> T + Send) -> T {
        let ((sender, listener), plan) = (mpsc::channel(), self.0.clone());
        thread::spawn(move || supervise(&listener.recv().unwrap(), &plan));
        let watched = move || {
            sender.send(watch_calls()).unwrap();
            start()
        };
        thread::scope(|scope| scope.spawn(watched).join().unwrap())
    }

    /// Fails the call that comes after `skipped` of those that count.
    pub fn fail_after(
        &self,
        skipped: usize,
        mut counts: impl FnMut(&Call) -> bool + Send + 'static,
    ) {
        let mut turns = 0..;
        let choice = move |call: &Call| counts(call) && turns.next() == Some(skipped);
        *self.0.lock() = Plan { choice: Some(Box::new(choice)), failed: None };
    }

    /// Fails no more, and returns the call that failed, if it came to that.
    pub fn recover(&self) -> Option<Call> {
        std::mem::take(&mut *self.0.lock()).failed
    }
}
