//! The serial port, and the terminal that feeds it.

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex};
use ringfence_backend::pci::new_eventfd;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use super::output::Output;
use super::place;
use crate::embedded::bus::{BusDevice, Claim};
use crate::embedded::config::SerialConfig;
use crate::embedded::layout;
use crate::embedded::vm::Vm;

const INTERRUPT_ID: u8 = 2;
const NO_INTERRUPT: u8 = 1;
const DATA_INTERRUPT: u8 = 4;
const DATA_INTERRUPT_ENABLED: u8 = 1;
const FIFO_SIZE: usize = 64;

type Uart = Serial<Line, NoEvents, Output>;

pub struct Console {
    port: Arc<Port>,
    output: Output,
    /// The terminal's settings before it was made raw.
    cooked: Option<Termios>,
}

#[derive(Default)]
struct Port {
    /// New at each boot.
    uart: Mutex<Option<Uart>>,
    accessed: Condvar,
}

struct Line(EventFd);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

impl Console {
    pub fn open(config: &SerialConfig, own_files: &[PathBuf]) -> anyhow::Result<Self> {
        let output = Output::open(config, own_files)?;
        let mut console = Self { port: Arc::default(), output, cooked: None };
        if let SerialConfig::Tty = config {
            console.cooked = tcgetattr(io::stdin()).ok();
            if let Some(mut raw) = console.cooked.clone() {
                raw.make_raw();
                tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
            }
            let port = console.port.clone();
            thread::Builder::new().name("console".into()).spawn(move || port.feed(io::stdin()))?;
        }
        Ok(console)
    }

    pub fn install(&self, vm: &Vm) -> anyhow::Result<Claim> {
        let line = new_eventfd()?;
        vm.hypervisor.watch(&line, None, layout::SERIAL_IRQ)?;
        *self.port.uart.lock() = Some(Serial::new(Line(line), self.output.clone()));
        place(&vm.ports, layout::SERIAL_PORTS, self.port.clone())
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if let Some(cooked) = &self.cooked {
            // The call fails only if the terminal is gone.
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, cooked);
        }
    }
}

impl Port {
    /// Passes input on as fast as the guest takes it.
    fn feed(&self, mut input: impl Read) {
        let mut buffer = [0; 64];
        while let Ok(length @ 1..) = input.read(&mut buffer) {
            let (mut rest, mut uart) = (&buffer[..length], self.uart.lock());
            while !rest.is_empty() {
                match uart.as_mut().map(|uart| uart.enqueue_raw_bytes(rest)) {
                    Some(Ok(taken @ 1..)) => rest = &rest[taken..],
                    _ => self.accessed.wait(&mut uart),
                }
            }
        }
    }
}

/// `vm-superio` drops the interrupt at the first byte that is read, and a real UART at the last.
/// Linux takes 256 bytes at a time, and would never come back for the rest.
fn read_register(uart: &mut Uart, offset: u8) -> u8 {
    let value = uart.read(offset);
    let hides_data = offset == INTERRUPT_ID
        && value & NO_INTERRUPT != 0
        && uart.fifo_capacity() < FIFO_SIZE
        && uart.state().interrupt_enable & DATA_INTERRUPT_ENABLED != 0;
    if hides_data { value & !NO_INTERRUPT | DATA_INTERRUPT } else { value }
}

impl BusDevice for Port {
    fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(uart) = &mut *self.uart.lock() {
            data.fill_with(|| read_register(uart, offset as u8));
        }
        self.accessed.notify_one();
    }

    fn write(&self, offset: u64, data: &[u8]) {
        if let Some(uart) = &mut *self.uart.lock() {
            // Only raising an interrupt can fail, and then one is pending already.
            data.iter().for_each(|byte| drop(uart.write(offset as u8, *byte)));
        }
    }
}

#[test]
fn the_interrupt_stays_pending_until_the_last_byte_is_read() {
    let mut uart = Serial::new(Line(new_eventfd().unwrap()), Output::Null);
    uart.write(1, DATA_INTERRUPT_ENABLED).unwrap();
    uart.enqueue_raw_bytes(b"ab").unwrap();
    let mut read_a_byte =
        || [0, INTERRUPT_ID].map(|offset| read_register(&mut uart, offset) & 0x7f);
    assert_eq!(read_a_byte(), [b'a', 0x40 | DATA_INTERRUPT]);
    assert_eq!(read_a_byte(), [b'b', 0x40 | NO_INTERRUPT]);
}
