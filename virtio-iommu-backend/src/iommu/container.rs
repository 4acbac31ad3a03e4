//! One host address space, and the account of what it holds and pins.

use ringfence_policies::PAGE_SIZE;
use vm_memory::VolatileSlice;

use super::Refusal;
use super::ledger::Ledger;
use super::mapping::Mapping;
use super::page_tables::PageTables;
use super::spare;
use crate::host_iommu::{Access, HostIommu, HostLimits};
use crate::ram::{self, GuestRam};
use crate::written;

/// With fewer page tables left, a map on credit could fail.
const TABLES_FOR_CREDIT: u64 = 256;

/// Host mappings, and the bytes that they pin.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub mappings: u64,
    pub bytes: u64,
}

impl Load {
    pub fn of(mappings: &[Mapping], ram: &GuestRam) -> Self {
        let mut load = Self::default();
        for mapping in mappings {
            match mapping.is_one_piece {
                true => load.add(mapping.last - mapping.first + 1),
                false => load.add_pieces(mapping, ram),
            }
        }
        load
    }

    #[inline(never)]
    fn add_pieces(&mut self, mapping: &Mapping, ram: &GuestRam) {
        mapping.pieces(ram).for_each(|piece| self.add(piece.end - piece.start));
    }

    fn add(&mut self, bytes: u64) {
        self.mappings += 1;
        self.bytes += bytes;
    }
}

pub struct Container {
    host: Box<dyn HostIommu>,
    /// The host's, at hand for each map.
    limits: HostLimits,
    load: Load,
    /// Whether the host was asked for a mapping since it last was found empty.
    is_used: bool,
    pub tables: PageTables,
    /// While this holds, it takes no mapping.
    pub is_sealed: bool,
}

impl Container {
    pub fn new(host: Box<dyn HostIommu>) -> Self {
        Self {
            limits: host.limits().clone(),
            host,
            load: Load::default(),
            is_used: false,
            tables: PageTables::default(),
            is_sealed: false,
        }
    }

