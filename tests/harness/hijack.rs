//! Makes a thread of a tenant issue a system call, as a guest that had taken it over would.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use libc::{c_long, c_uint, pid_t, user_regs_struct};

/// The length of the `syscall` instruction.
const INSTRUCTION: u64 = 2;
/// Past the part of the stack that a function may use without saying so.
const SCRATCH: u64 = 1024;

/// The thread goes on as it was when this is dropped.
pub struct Hijacked {
    thread: pid_t,
    saved: user_regs_struct,
}

fn ptrace(request: c_uint, thread: pid_t, registers: Option<&mut user_regs_struct>) {
    let data = registers.map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the requests that are made here take no address, and as data only registers or nothing.
    let result = unsafe { libc::ptrace(request, thread, 0, data) };
    assert_eq!(result, 0, "ptrace {request}: {}", io::Error::last_os_error());
}

fn run_until_stopped(request: c_uint, thread: pid_t) -> user_regs_struct {
    ptrace(request, thread, None);
    // SAFETY: it may be given no place for the status.
    assert_eq!(unsafe { libc::waitpid(thread, std::ptr::null_mut(), libc::__WALL) }, thread);
    // SAFETY: they are integers.
    let mut registers = unsafe { std::mem::zeroed() };
    ptrace(libc::PTRACE_GETREGS, thread, Some(&mut registers));
    registers
}

impl Hijacked {
    /// Stops it in a system call, whose instruction then serves for ours.
    pub fn new(thread: pid_t) -> Self {
        ptrace(libc::PTRACE_SEIZE, thread, None);
        loop {
            let saved = run_until_stopped(libc::PTRACE_INTERRUPT, thread);
            if saved.orig_rax != u64::MAX {
                return Self { thread, saved };
            }
            ptrace(libc::PTRACE_CONT, thread, None);
        }
    }

    fn prepare(&self, call: c_long, [rdi, rsi]: [u64; 2]) {
        let (rax, rip) = (call as u64, self.saved.rip - INSTRUCTION);
        let mut registers =
            user_regs_struct { rax, rip, rdi, rsi, rdx: 0, orig_rax: u64::MAX, ..self.saved };
        ptrace(libc::PTRACE_SETREGS, self.thread, Some(&mut registers));
    }

    /// For a call that takes a path, and then zeros. Returns the errno, if it fails.
    pub fn call_on(&self, call: c_long, path: &str) -> Option<i32> {
        let memory = File::options().write(true).open(format!("/proc/{}/mem", self.thread));
        let place = self.saved.rsp - SCRATCH;
        memory.unwrap().write_all_at(format!("{path}\0").as_bytes(), place).unwrap();
        self.call(call, [place, 0])
    }

    pub fn call(&self, call: c_long, arguments: [u64; 2]) -> Option<i32> {
        self.prepare(call, arguments);
        let result = run_until_stopped(libc::PTRACE_SINGLESTEP, self.thread).rax as i64;
        (result < 0).then_some(-result as i32)
    }

    /// For a call that ends the process.
    pub fn let_go_with(self, call: c_long, arguments: [u64; 2]) {
        self.prepare(call, arguments);
        ptrace(libc::PTRACE_DETACH, self.thread, None);
        std::mem::forget(self);
    }
}

impl Drop for Hijacked {
    fn drop(&mut self) {
        ptrace(libc::PTRACE_SETREGS, self.thread, Some(&mut self.saved));
        ptrace(libc::PTRACE_DETACH, self.thread, None);
    }
}
