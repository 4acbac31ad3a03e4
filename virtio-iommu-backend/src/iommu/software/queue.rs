//! One queue's registers, as the guest sees them and as the NIC gets them.

use std::time::{Duration, Instant};

use ringfence_policies::nic::{self, Descriptor, Enabler, Format, Place, Ring};

use super::loans::{Lender, Return};
use super::posted::Posted;
use super::reason::{Reason, Rejected};
use super::ring::{MAX_LENGTH, ShadowRing};
use crate::trapped::Trap;

/// A NIC finishes its packet before it stops. One that does not is left to the IOMMU.
const STOP_PATIENCE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Working,
    /// After a rejection. Doorbells are ignored until the driver sets the queue up again.
    Stalled,
    /// The same, and its enabler stays off until then, whatever the guest has set it to.
    TurnedOff {
        guest_wants_it_on: bool,
    },
}

pub struct Queue {
    pub facts: &'static nic::Queue,
    pub state: State,
    shadow_address: u64,
    /// What the guest wrote: a ring's base, length and tail, or the descriptor of a ring of one.
    written: Descriptor,
    ring: Option<ShadowRing>,
    transfer: Option<(Posted, Format)>,
}

const BASE: usize = 0;
const LENGTH: usize = 1;
const TAIL: usize = 2;

impl Queue {
    pub fn new(facts: &'static nic::Queue, shadow_address: u64) -> Self {
        let (state, written) = (State::Working, Descriptor::default());
        Self { facts, state, shadow_address, written, ring: None, transfer: None }
    }

    /// Whatever a driver did before the trap was there, the NIC then has no ring but its shadow.
    pub fn take_over(&self, trap: &Trap) {
        let Place::Ring(ring) = self.facts.place else { return };
        // The NIC is asleep, and loses its rings when it wakes.
        if trap.read(ring.base) == u32::MAX {
            return;
        }
        if let Some(Enabler { register, bit }) = self.facts.enablers[0] {
            trap.write(register, trap.read(register) & !bit);
        }
        self.aim_at_shadow(ring, trap);
    }

    pub fn has_register(&self, offset: u32, size: usize) -> bool {
        match self.facts.place {
            Place::Ring(Ring { base, length, head, tail }) => {
                size == 4 && [tail, base, base + 4, length, head].contains(&offset)
            }
            Place::Registers { first, doorbell } => {
                (first..=doorbell).contains(&offset) && offset.is_multiple_of(8)
            }
        }
    }

    /// `None` if the NIC's own value is the one to show.
    pub fn read(&self, offset: u32) -> Option<u64> {
        match self.facts.place {
            Place::Ring(ring) if offset == ring.base => Some(self.written[BASE]),
            Place::Ring(ring) if offset == ring.base + 4 => Some(self.written[BASE] >> 32),
            Place::Ring(ring) if offset == ring.length => Some(self.written[LENGTH]),
            Place::Ring(ring) if offset == ring.tail => Some(self.written[TAIL]),
            Place::Registers { first, doorbell } if offset != doorbell => {
                Some(self.written[(offset - first) as usize / 8])
            }
            _ => None,
        }
    }

    /// The format in which the NIC has descriptors, if it has a ring.
    pub fn format_in_use(&self) -> Option<&Format> {
        self.ring.as_ref().map(|ring| &ring.format)
    }

    pub fn is_running(&self, read: impl Fn(u32) -> u32) -> bool {
        self.facts.enablers.iter().flatten().all(|on| read(on.register) & on.bit != 0)
    }

    pub fn write(
        &mut self,
        offset: u32,
        value: u64,
        format: impl FnOnce() -> Result<Format, &'static str>,
        trap: &Trap,
        lender: &mut Lender,
    ) -> Result<(), Rejected> {
        let format = || format().map_err(Reason::Malformed);
        match self.facts.place {
            Place::Ring(ring) if offset == ring.tail => {
                self.written[TAIL] = value;
                let result = self.advance(ring, format, trap, lender);
                self.state = if result.is_err() { State::Stalled } else { self.state };
                result
            }
            Place::Ring(ring) => self.set_up(ring, offset, value, trap, lender),
            Place::Registers { first, doorbell } => {
                self.written[(offset - first) as usize / 8] = value;
                if offset != doorbell {
                    return Ok(());
                }
                self.start(first, format().map_err(|reason| reason.at(offset))?, trap, lender)
            }
        }
    }

    fn set_up(
        &mut self,
        ring: Ring,
        offset: u32,
        value: u64,
        trap: &Trap,
        lender: &mut Lender,
    ) -> Result<(), Rejected> {
        if self.ring.is_some() && self.is_running(|offset| trap.read(offset)) {
            return Err(Reason::RingIsLive.at(offset));
        }
        if offset == ring.head && value != 0 {
            return Err(Reason::Malformed("a ring has to start at its first slot").at(offset));
        }
        self.close(trap, lender, Return::Unused);
        let base = self.written[BASE];
        match offset {
            _ if offset == ring.base => self.written[BASE] = base >> 32 << 32 | value,
            _ if offset == ring.base + 4 => self.written[BASE] = value << 32 | base & 0xffff_ffff,
            _ if offset == ring.length => self.written[LENGTH] = value,
            _ => {}
        }
        // A NIC takes these before its queue is turned on, which is before the first doorbell.
        self.aim_at_shadow(ring, trap);
        if let (State::TurnedOff { guest_wants_it_on: true }, Some(on)) =
            (self.state, self.facts.enablers[0])
        {
            trap.write(on.register, trap.read(on.register) | on.bit);
        }
        self.state = State::Working;
        Ok(())
    }

