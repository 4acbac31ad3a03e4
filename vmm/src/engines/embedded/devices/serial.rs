//! The serial port.

use std::io;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use parking_lot::{Condvar, Mutex};
use ringfence_backend::pci::new_eventfd;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use super::place;
use crate::engines::embedded::bus::{BusDevice, Claim};
use crate::engines::embedded::layout;
use crate::engines::embedded::vm::Vm;
use crate::tenant::console::Console;

const INTERRUPT_ID: u8 = 2;
const NO_INTERRUPT: u8 = 1;
const DATA_INTERRUPT: u8 = 4;
const DATA_INTERRUPT_ENABLED: u8 = 1;
const FIFO_SIZE: usize = 64;

type Uart = Serial<Line, NoEvents, Output>;

pub struct SerialPort {
    console: Arc<Console>,
    /// New at each boot.
    uart: Mutex<Option<Uart>>,
    /// The interrupt of a port that awaits its saved state. Keys wait too, because that state would replace them.
    awaiting: Mutex<Option<Line>>,
    accessed: Condvar,
}

#[derive(Deserialize, Serialize)]
pub struct UartState(#[serde(with = "Registers")] SerialState);

#[derive(Deserialize, Serialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

struct Output(Arc<Console>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.print(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Line(EventFd);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

impl SerialPort {
    pub fn new(console: &Arc<Console>) -> io::Result<Arc<Self>> {
        let port = Arc::new(Self {
            console: console.clone(),
            uart: None.into(),
            awaiting: None.into(),
            accessed: Condvar::new(),
        });
        let fed = port.clone();
        console.connect_keyboard(move |keys| fed.feed(keys)).map(|()| port)
    }

    pub fn install(self: &Arc<Self>, vm: &Vm, fresh: bool) -> anyhow::Result<Claim> {
        let line = new_eventfd()?;
        vm.hypervisor.watch(&line, None, layout::SERIAL_IRQ)?;
        self.connect(Line(line), fresh);
        place(&vm.ports, layout::SERIAL_PORTS, self.clone())
    }

    fn connect(&self, line: Line, fresh: bool) {
        match fresh {
            true => *self.uart.lock() = Some(Serial::new(line, Output(self.console.clone()))),
            false => *self.awaiting.lock() = Some(line),
        }
    }

    pub fn save(&self) -> Option<UartState> {
        Some(UartState(self.uart.lock().as_ref()?.state()))
    }

    pub fn load(&self, UartState(state): UartState) -> anyhow::Result<()> {
        let line = self.awaiting.lock().take().context("the port is not installed")?;
        let loaded = Serial::from_state(&state, line, NoEvents, Output(self.console.clone()));
        *self.uart.lock() =
            Some(loaded.map_err(|error| anyhow!("the serial port refuses its state: {error:?}"))?);
        self.accessed.notify_one();
        Ok(())
    }

    /// Passes input on as fast as the guest takes it.
    fn feed(&self, mut keys: &[u8]) {
        let mut uart = self.uart.lock();
        while !keys.is_empty() {
            match uart.as_mut().map(|uart| uart.enqueue_raw_bytes(keys)) {
                Some(Ok(taken @ 1..)) => keys = &keys[taken..],
                _ => self.accessed.wait(&mut uart),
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

impl BusDevice for SerialPort {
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
    let mut uart = Serial::new(Line(new_eventfd().unwrap()), Output(Arc::default()));
    uart.write(1, DATA_INTERRUPT_ENABLED).unwrap();
    uart.enqueue_raw_bytes(b"ab").unwrap();
    let mut read_a_byte =
        || [0, INTERRUPT_ID].map(|offset| read_register(&mut uart, offset) & 0x7f);
    assert_eq!(read_a_byte(), [b'a', 0x40 | DATA_INTERRUPT]);
    assert_eq!(read_a_byte(), [b'b', 0x40 | NO_INTERRUPT]);
}

#[test]
fn keys_that_come_ahead_of_a_saved_state_follow_those_in_it() {
    let port = SerialPort::new(&Arc::default()).unwrap();
    port.connect(Line(new_eventfd().unwrap()), false);
    assert!(port.save().is_none(), "nothing could take a key");
    std::thread::scope(|scope| {
        scope.spawn(|| port.feed(b"b"));
        port.load(UartState(SerialState { in_buffer: b"a".into(), ..Default::default() })).unwrap();
    });
    assert_eq!(port.save().unwrap().0.in_buffer, b"ab");
}