    pub fn host_name(&self) -> &'static str {
        self.host.name()
    }

    pub fn limits(&self) -> &HostLimits {
        &self.limits
    }

    pub fn mappings(&self) -> u64 {
        self.load.mappings
    }

    /// Pages that the container could still map, one by one.
    pub fn pages_left(&self, ledger: &Ledger) -> u64 {
        if self.tables.left(ledger.table_limit, ledger.allocator_strays) < TABLES_FOR_CREDIT {
            return 0;
        }
        self.mappings_left().min(ledger.space_limit.saturating_sub(self.load.bytes) / PAGE_SIZE)
    }

    fn mappings_left(&self) -> u64 {
        u64::from(self.limits().max_mappings).saturating_sub(self.load.mappings)
    }

    #[inline(always)]
    fn check_room(&self, wanted: Load, ledger: &Ledger) -> Result<(), Refusal> {
        if self.is_sealed {
            return Err(Refusal::Unsupported("the device is quarantined"));
        }
        if wanted.mappings > self.mappings_left().saturating_sub(ledger.credit) {
            return Err(Refusal::MappingLimit(self.limits().max_mappings));
        }
        let more = ledger.credit * PAGE_SIZE + wanted.bytes;
        if self.load.bytes + more > ledger.space_limit {
            return Err(Refusal::SpaceLimit(ledger.space_limit));
        }
        ledger.check_pinned(wanted.bytes, ledger.pin_limit)
    }

    #[inline(always)]
    fn pin(
        &mut self,
        address: u64,
        memory: VolatileSlice,
        access: Access,
        may_stray: bool,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        let last = address + (memory.len() as u64 - 1);
        self.tables.admit(address, last, ledger.table_limit, may_stray)?;
        if !access.write {
            ram::make_own(&memory);
        }
        ledger.counters.map_ioctls += 1;
        self.is_used = true;
        self.host.map(address, memory, access).map_err(Refusal::Host)?;
        self.load.add(memory.len() as u64);
        ledger.pinned += memory.len() as u64;
        Ok(())
    }

    /// Maps a buffer whose [sole piece](Mapping::sole_piece) is this memory.
    #[inline(always)]
    pub fn map_buffer(
        &mut self,
        mapping: &Mapping,
        memory: VolatileSlice,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        self.check_room(Load { mappings: 1, bytes: memory.len() as u64 }, ledger)?;
        written::note(mapping.phys, if mapping.access.write { memory.len() as u64 } else { 0 });
        self.pin(mapping.first, memory, mapping.access, mapping.may_stray, ledger)
    }

    /// Maps all of it or nothing, unless the error is [`Refusal::Halted`].
    pub fn map(
        &mut self,
        mapping: &Mapping,
        ram: &GuestRam,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        if let Some(memory) = mapping.sole_piece(ram).filter(|_| !mapping.is_wholesale) {
            return self.map_buffer(mapping, memory, ledger);
        }
        self.check_room(Load::of(&[*mapping], ram), ledger)?;
        let mut made = Load::default();
        for piece in mapping.pieces(ram) {
            // The first check is for all of it. Others may take memory while we pin.
            let end = if made.mappings == 0 { mapping.target().end } else { piece.end };
            let spare = ledger.spare_memory.as_ref().filter(|_| mapping.is_wholesale);
            let has_room = spare::check_room(spare, ram, piece.start..end);
            let size = piece.end - piece.start;
            let address = mapping.first + (piece.start - mapping.phys);
            written::note(piece.start, size);
            let result = ram::slice(ram, piece.start, size as usize)
                .ok_or_else(|| Refusal::Host(std::io::Error::other("the memory is no longer RAM")))
                .and_then(|memory| {
                    has_room?;
                    self.pin(address, memory, mapping.access, mapping.may_stray, ledger)
                });
            if let Err(refusal) = result {
                self.unmap(mapping.first, mapping.last, made, ledger)?;
                return Err(refusal);
            }
            made.add(size);
        }
        Ok(())
    }

    /// Makes one host mapping, of our own memory.
    pub fn map_piece(
        &mut self,
        address: u64,
        memory: VolatileSlice,
        access: Access,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        self.check_room(Load { mappings: 1, bytes: memory.len() as u64 }, ledger)?;
        self.pin(address, memory, access, false, ledger)
    }

    /// One ioctl for a range that holds exactly `load`. Every error is [`Refusal::Halted`].
    pub fn unmap(
        &mut self,
        first: u64,
        last: u64,
        load: Load,
        ledger: &mut Ledger,
    ) -> Result<(), Refusal> {
        if load.mappings == 0 {
            return Ok(());
        }
        ledger.counters.unmap_ioctls += 1;
        match self.host.unmap(first, last - first + 1) {
            Ok(bytes) if bytes == load.bytes => {
                self.forget(load, ledger);
                Ok(())
            }
            Ok(bytes) => {
                Err(Refusal::Halted(format!("the host unmapped {bytes} bytes, not {}", load.bytes)))
            }
            Err(error) => Err(Refusal::Halted(format!("the host refused an unmap: {error}"))),
        }
    }

    /// Does not rely on the account, which a failed unmap leaves in doubt.
    pub fn clear(&mut self, ledger: &mut Ledger) -> Result<(), Refusal> {
        if !self.is_used {
            return Ok(());
        }
        ledger.counters.unmap_ioctls += 1;
        self.host.clear().map_err(|error| {
            Refusal::Halted(format!("the host refused to unmap everything: {error}"))
        })?;
        self.is_used = false;
        self.forget(self.load, ledger);
        Ok(())
    }

    /// Empties it of what another process may have mapped while that had the devices.
    pub fn clear_of_strangers(&mut self, ledger: &mut Ledger) -> Result<(), Refusal> {
        self.is_used = true;
        self.clear(ledger)
    }

    /// The kernel frees whatever a failed unmap has left in it.
    pub fn close(self, ledger: &mut Ledger) {
        ledger.pinned -= self.load.bytes;
    }

    fn forget(&mut self, load: Load, ledger: &mut Ledger) {
        self.load.mappings -= load.mappings;
        self.load.bytes -= load.bytes;
        ledger.pinned -= load.bytes;
    }
}
