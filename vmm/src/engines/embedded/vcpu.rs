//! vCPU threads. A device serves a trapped access on the thread that took the exit.

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{anyhow, bail};
use kvm_ioctls::{VcpuExit, VcpuFd};
use parking_lot::{Mutex, MutexGuard};
use ringfence_backend::guest_warn;
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::halt::{Halt, Reason};
use super::vm::Vm;
use crate::config::Pinning;
use crate::host::numa;

/// The threads, which stop when this is dropped.
pub struct Vcpus {
    threads: Vec<JoinHandle<()>>,
    halt: Arc<Halt>,
}

/// The signal's only job is to interrupt `KVM_RUN`.
extern "C" fn on_kick(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}

impl Vcpus {
    pub fn start(
        vcpus: &[Arc<Mutex<VcpuFd>>],
        vm: &Arc<Vm>,
        halt: &Arc<Halt>,
        pinning: &Pinning,
    ) -> io::Result<Self> {
        register_signal_handler(SIGRTMIN(), on_kick)?;
        let mut started = Self { threads: Vec::new(), halt: halt.clone() };
        for (id, shared) in vcpus.iter().cloned().enumerate() {
            let (vm, halt) = (vm.clone(), halt.clone());
            let cpus = pinning.get(&(id as u32)).cloned();
            let run = move || {
                if let Some(Err(error)) = cpus.as_ref().map(numa::run_on) {
                    log::warn!("vCPU {id} is not pinned, because its CPUs have gone: {error}");
                }
                let mut vcpu = shared.lock();
                while !halt.is_requested() {
                    let result = match halt.is_holding() {
                        true => hold(&mut vcpu, &vm, &halt),
                        false => run_to_exit(&mut vcpu, &vm, &halt).map(drop),
                    };
                    if let Err(error) = result {
                        halt.request(Reason::Failed(anyhow!("vCPU {id} cannot go on: {error}")));
                    }
                }
            };
            started.threads.push(thread::Builder::new().name(format!("vcpu{id}")).spawn(run)?);
        }
        Ok(started)
    }

    /// Returns once they all stand still, or the boot ends.
    pub fn hold(&self) {
        self.halt.set_holding(true);
        self.kick_until(|| self.halt.held() == self.threads.len() || self.halt.is_requested());
    }

    /// A kick that comes just before a thread enters the guest is lost, so they are repeated.
    fn kick_until(&self, is_done: impl Fn() -> bool) {
        while !is_done() {
            for thread in &self.threads {
                // The signal fails only for a thread that has just ended.
                let _ = thread.kill(SIGRTMIN());
            }
            thread::sleep(Duration::from_micros(200));
        }
    }
}

/// A string instruction reads several values in one exit, and only `kvm_run` has their size.
#[allow(unsafe_code)]
fn read_port(vcpu: &mut VcpuFd, vm: &Vm, port: u16, data: *mut [u8]) {
    // SAFETY: the exit is for I/O, so that is the union's live member.
    let size = unsafe { vcpu.get_kvm_run().__bindgen_anon_1.io.size };
    // SAFETY: `data` is this exit's buffer, which lies beyond `kvm_run` in the vCPU's mapping.
    let values = unsafe { &mut *data }.chunks_mut(size.max(1).into());
    values.for_each(|value| vm.ports.read(port.into(), value));
}

/// While the vCPU stands still, a snapshot may have its lock.
fn hold(vcpu: &mut MutexGuard<VcpuFd>, vm: &Vm, halt: &Halt) -> anyhow::Result<()> {
    // KVM finishes an access only at the next entry. This one runs no further instruction.
    vcpu.set_kvm_immediate_exit(1);
    while run_to_exit(vcpu, vm, halt)? && !halt.is_requested() {}
    vcpu.set_kvm_immediate_exit(0);
    MutexGuard::unlocked(vcpu, || halt.stand_still());
    // This makes the guest's watchdogs forgive the time. A guest without kvmclock cannot be told.
    let _ = vcpu.kvmclock_ctrl();
    Ok(())
}

/// Returns whether there was an exit, and not just an interruption.
fn run_to_exit(vcpu: &mut VcpuFd, vm: &Vm, halt: &Halt) -> anyhow::Result<bool> {
    let exit = vcpu.run();
    vm.backlog.deliver(&vm.mmio, None);
    match exit {
        Ok(VcpuExit::MmioRead(address, data)) => vm.mmio.read(address, data),
        Ok(VcpuExit::MmioWrite(address, data)) => vm.mmio.write(address, data),
        Ok(VcpuExit::IoIn(port, data)) => {
            let data = std::ptr::from_mut(data);
            read_port(vcpu, vm, port, data);
        }
        Ok(VcpuExit::IoOut(port, data)) => vm.ports.write(port.into(), data),
        Ok(VcpuExit::Shutdown) => {
            guest_warn!("the guest had a triple fault, and reboots");
            halt.request(Reason::Reset);
        }
        Ok(VcpuExit::InternalError) => {
            let address = vcpu.get_regs()?.rip;
            bail!("KVM cannot run the guest's instruction at {address:#x}");
        }
        Ok(exit) => bail!("KVM stopped it with {exit:x?}"),
        Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => return Ok(false),
        Err(error) => bail!("KVM_RUN failed: {error}"),
    }
    Ok(true)
}

impl Drop for Vcpus {
    fn drop(&mut self) {
        self.halt.request(Reason::Reset);
        self.kick_until(|| self.threads.iter().all(JoinHandle::is_finished));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
