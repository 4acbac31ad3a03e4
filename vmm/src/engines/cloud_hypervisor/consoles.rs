//! The consoles on cloud-hypervisor's command line, and who serves each.

use std::io::{self, IsTerminal};

use anyhow::Context;

use super::vm_files::VmFiles;
use crate::config::{Flag, KeyValues, SerialMode, TenantSpec, flag};
use crate::tenant::console::{Outlet, terminal};

const DEBUG_CONSOLE: Flag = Flag("--debug-console");

pub fn virtio_console(spec: &TenantSpec) -> Option<KeyValues> {
    // A virtio console would compete with the serial port for the terminal.
    let is_quiet = spec.serial_mode() == Ok(SerialMode::Tty) && !spec.is_standing_in();
    spec.console.clone().or(is_quiet.then(|| KeyValues::word("off")))
}

/// A virtio console on the terminal is cloud-hypervisor's default.
fn has_virtio_console_on_tty(spec: &TenantSpec) -> bool {
    virtio_console(spec).is_none_or(|mode| mode.has("tty"))
}

/// A virtio console on a terminal needs that to be cloud-hypervisor's controlling terminal.
pub fn needs_our_session(spec: &TenantSpec) -> bool {
    let may_be_tty = !spec.boots_a_guest() || has_virtio_console_on_tty(spec);
    may_be_tty && io::stdout().is_terminal() && terminal::may_use_input()
}

/// False if a fleet engine or another console needs cloud-hypervisor's standard input and output.
fn can_take_serial(spec: &TenantSpec) -> bool {
    let has_keyboard = io::stdin().is_terminal() && terminal::may_use_input();
    let is_needed = has_virtio_console_on_tty(spec) && has_keyboard
        || spec.engine_flags.values(DEBUG_CONSOLE.0).any(|mode| mode.has("tty"));
    !spec.is_standing_in() && !is_needed
}

/// Whether what the guest prints on its serial port passes through ringfence.
pub fn is_serial_heard(spec: &TenantSpec) -> bool {
    match spec.serial_mode() {
        Ok(SerialMode::File(_)) => true,
        Ok(SerialMode::Null) => !spec.is_standing_in(),
        Ok(SerialMode::Off) | Err(_) => false,
        Ok(_) => can_take_serial(spec),
    }
}

/// If ringfence can serve the serial port, this puts the port on cloud-hypervisor's standard input
/// and output, and returns the operator's mode.
pub fn take_serial(vm: &mut TenantSpec) -> anyhow::Result<Option<SerialMode>> {
    if !can_take_serial(vm) {
        return Ok(None);
    }
    let mode = vm.serial_mode().context(flag::SERIAL)?;
    if mode == SerialMode::Off {
        return Ok(None);
    }
    if vm.boots_a_guest() {
        vm.console = virtio_console(vm).or(Some(KeyValues::word("tty")));
        vm.serial = Some(KeyValues::word("tty"));
    }
    Ok(Some(mode))
}

/// Gives pipes to a virtio console that has lost its terminal, and to a serial port that nobody would hear.
pub fn pipe_the_rest(
    vm: &mut TenantSpec,
    is_serial_taken: bool,
    files: &VmFiles,
) -> anyhow::Result<()> {
    if !vm.boots_a_guest() {
        return Ok(());
    }
    if is_serial_taken && has_virtio_console_on_tty(vm) {
        let pipe = files.add_log("".as_ref(), Outlet::Tty, false)?;
        vm.console =
            Some(virtio_console(vm).unwrap_or_default().without(&["tty"]).with("file", &pipe));
    }
    if !vm.is_standing_in() && vm.serial_mode() == Ok(SerialMode::Null) {
        let pipe = files.add_log("".as_ref(), Outlet::Nowhere, true)?;
        vm.serial = Some(KeyValues::default().with("file", &pipe));
    }
    Ok(())
}

/// Each flag that names a console's file, with that file.
pub fn logs(spec: &TenantSpec) -> Vec<(Flag, String)> {
    let own = [(flag::SERIAL, &spec.serial), (flag::CONSOLE, &spec.console)];
    let own = own.into_iter().filter_map(|(flag, mode)| Some((flag, mode.as_ref()?)));
    let debug = spec.engine_flags.values(DEBUG_CONSOLE.0).map(|mode| (DEBUG_CONSOLE, mode));
    own.chain(debug).filter_map(|(flag, mode)| Some((flag, mode.text("file")?.into()))).collect()
}

/// Puts a pipe in the place of the file of the console that this flag describes.
pub fn replace_log(vm: &mut TenantSpec, console: Flag, pipe: &str) {
    let replaced = |mode: KeyValues| mode.with("file", pipe);
    match console {
        flag::SERIAL => vm.serial = vm.serial.take().map(replaced),
        flag::CONSOLE => vm.console = vm.console.take().map(replaced),
        _ => vm
            .engine_flags
            .change_values(|flag, it| if flag == console.0 { replaced(it) } else { it }),
    }
}

#[test]
fn each_console_gets_a_pipe_for_its_file() {
    let flags = ["--debug-console=file=c,iobase=0xe9", "--serial", "file=\"a,b\"", "--console=tty"];
    let mut vm = TenantSpec { engine_flags: flags.into_iter().collect(), ..Default::default() };
    vm.adopt_engine_flags().unwrap();
    for (number, (flag, _)) in logs(&vm).into_iter().enumerate() {
        replace_log(&mut vm, flag, &number.to_string());
    }
    assert_eq!(vm.serial.unwrap().to_string(), "file=0");
    assert_eq!(vm.engine_flags.words(), ["--debug-console=iobase=0xe9,file=1"]);
}
