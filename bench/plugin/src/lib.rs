//! Counts each instruction that the lab's CPUs execute, each byte that a string instruction stores,
//! and each write to a device. QEMU must run with `-icount`, and so all CPUs in one thread.
//! Without `into=FOLDER` it counts nothing, and only lets guests survive under `-icount`.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

mod internals;
mod markers;
mod qemu;
mod tally;
mod turns;

use qemu::{Access, Block, Cpu, Instruction};
use tally::{Tally, UNCOUNTED_CPU};

const VMRUN: [u8; 3] = [0x0f, 0x01, 0xd8];
const HLT: [u8; 1] = [0xf4];
const PAUSE: [u8; 2] = [0xf3, 0x90];
const MOVABS_RAX: [u8; 2] = [0x48, 0xb8];

static TALLY: OnceLock<Mutex<Tally>> = OnceLock::new();
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
/// Host and guest run the same kernel at the same addresses, so only `vmrun` tells them apart.
static IS_IN_GUEST: [AtomicBool; 8] = [const { AtomicBool::new(false) }; 8];
/// The identity of the host's instruction to which a guest exits.
static AFTER_VMRUN: AtomicUsize = AtomicUsize::new(usize::MAX);

fn count_into(folder: PathBuf) {
    TALLY.get_or_init(|| Mutex::new(Tally::new(folder)));
}

fn tally() -> MutexGuard<'static, Tally> {
    TALLY.get().unwrap().lock()
}

extern "C" fn set_in_guest(cpu: Cpu, is_in_guest: usize) {
    IS_IN_GUEST[cpu as usize].store(is_in_guest != 0, Relaxed);
}

extern "C" fn start(_: Cpu, _: usize) {
    internals::stop_moderation();
    tally().take();
    IS_COUNTING.store(true, Relaxed);
}

extern "C" fn end(_: Cpu, _: usize) {
    if IS_COUNTING.swap(false, Relaxed) {
        tally().save().expect("the meter cannot save its counts");
    }
}

fn is_counted(cpu: Cpu) -> bool {
    cpu != UNCOUNTED_CPU && IS_COUNTING.load(Relaxed)
}

/// The first instruction has a count of its own, because that of a function is its calls.
extern "C" fn count_block_of_process(cpu: Cpu, instructions: usize) {
    if is_counted(cpu) && instructions > 0 {
        let (mut tally, address) = (tally(), qemu::instruction_pointer());
        tally.add(cpu, ("process-instructions", address), 1);
        tally.add(cpu, ("process-instructions", address + 1), instructions as i64 - 1);
    }
}

extern "C" fn count_write_to_device(cpu: Cpu, access: Access, address: u64, _: usize) {
    if let Some(register) = is_counted(cpu).then(|| access.device_register(address)).flatten() {
        tally().add(cpu, ("device-writes", register), 1);
    }
}

/// Of `rep movs` and `rep stos`.
fn bytes_for_each_step(instruction: &[u8]) -> Option<i64> {
    match instruction {
        [0xf3, 0xa4 | 0xaa] => Some(1),
        [0xf3, 0xa5 | 0xab] => Some(4),
        [0xf3, 0x48, 0xa5 | 0xab] => Some(8),
        _ => None,
    }
}

fn is_store_of_32_bits(instruction: &[u8]) -> bool {
    matches!(instruction, [0x89, ..] | [0x40..=0x47, 0x89, ..])
}

fn count_each(instructions: &[Instruction], names: [&'static str; 2], has_symbols: bool) {
    let mut tally = tally();
    for instruction in instructions {
        let address = if has_symbols { instruction.address() } else { 0 };
        let runs = tally.counter((names[0], address));
        instruction.count_runs(runs);
        if let Some(bytes) = bytes_for_each_step(&instruction.bytes()) {
            // QEMU starts it anew after each step.
            instruction.add_for_each_store(runs, -1);
            instruction.add_for_each_store(tally.counter((names[1], address)), bytes);
        }
    }
}

/// Processes share the blocks of a library, so a block's address is known only when it runs.
fn count_in_process(block: &Block, instructions: &[Instruction]) {
    let mut plain = instructions.len();
    for instruction in instructions {
        if let Some(bytes) = bytes_for_each_step(&instruction.bytes()) {
            instruction.add_for_each_store(tally().counter(("process-bytes", 0)), bytes);
            plain -= 1;
        }
    }
    block.on_run(count_block_of_process, plain);
}

fn watch_for_a_marker(instruction: &Instruction) {
    match instruction.bytes().strip_prefix(&MOVABS_RAX) {
        Some(number) if number == markers::START.to_le_bytes() => instruction.on_run(start, 0),
        Some(number) if number == markers::END.to_le_bytes() => instruction.on_run(end, 0),
        _ => {}
    }
}

fn instrument(block: &Block) {
    let instructions = block.instructions();
    let (Some(first), Some(last)) = (instructions.first(), instructions.last()) else { return };
    if last.bytes() == VMRUN {
        internals::deliver_interrupts_once(last);
    }
    if TALLY.get().is_none() {
        return;
    }
    let is_after_exit = first.identity() == AFTER_VMRUN.load(Relaxed);
    if is_after_exit {
        first.on_run(set_in_guest, 0);
    }
    let is_guests = !is_after_exit && IS_IN_GUEST[internals::current_cpu() as usize].load(Relaxed);
    let is_kernels = first.address() >> 63 == 1;
    match (is_guests, is_kernels) {
        (true, _) => count_each(&instructions, ["guest-instructions", "guest-bytes"], is_kernels),
        (false, true) => count_each(&instructions, ["host-instructions", "host-bytes"], true),
        (false, false) => count_in_process(block, &instructions),
    }
    instructions.iter().filter(|_| !is_kernels).for_each(watch_for_a_marker);
    // QEMU lets only a block's last instruction reach a device, and translates again to make it so.
    if is_store_of_32_bits(&last.bytes()) {
        last.on_store(count_write_to_device);
    }
    if !is_guests && last.bytes() == VMRUN {
        AFTER_VMRUN.store(last.identity() + VMRUN.len(), Relaxed);
        last.on_run(set_in_guest, 1);
        last.on_run(turns::before_entry, 0);
    }
    match (is_guests, is_kernels) {
        (false, false) if last.bytes() == PAUSE => last.on_run(turns::before_pause, 0),
        (false, true) if last.bytes() == HLT => last.on_run(turns::before_halt, 0),
        _ => {}
    }
}
