//! seccomp: the system calls that a tenant may make. Any other ends it.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Context;
use libc::*;
use seccompiler::SeccompCmpOp::{self, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};
use vmm_sys_util::signal::register_signal_handler;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The process runs the guest, and has all its files open.
    Vmm,
    /// The process serves devices to another VMM, and may get more.
    Server,
}

#[rustfmt::skip]
const FOR_ALL: &[c_long] = &[
    // Descriptors.
    SYS_read, SYS_readv, SYS_pread64, SYS_write, SYS_writev, SYS_pwrite64, SYS_lseek, SYS_dup,
    SYS_close, SYS_eventfd2, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait,
    SYS_poll, SYS_ppoll,
    // Unix sockets, and their removal.
    SYS_accept4, SYS_connect, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_shutdown,
    SYS_getsockopt, SYS_setsockopt, SYS_stat, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_unlink,
    // The console's log, which is made private and loses its oldest lines.
    SYS_fchmod, SYS_ftruncate,
    // Disks.
    SYS_fdatasync, SYS_fadvise64, SYS_flock,
    // Memory.
    SYS_brk, SYS_madvise, SYS_mincore, SYS_mremap, SYS_munmap, SYS_fstatfs, SYS_get_mempolicy,
    // Threads, signals and time.
    SYS_futex, SYS_rseq, SYS_set_robust_list, SYS_sched_getaffinity, SYS_sched_yield, SYS_getpid,
    SYS_getpgrp, SYS_gettid, SYS_exit, SYS_exit_group, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_sigaltstack, SYS_restart_syscall, SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep,
    SYS_getrandom,
];
#[rustfmt::skip]
const FOR_A_SERVER: &[c_long] = &[
    // Finding and opening devices, as far as Landlock allows.
    SYS_open, SYS_openat, SYS_getdents64, SYS_getcwd, SYS_capget, SYS_readlink, SYS_readlinkat,
    // `realpath` needs these for a path that ends in a slash or a dot.
    SYS_faccessat, SYS_faccessat2,
    // A server's sockets.
    SYS_bind, SYS_listen, SYS_getsockname, SYS_socketpair, SYS_unlinkat, SYS_lstat,
    // The VMM's disks and logs, and the pipes and links that stand in for them.
    SYS_fgetxattr, SYS_geteuid, SYS_getegid, SYS_mknodat, SYS_symlink,
    SYS_fallocate, SYS_rename, SYS_uname,
    // The VMM, whose descriptor it has already.
    SYS_pidfd_send_signal, SYS_wait4,
];

// The types of ioctl. iommufd has VFIO's.
const KVM: u64 = 0xae;
const VFIO: u64 = b';' as u64;
const ALL_BITS: u64 = u32::MAX as u64;

/// Each call that needs it, with an argument's index, a mask, and the values that may be under it.
fn limited_calls(role: Role) -> Vec<(c_long, u8, u64, Vec<u64>)> {
    let numbers = |values: &[c_int]| values.iter().map(|value| *value as u64).collect();
    let drivers = [VFIO].into_iter().chain((role == Role::Vmm).then_some(KVM));
    let mut calls = vec![
        (SYS_ioctl, 1, 0xff00, drivers.map(|driver| driver << 8).collect()),
        (
            SYS_ioctl,
            1,
            ALL_BITS,
            vec![TCGETS, TCGETS2, TCSETS, TCSETS2, TIOCGWINSZ, TIOCGPGRP, FIONBIO, FIOCLEX],
        ),
        (SYS_fcntl, 1, ALL_BITS, numbers(&[F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC])),
        (SYS_fcntl, 1, ALL_BITS, numbers(&[F_OFD_GETLK, F_OFD_SETLK])),
        (SYS_mmap, 2, PROT_EXEC as u64, vec![0]),
        (SYS_mprotect, 2, PROT_EXEC as u64, vec![0]),
        (SYS_clone, 0, CLONE_THREAD as u64, numbers(&[CLONE_THREAD])),
        (SYS_socket, 0, ALL_BITS, numbers(&[AF_UNIX])),
        (SYS_prctl, 0, ALL_BITS, numbers(&[PR_SET_NAME, PR_GET_NAME, PR_SET_VMA])),
        (SYS_tgkill, 0, ALL_BITS, vec![std::process::id().into()]),
    ];
    if role == Role::Vmm {
        // A vCPU's thread pins itself.
        calls.push((SYS_sched_setaffinity, 0, ALL_BITS, vec![0]));
    }
    if role == Role::Server {
        // The process may ask only for its own limits.
        calls.push((SYS_prlimit64, 0, ALL_BITS, vec![0]));
        calls.push((SYS_ioctl, 1, ALL_BITS, vec![crate::host::disk::storage::BLKDISCARD]));
    }
    calls
}

