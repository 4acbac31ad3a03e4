//! The part of QEMU's plug-in interface, version 4, that the meter uses. Debian ships no header for it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::sync::OnceLock;

type Handle = *mut c_void;
pub type Cpu = c_uint;
/// Callbacks get the word that they were registered with.
pub type OnRun = extern "C" fn(Cpu, usize);
pub type OnAccess = extern "C" fn(Cpu, Access, u64, usize);

const NO_REGISTERS: c_int = 0;
const READS_REGISTERS: c_int = 1;
const STORES: c_int = 2;
const ADD: c_int = 0;

/// GLib's `GArray` and `GByteArray`.
#[repr(C)]
struct Array<T> {
    data: *mut T,
    length: c_uint,
}

#[repr(C)]
struct RegisterDescriptor {
    handle: usize,
    name: *const c_char,
    feature: *const c_char,
}

/// A word for each CPU, which translated code can add to without a call.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Counter {
    board: usize,
    offset: usize,
}

unsafe extern "C" {
    fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, callback: extern "C" fn(u64, Block));
    fn qemu_plugin_register_vcpu_init_cb(id: u64, callback: extern "C" fn(u64, Cpu));
    fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    fn qemu_plugin_register_vcpu_tb_exec_cb(block: Handle, run: OnRun, flags: c_int, word: usize);
    fn qemu_plugin_insn_data(instruction: Handle, into: *mut u8, room: usize) -> usize;
    fn qemu_plugin_insn_vaddr(instruction: Handle) -> u64;
    fn qemu_plugin_insn_haddr(instruction: Handle) -> usize;
    fn qemu_plugin_register_vcpu_insn_exec_cb(it: Handle, run: OnRun, flags: c_int, word: usize);
    fn qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(
        instruction: Handle,
        operation: c_int,
        counter: Counter,
        amount: u64,
    );
    fn qemu_plugin_register_vcpu_mem_cb(
        instruction: Handle,
        access: OnAccess,
        flags: c_int,
        accesses: c_int,
        word: usize,
    );
    fn qemu_plugin_register_vcpu_mem_inline_per_vcpu(
        instruction: Handle,
        accesses: c_int,
        operation: c_int,
        counter: Counter,
        amount: u64,
    );
    fn qemu_plugin_get_hwaddr(access: u32, address: u64) -> Handle;
    fn qemu_plugin_hwaddr_is_io(target: Handle) -> bool;
    fn qemu_plugin_hwaddr_phys_addr(target: Handle) -> u64;
    fn qemu_plugin_scoreboard_new(bytes: usize) -> usize;
    fn qemu_plugin_u64_get(counter: Counter, cpu: Cpu) -> u64;
    fn qemu_plugin_u64_set(counter: Counter, cpu: Cpu, value: u64);
    fn qemu_plugin_num_vcpus() -> c_int;
    fn qemu_plugin_get_registers() -> *const Array<RegisterDescriptor>;
    fn qemu_plugin_read_register(handle: usize, into: *mut Array<u8>) -> c_int;
    safe fn g_byte_array_new() -> *mut Array<u8>;
    fn g_byte_array_set_size(array: *mut Array<u8>, length: c_uint) -> *mut Array<u8>;
}

#[unsafe(no_mangle)]
static qemu_plugin_version: c_int = 4;

/// The start of `qemu_info_t`.
#[repr(C)]
struct Emulator {
    target: *const c_char,
    oldest_version: c_int,
    version: c_int,
}

/// # Safety
/// `arguments` holds `count` C strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn qemu_plugin_install(
    id: u64,
    emulator: &Emulator,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: the caller's promise.
    let argument = |index| unsafe { CStr::from_ptr(*arguments.add(index)) }.to_string_lossy();
    if emulator.version != qemu_plugin_version {
        eprintln!("the meter needs QEMU 10.0");
        return 1;
    }
    (0..count as usize)
        .find_map(|it| Some(argument(it).strip_prefix("into=")?.into()))
        .into_iter()
        .for_each(crate::count_into);
    // SAFETY: the id is this plug-in's.
    unsafe {
        qemu_plugin_register_vcpu_init_cb(id, crate::internals::tell_cpus_apart);
        qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    }
    0
}

extern "C" fn translated(_id: u64, block: Block) {
    crate::instrument(&block);
}

/// Straight-line code that QEMU has just translated. Its handles hold for as long as this lives.
#[repr(transparent)]
pub struct Block(Handle);

pub struct Instruction<'a>(Handle, PhantomData<&'a Block>);

