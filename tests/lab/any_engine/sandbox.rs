//! seccomp and Landlock, tried from inside a running tenant.

use libc::{
    AF_INET, EACCES, SOCK_STREAM, SYS_execve, SYS_fork, SYS_kill, SYS_open, SYS_socket, SYS_unlink,
};
use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Hijacked, Launch, Process, wait_until};

const BAIT: &str = "/tmp/bait";
const TCP: [u64; 2] = [AF_INET as u64, SOCK_STREAM as u64];

fn threads_called(name: &str) -> Vec<i32> {
    let ids = host::sh(&format!("pgrep -w -x {name} || true"));
    ids.lines().map(|id| id.parse().unwrap()).collect()
}

/// A tenant whose guest has yet to boot. `software` has the most threads.
fn start(launch: Launch) -> Process {
    wait_until("the last test's guest has gone", || threads_called("vcpu0").is_empty());
    let tenant = launch.device(EDU).spawn();
    wait_until("its guest runs", || {
        ["vcpu0", "control"].iter().all(|it| !threads_called(it).is_empty())
    });
    host::sh(&format!("touch {BAIT}"));
    tenant
}

/// cloud-hypervisor's, that opens files. There is none on the embedded engine.
fn engine_thread() -> Option<Hijacked> {
    threads_called("vmm").pop().map(Hijacked::new)
}

#[test]
fn no_thread_reaches_a_file_that_is_not_its_tenants() {
    let tenant = start(Launch::new("software"));
    // KVM's own thread never leaves the kernel.
    let threads =
        host::sh(&format!("grep -L ^kvm /proc/{}/task/*/comm | cut -d / -f 5", tenant.id()));
    assert!(threads.lines().count() >= 5, "{threads}");
    for thread in threads.lines().map(|id| Hijacked::new(id.parse().unwrap())) {
        assert!(thread.call_on(SYS_open, BAIT).is_some());
        assert_eq!(thread.call_on(SYS_unlink, BAIT), Some(EACCES));
    }
    engine_thread().iter().for_each(|it| assert_eq!(it.call_on(SYS_open, BAIT), Some(EACCES)));
}

#[test]
fn a_forbidden_call_ends_the_tenant_and_is_named() {
    for (call, arguments) in
        [(SYS_socket, TCP), (SYS_execve, [0; 2]), (SYS_fork, [0; 2]), (SYS_kill, [1, 0])]
    {
        let mut tenant = start(Launch::new("persistent"));
        Hijacked::new(threads_called("poller")[0]).let_go_with(call, arguments);
        assert_eq!(tenant.wait(), Some(1));
        assert!(
            tenant.errors().contains(&format!("forbids system call {call},")),
            "{}",
            tenant.errors()
        );
        wait_until("the device is free", || !host::is_in_use(EDU));
    }
}

#[test]
fn without_the_sandbox_the_same_calls_work() {
    let _tenant = start(Launch::new("persistent").flag("--no-sandbox"));
    engine_thread().iter().for_each(|it| assert_eq!(it.call_on(SYS_open, BAIT), None));
    let thread = Hijacked::new(threads_called("poller")[0]);
    assert_eq!([SYS_open, SYS_unlink].map(|call| thread.call_on(call, BAIT)), [None; 2]);
    assert_eq!([thread.call(SYS_socket, TCP), thread.call(SYS_kill, [1, 0])], [None; 2]);
}