/// Libraries try these, and does without them. A filter cannot read the flags of `clone3`.
fn missing_calls(role: Role) -> &'static [c_long] {
    match role {
        Role::Vmm => &[SYS_clone3, SYS_open, SYS_openat],
        Role::Server => &[SYS_clone3, SYS_copy_file_range, SYS_sendfile, SYS_splice],
    }
}

fn rule(argument: u8, comparison: SeccompCmpOp, value: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(
        argument,
        SeccompCmpArgLen::Dword,
        comparison,
        value,
    )?])
}

/// Returns the filters in the order in which they can be applied.
fn filters(role: Role) -> Result<[BpfProgram; 2], BackendError> {
    let whole = |calls: &[c_long]| calls.iter().map(|call| (*call, Vec::new())).collect();
    let own = if role == Role::Server { FOR_A_SERVER } else { &[] };
    let mut allowed: BTreeMap<_, Vec<_>> = whole(&[FOR_ALL, own, missing_calls(role)].concat());
    for (call, argument, mask, values) in limited_calls(role) {
        for value in values {
            allowed.entry(call).or_default().push(rule(argument, MaskedEq(mask), value)?);
        }
    }
    let filter = |calls, others, listed| {
        SeccompFilter::new(calls, others, listed, TargetArch::x86_64)?.try_into()
    };
    Ok([
        filter(
            whole(missing_calls(role)),
            SeccompAction::Allow,
            SeccompAction::Errno(ENOSYS as u32),
        )?,
        filter(allowed, SeccompAction::Trap, SeccompAction::Allow)?,
    ])
}

#[allow(unsafe_code)]
extern "C" fn on_forbidden_call(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`. For this signal, its seventh word is the call.
    let call = unsafe { info.cast::<c_int>().add(6).read() };
    // A handler may neither allocate nor lock.
    let mut line = std::io::Cursor::new([0; 128]);
    let _ = writeln!(line, "ringfence: the sandbox forbids system call {call}, so the tenant ends");
    let mut room = pollfd { fd: STDERR_FILENO, events: POLLOUT, revents: 0 };
    // SAFETY: the buffer has that many bytes, and all three calls are safe in a handler.
    unsafe {
        if poll(&mut room, 1, 1000) == 1 {
            write(STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize);
        }
        _exit(1)
    }
}

/// The filter binds every thread.
pub fn restrict_calls(role: Role) -> anyhow::Result<()> {
    let restrict = || {
        register_signal_handler(SIGSYS, on_forbidden_call)?;
        filters(role)?
            .iter()
            .try_for_each(|filter| seccompiler::apply_filter_all_threads(filter))?;
        anyhow::Ok(())
    };
    restrict().context("cannot apply seccomp; --no-sandbox runs without it")
}

/// Neither this process nor a program that it runs can install a handler for the signal any more.
/// The attempt seems to succeed.
pub fn keep_ignoring(signal: c_int) -> anyhow::Result<()> {
    let calls = [(SYS_rt_sigaction, vec![rule(0, SeccompCmpOp::Eq, signal as u64)?])].into();
    let filter = SeccompFilter::new(
        calls,
        SeccompAction::Allow,
        SeccompAction::Errno(0),
        TargetArch::x86_64,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