    /// The bit of this register that is held off, and the guest's own value of it.
    pub fn held_enabler(&mut self, register: u32) -> Option<(u32, &mut bool)> {
        let enabler = self.facts.enablers[0].filter(|enabler| enabler.register == register)?;
        match &mut self.state {
            State::TurnedOff { guest_wants_it_on } => Some((enabler.bit, guest_wants_it_on)),
            _ => None,
        }
    }

    fn aim_at_shadow(&self, ring: Ring, trap: &Trap) {
        let length = (self.written[LENGTH] as u32).min(MAX_LENGTH);
        let (low, high) = (self.shadow_address as u32, (self.shadow_address >> 32) as u32);
        let wanted = [(ring.base, low), (ring.base + 4, high), (ring.length, length)];
        for (register, value) in wanted.into_iter().chain([(ring.head, 0), (ring.tail, 0)]) {
            if trap.read(register) != value {
                trap.write(register, value);
            }
        }
    }

    fn advance(
        &mut self,
        registers: Ring,
        format: impl FnOnce() -> Result<Format, Reason>,
        trap: &Trap,
        lender: &mut Lender,
    ) -> Result<(), Rejected> {
        let [base, length, tail, _] = self.written;
        if self.state != State::Working || self.ring.is_none() && tail == 0 {
            return Ok(());
        }
        if self.ring.is_none() {
            // Before the shadow is mapped, so that a NIC in any state reads only checked slots.
            self.aim_at_shadow(registers, trap);
            let open =
                |format| ShadowRing::open(base, length as u32, format, self.shadow_address, lender);
            self.ring = Some(format().and_then(open).map_err(|reason| reason.at(base))?);
        }
        let Some(ring) = &mut self.ring else { return Ok(()) };
        let result = ring.post(tail as u32, lender);
        trap.ring_later(registers.tail, ring.tail());
        result
    }

    fn start(
        &mut self,
        first: u32,
        format: Format,
        trap: &Trap,
        lender: &mut Lender,
    ) -> Result<(), Rejected> {
        self.collect(trap, lender);
        if self.transfer.is_some() {
            return Err(Reason::Malformed("the last transfer has not ended").at(first));
        }
        let mut descriptor = self.written;
        self.transfer = Some((Posted::check(&mut descriptor, &format, lender)?, format));
        for (offset, word) in (first..).step_by(8).zip(&descriptor[..format.layout.words]) {
            trap.device.write_bar(0, offset.into(), &word.to_le_bytes());
        }
        Ok(())
    }

    pub fn has_descriptors(&self) -> bool {
        self.transfer.is_some() || self.ring.as_ref().is_some_and(|ring| !ring.is_empty())
    }

    /// Returns whether the NIC had completed anything.
    pub fn collect(&mut self, trap: &Trap, lender: &mut Lender) -> bool {
        let doorbell = self.facts.doorbell();
        let is_done =
            |(_, format): &mut (_, Format)| (format.layout.is_done)(trap.read(doorbell).into());
        if let Some((posted, _)) = self.transfer.take_if(is_done) {
            posted.end(lender, |_| Return::Used);
            return true;
        }
        self.ring.as_mut().is_some_and(|ring| ring.collect(lender))
    }

    /// Takes everything from the NIC if it has anything in these I/O addresses.
    pub fn revoke(
        &mut self,
        range: (u64, u64),
        trap: &Trap,
        lender: &mut Lender,
    ) -> Result<(), Rejected> {
        let in_ring = self.ring.as_ref().and_then(|ring| ring.in_use_within(range));
        let in_transfer =
            self.transfer.as_ref().and_then(|(posted, _)| posted.buffer_within(range));
        let Some(address) = in_ring.or(in_transfer) else { return Ok(()) };
        let was_running = self.is_running(|offset| trap.read(offset));
        self.stop(trap, lender);
        if was_running { Err(Reason::Revoked.at(address)) } else { Ok(()) }
    }

    pub fn stop(&mut self, trap: &Trap, lender: &mut Lender) {
        if let (Some(_), Some(Enabler { register, bit })) = (&self.ring, self.facts.enablers[0]) {
            let before = trap.read(register);
            trap.write(register, before & !bit);
            let start = Instant::now();
            while trap.read(register) & bit != 0 && start.elapsed() < STOP_PATIENCE {}
            self.state = State::TurnedOff { guest_wants_it_on: before & bit != 0 };
        }
        self.close(trap, lender, Return::Recalled);
    }

    /// For a queue that does not run.
    fn close(&mut self, trap: &Trap, lender: &mut Lender, outcome: Return) {
        if let (Some(ring), Place::Ring(registers)) = (self.ring.take(), self.facts.place) {
            self.aim_at_shadow(registers, trap);
            ring.close(lender, outcome);
        }
        if let Some((posted, _)) = self.transfer.take() {
            posted.end(lender, |_| Return::Recalled);
        }
    }

    /// After a reset of the NIC, which may be deaf to its registers for a while.
    pub fn forget(&mut self, lender: &mut Lender) {
        let old = std::mem::replace(self, Self::new(self.facts, self.shadow_address));
        old.ring.into_iter().for_each(|ring| ring.close(lender, Return::Unused));
        old.transfer.into_iter().for_each(|(posted, _)| posted.end(lender, |_| Return::Recalled));
    }
}