impl Block {
    pub fn instructions(&self) -> Vec<Instruction<'_>> {
        // SAFETY: the handle holds, and each index is below its count.
        unsafe {
            let at = |index| Instruction(qemu_plugin_tb_get_insn(self.0, index), PhantomData);
            (0..qemu_plugin_tb_n_insns(self.0)).map(at).collect()
        }
    }

    /// The callback may ask for [`instruction_pointer`].
    pub fn on_run(&self, run: OnRun, word: usize) {
        // SAFETY: the handle holds.
        unsafe { qemu_plugin_register_vcpu_tb_exec_cb(self.0, run, READS_REGISTERS, word) }
    }
}

impl Instruction<'_> {
    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; 15];
        // SAFETY: the handle holds, and QEMU writes no more than the room.
        let length = unsafe { qemu_plugin_insn_data(self.0, bytes.as_mut_ptr(), bytes.len()) };
        bytes.truncate(length);
        bytes
    }

    /// Virtual, as of its translation. Another process may run the same block at another address.
    pub fn address(&self) -> u64 {
        // SAFETY: the handle holds.
        unsafe { qemu_plugin_insn_vaddr(self.0) }
    }

    /// Where it is in the emulator's own memory, which no two instructions share.
    pub fn identity(&self) -> usize {
        // SAFETY: the handle holds.
        unsafe { qemu_plugin_insn_haddr(self.0) }
    }

    pub fn on_run(&self, run: OnRun, word: usize) {
        // SAFETY: the handle holds.
        unsafe { qemu_plugin_register_vcpu_insn_exec_cb(self.0, run, NO_REGISTERS, word) }
    }

    pub fn on_store(&self, store: OnAccess) {
        // SAFETY: the handle holds.
        unsafe { qemu_plugin_register_vcpu_mem_cb(self.0, store, NO_REGISTERS, STORES, 0) }
    }

    pub fn count_runs(&self, counter: Counter) {
        // SAFETY: the handle holds, and a counter is never freed.
        unsafe { qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(self.0, ADD, counter, 1) }
    }

    pub fn add_for_each_store(&self, counter: Counter, amount: i64) {
        let amount = amount as u64;
        // SAFETY: the handle holds, and a counter is never freed.
        unsafe {
            qemu_plugin_register_vcpu_mem_inline_per_vcpu(self.0, STORES, ADD, counter, amount)
        }
    }
}

/// The access that a callback is told of.
#[repr(transparent)]
pub struct Access(u32);

impl Access {
    /// The access's physical address, if it went to a device.
    pub fn device_register(&self, address: u64) -> Option<u64> {
        // SAFETY: only a callback has an `Access`, and the answer holds until it returns.
        unsafe {
            let target = qemu_plugin_get_hwaddr(self.0, address);
            let is_device = !target.is_null() && qemu_plugin_hwaddr_is_io(target);
            is_device.then(|| qemu_plugin_hwaddr_phys_addr(target))
        }
    }
}

impl Counter {
    pub fn many(count: usize) -> impl Iterator<Item = Self> {
        // SAFETY: it only allocates.
        let board = unsafe { qemu_plugin_scoreboard_new(count * size_of::<u64>()) };
        (0..count).map(move |index| Self { board, offset: index * size_of::<u64>() })
    }

    /// Returns its count for the CPU, and clears it.
    pub fn take(self, cpu: Cpu) -> i64 {
        // SAFETY: the counter lies in its board, and QEMU checks the CPU.
        unsafe {
            let count = qemu_plugin_u64_get(self, cpu);
            qemu_plugin_u64_set(self, cpu, 0);
            count as i64
        }
    }
}

pub fn cpus() -> Cpu {
    // SAFETY: it only reads a number.
    unsafe { qemu_plugin_num_vcpus() as Cpu }
}

/// Of the CPU whose callback this is.
pub fn instruction_pointer() -> u64 {
    static HANDLE: OnceLock<usize> = OnceLock::new();
    thread_local!(static VALUE: *mut Array<u8> = g_byte_array_new());
    // SAFETY: QEMU returns an array of descriptors with names, which is never freed.
    let find = || unsafe {
        let all = &*qemu_plugin_get_registers();
        let all = std::slice::from_raw_parts(all.data, all.length as usize);
        all.iter().find(|it| CStr::from_ptr(it.name) == c"rip").expect("the CPU is x86-64").handle
    };
    // SAFETY: the array is this thread's, and holds eight bytes when it is read.
    VALUE.with(|&value| unsafe {
        g_byte_array_set_size(value, 0);
        assert_eq!(qemu_plugin_read_register(*HANDLE.get_or_init(find), value), 8);
        (*value).data.cast::<u64>().read_unaligned()
    })
}
