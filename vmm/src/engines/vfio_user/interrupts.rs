//! An assigned device's interrupts, with what another VMM leaves undone.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringfence_backend::guest_warn;
use ringfence_backend::pci::{Irq, PciFunction, new_eventfd, signal};
use ringfence_backend::watch::Watch;
use vmm_sys_util::eventfd::EventFd;

/// cloud-hypervisor sends its whole table in blocks of this size. The first block is connected at once.
const BLOCK: u32 = 16;
const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// The guest's time to serve an interrupt on the pin, before it is raised again.
const PIN_PAUSE: Duration = Duration::from_micros(500);

/// INTx masks itself when it fires, and cloud-hypervisor unmasks it only when an access to a BAR traps.
fn connect_pin(function: &Arc<dyn PciFunction>, trigger: EventFd) -> io::Result<Watch> {
    let fired = new_eventfd()?;
    function.connect_irqs(Irq::Intx, 0, vec![fired.try_clone()?])?;
    let function = function.clone();
    Watch::start("intx", fired, move |has_fired| {
        if has_fired {
            signal(&trigger);
            return Some(PIN_PAUSE);
        }
        // Unmasking fails only once the device has another kind of interrupt.
        let _ = function.unmask_intx(None);
        None
    })
}

/// A VMM has KVM watch a vector's eventfd only while the guest has that vector unmasked, and KVM
/// takes a signal at once. The guest then gets one interrupt too many, which does no harm.
fn is_in_use(trigger: &EventFd) -> bool {
    signal(trigger);
    trigger.read().is_err()
}

/// Before Linux 5.11, KVM leaves the signal in the eventfd.
fn can_tell_use() -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    Vec::from_iter(release.split('.').map_while(|part| part.parse::<u32>().ok())) >= vec![5, 11]
}

/// The MSI-X vectors that the function signals, and those after them that the guest does not use yet.
#[derive(Default)]
struct Table {
    connected: u32,
    waiting: VecDeque<EventFd>,
    /// Whether the VMM has sent nothing but whole blocks so far, and so may be sending its whole table.
    came_in_blocks: bool,
}

impl Table {
    /// Fills a gap ahead of `start` with vectors that signal nobody.
    fn connect(
        &mut self,
        function: &dyn PciFunction,
        start: u32,
        triggers: Vec<EventFd>,
    ) -> io::Result<()> {
        let (first, end) = (start.min(self.connected), start + triggers.len() as u32);
        let passed = self.waiting.len().min(end.saturating_sub(self.connected) as usize);
        let mut passed = self.waiting.drain(..passed);
        let gap = (first..start).map(|_| passed.next().map_or_else(new_eventfd, Ok));
        let triggers = gap.chain(triggers.into_iter().map(Ok)).collect::<Result<_, _>>()?;
        self.connected = self.connected.max(end);
        function.connect_irqs(Irq::MsiX, first, triggers)
    }

    /// Returns whether there were any. The device keeps their interrupts pending until then.
    fn connect_those_in_use(&mut self, function: &dyn PciFunction) -> bool {
        let Some(last) = self.waiting.iter().rposition(is_in_use) else { return false };
        let end = self.connected + last as u32 + 1;
        let triggers =
            Vec::from_iter(self.waiting.iter().take(last + 1).flat_map(EventFd::try_clone));
        if let Err(error) = self.connect(function, end, Vec::new()) {
            guest_warn!("the host cannot give a device {end} MSI-X vectors: {error}");
        }
        // Not every device does keep them.
        triggers.iter().for_each(|trigger| _ = is_in_use(trigger));
        true
    }
}

pub struct Interrupts {
    function: Arc<dyn PciFunction>,
    table: Arc<Mutex<Table>>,
    /// The thread that watches the pin, or the vectors that wait.
    watch: Option<(Irq, Watch)>,
}

impl Interrupts {
    pub fn new(function: Arc<dyn PciFunction>) -> Self {
        Self { function, table: Arc::default(), watch: None }
    }

    /// VMMs send MSI-X vectors a few at a time, in any order, and some without an eventfd.
    pub fn connect(
        &mut self,
        irq: Irq,
        start: u32,
        count: u32,
        events: Vec<EventFd>,
    ) -> io::Result<()> {
        let end = start.checked_add(count).filter(|end| *end <= self.function.irq_count(irq));
        let mut given = events.into_iter();
        let triggers = (start..end.ok_or(io::ErrorKind::InvalidInput)?)
            .map(|_| given.next().map_or_else(new_eventfd, Ok));
        let mut triggers = triggers.collect::<Result<Vec<_>, _>>()?;
        self.watch.take_if(|(kind, _)| irq != Irq::MsiX || *kind != irq);
        match (irq, self.function.has_scarce_vectors()) {
            (Irq::MsiX, _) => return self.connect_vectors(start, triggers),
            (Irq::Intx, true) => {
                self.watch = Some((irq, connect_pin(&self.function, triggers.remove(0))?));
            }
            _ => self.function.connect_irqs(irq, start, triggers)?,
        }
        *self.table.lock() = Table::default();
        Ok(())
    }

    fn connect_vectors(&mut self, start: u32, triggers: Vec<EventFd>) -> io::Result<()> {
        let mut table = self.table.lock();
        let continues_the_table = start > 0
            && start.is_multiple_of(BLOCK)
            && start == table.connected + table.waiting.len() as u32
            && table.came_in_blocks;
        let is_whole_block = triggers.len() as u32 == BLOCK;
        table.came_in_blocks = is_whole_block && (start == 0 || continues_the_table);
        if !(continues_the_table && self.function.has_scarce_vectors() && can_tell_use()) {
            return table.connect(&*self.function, start, triggers);
        }
        table.waiting.extend(triggers);
        if self.watch.is_none() {
            let (function, table, mut pause) =
                (self.function.clone(), self.table.clone(), SHORTEST_PAUSE);
            let look = move |_| {
                let has_found = table.lock().connect_those_in_use(&*function);
                pause = if has_found { SHORTEST_PAUSE } else { (2 * pause).min(LONGEST_PAUSE) };
                Some(pause)
            };
            self.watch = Some((Irq::MsiX, Watch::start("vectors", new_eventfd()?, look)?));
        }
        Ok(())
    }

    pub fn disconnect(&mut self, irq: Irq) {
        self.watch.take_if(|(kind, _)| *kind == irq);
        if irq == Irq::MsiX {
            *self.table.lock() = Table::default();
        }
        self.function.disconnect_irqs(irq);
    }
}
