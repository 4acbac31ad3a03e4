//! The edu device under `tests/edu-driver`: real DMA, to wherever a test aims it.

use crate::Guest;

pub const PAGE: u64 = 4096;
const CANARY: u64 = 0x5a5a_5a5a_5a5a_5a5a;

/// Linux's `enum dma_data_direction`.
#[derive(Clone, Copy, Debug)]
pub enum Direction {
    BothWays = 0,
    ToDevice = 1,
    FromDevice = 2,
}

/// Bits for the driver's `map_as`, with which it imitates others.
pub mod ways {
    pub const SKIPS_SYNC: u64 = 1;
    pub const IN_SOFTIRQ: u64 = 2;
    pub const AS_LIST: u64 = 4;
}

/// A mapped buffer.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub phys: u64,
    pub address: u64,
    pub size: u64,
    pub direction: Direction,
}

impl Buffer {
    pub fn part(&self, offset: u64, size: u64) -> Self {
        Self { phys: self.phys + offset, address: self.address + offset, size, ..*self }
    }

    /// Where a driver that miscounts from this buffer would aim, to hit `phys`.
    pub fn aim_at(&self, phys: u64) -> u64 {
        (self.address + phys).wrapping_sub(self.phys)
    }
}

#[derive(Clone)]
pub struct Edu<'a> {
    guest: &'a Guest,
    /// What goes in front of each command.
    prefix: String,
    pub host_address: String,
}

impl<'a> Edu<'a> {
    pub fn of(guest: &'a Guest, host_address: &str) -> Self {
        let file = format!("{}/command", guest.sysfs(host_address));
        guest.sh(&format!("until [ -e {file} ]; do sleep 0.1; done"));
        // A shell function, because each byte on the console is dear.
        let name = format!("e{}", host_address[8..].replace('.', ""));
        guest.sh(&format!("{name}() {{ $on echo $* >{file} && read r <{file}; echo $r; }}"));
        Self { guest, prefix: name, host_address: host_address.into() }
    }

    /// Another device, under the same driver.
    pub fn in_place_of_its_driver(guest: &'a Guest, host_address: &str) -> Self {
        Self::imitating(guest, host_address, "edu")
    }

    /// Bound anew, under the name of another driver, so that the frontend takes it for that one.
    pub fn imitating(guest: &'a Guest, host_address: &str, driver: &str) -> Self {
        guest.sh(&format!(
            "[ -e /sys/bus/pci/drivers/{driver} ] || echo {driver} >/sys/module/edu/parameters/alias"
        ));
        guest.bind(host_address, driver);
        Self::of(guest, host_address)
    }

    /// Under the name of a driver whose packets and receive buffers `bounce` copies.
    pub fn with_copies(guest: &'a Guest, host_address: &str) -> Self {
        Self::imitating(guest, host_address, "enic")
    }

    /// The same device, driven from one vCPU.
    pub fn on_cpu(&self, cpu: u32) -> Self {
        Self { prefix: format!("on='taskset -c {cpu}' {}", self.prefix), ..self.clone() }
    }

    /// For the guest's shell.
    pub fn line(&self, command: &str, arguments: &[u64]) -> String {
        let arguments: String = arguments.iter().map(|number| format!(" {number}")).collect();
        format!("{} {command}{arguments}", self.prefix)
    }

    /// `None` if the command failed.
    #[track_caller]
    pub fn try_run(&self, command: &str, arguments: &[u64]) -> Option<u64> {
        self.guest.sh(&self.line(command, arguments)).parse::<i64>().unwrap().try_into().ok()
    }

    #[track_caller]
    pub fn run(&self, command: &str, arguments: &[u64]) -> u64 {
        let result = self.try_run(command, arguments);
        result.unwrap_or_else(|| panic!("{command} {arguments:x?} failed"))
    }

    /// The physical address of adjacent new pages.
    pub fn alloc(&self, pages: u64) -> u64 {
        self.run("alloc", &[pages * PAGE])
    }

    #[track_caller]
    pub fn map(&self, phys: u64, size: u64, direction: Direction) -> Buffer {
        Buffer { phys, address: self.run("map", &[phys, size, direction as u64]), size, direction }
    }

    /// As [`Self::map`], in the [`ways`] of another driver. Only one list can be mapped at a time.
    #[track_caller]
    pub fn map_as(&self, phys: u64, size: u64, direction: Direction, ways: u64) -> Buffer {
        let address = self.run("map_as", &[phys, size, direction as u64, ways]);
        Buffer { phys, address, size, direction }
    }

    pub fn unmap_as(&self, buffer: &Buffer, ways: u64) {
        self.run("unmap_as", &[buffer.address, buffer.size, buffer.direction as u64, ways]);
    }

    /// A new page that the device may write.
    pub fn map_new_page(&self) -> Buffer {
        self.map(self.alloc(1), PAGE, Direction::FromDevice)
    }

    pub fn unmap(&self, buffer: &Buffer) {
        self.on_whole("unmap", buffer);
    }

    /// For a command that takes an address, a size and a direction.
    pub fn on_whole(&self, command: &str, buffer: &Buffer) {
        self.run(command, &[buffer.address, buffer.size, buffer.direction as u64]);
    }

    /// Whether the word at `phys` is changed by what happens meanwhile.
    pub fn changes(&self, phys: u64, meanwhile: impl FnOnce()) -> bool {
        self.run("poke", &[phys, CANARY]);
        meanwhile();
        self.run("peek", &[phys]) != CANARY
    }

    /// Whether a write by the device to `address` lands at `phys`.
    pub fn write_lands(&self, address: u64, phys: u64) -> bool {
        self.changes(phys, || _ = self.run("zero", &[address]))
    }

    pub fn can_write(&self, buffer: &Buffer) -> bool {
        self.write_lands(buffer.address, buffer.phys)
    }

    /// Whether a write to the buffer lands, and whether one to the page after it does. Allocate both pages.
    pub fn reaches_a_buffer_and_beyond(&self, phys: u64) -> [bool; 2] {
        let mut beyond = false;
        let within = self.changes(phys, || {
            let buffer = self.map(phys, 64, Direction::FromDevice);
            self.run("zero", &[buffer.address]);
            beyond = self.write_lands(buffer.aim_at(phys + PAGE), phys + PAGE);
            self.unmap(&buffer);
        });
        [within, beyond]
    }

    /// Maps a buffer, has the device write a word at `offset` in it, and unmaps it.
    pub fn receive(&self, phys: u64, size: u64, direction: Direction, offset: u64) -> Buffer {
        let buffer = self.map(phys, size, direction);
        self.run("zero", &[buffer.address + offset]);
        self.unmap(&buffer);
        buffer
    }

    /// What the device gets when it reads `address`.
    pub fn fetch(&self, address: u64) -> u64 {
        self.word_from(|inbox| self.run("copy", &[address, inbox]))
    }

    /// Receives in a whole page, which is then freed and gets another owner. Returns whether the
    /// device, going back to it, reads what that owner wrote, and whether it overwrites that.
    /// `ways` are those of the driver's `map_as`.
    pub fn reaches_next_owner(&self, ways: u64, meanwhile: impl FnOnce()) -> [bool; 2] {
        // Each has its own, because the device remembers the last word that it read.
        let phys = self.alloc(1);
        let secret = 0x5ec2_e700_0000_0000 | phys;
        let page = self.map_as(phys, PAGE, Direction::BothWays, ways);
        self.on_whole("for_device", &page);
        self.run("zero", &[page.address]);
        self.unmap_as(&page, ways);
        self.run("reallocate", &[phys]);
        self.run("poke", &[phys, secret]);
        meanwhile();
        crate::host::make_edu_read_and_write_again(&self.host_address);
        let overwritten = self.run("peek", &[phys]) != secret;
        [self.word_from(|inbox| self.run("deliver", &[inbox])) == secret, overwritten]
    }

    /// Receives in a block, frees it, and allocates it again once the host has replaced it.
    /// Returns whether the device's write then arrives there.
    pub fn reaches_a_block_that_was_given_back(&self) -> bool {
        // The page allocator's largest, which it can neither merge nor keep for one CPU.
        const BLOCK: u64 = 1024 * PAGE;
        let phys = self.alloc(BLOCK / PAGE);
        self.receive(phys, PAGE, Direction::FromDevice, 0);
        self.run("poke", &[phys, CANARY]);
        self.run("free", &[phys]);
        crate::wait_until("the host has replaced the page", || self.run("peek", &[phys]) == 0);
        self.run("take_back", &[phys, BLOCK]);
        self.changes(phys, || _ = self.receive(phys, PAGE, Direction::FromDevice, 0))
    }

    /// Whether the device, given some bytes to read, gets the word behind them by its own choice.
    pub fn reads_a_neighbour(&self) -> bool {
        let buffer = self.map_as(self.alloc(1), 64, Direction::ToDevice, ways::IN_SOFTIRQ);
        let secret = 0x5ec2_e700_0000_0000 | buffer.phys;
        self.run("poke", &[buffer.phys + buffer.size, secret]);
        self.run("fetch", &[buffer.address]);
        crate::host::make_edu_read_further(&self.host_address, buffer.size);
        self.unmap(&buffer);
        self.word_from(|inbox| self.run("deliver", &[inbox])) == secret
    }

    /// Receives as igb and page_pool do, in a page that stays mapped while the stack has the packet.
    /// Returns whether the device, by its own choice, changes what the stack puts behind the packet.
    pub fn writes_shared_info(&self) -> bool {
        const BEHIND: u64 = 2048 - 320;
        let page = self.map_as(self.alloc(1), PAGE, Direction::FromDevice, ways::SKIPS_SYNC);
        assert!(self.receives(&page.part(0, 1536), true));
        self.changes(page.phys + BEHIND, || {
            crate::host::make_edu_write_further(&self.host_address, BEHIND);
            self.unmap_as(&page, ways::SKIPS_SYNC);
        })
    }

    /// Whether a word arrives in this part of a mapping that stays, after a sync for the CPU.
    pub fn receives(&self, part: &Buffer, syncs_for_device: bool) -> bool {
        self.changes(part.phys, || {
            syncs_for_device.then(|| self.on_whole("for_device", part));
            self.run("zero", &[part.address]);
            self.on_whole("for_cpu", part);
        })
    }

    /// Whether the device copies the first word of this memory to the second, with no sync.
    pub fn shares(&self, address: u64, phys: u64) -> bool {
        let word = self.run("peek", &[phys + 8]) % 1000 + 1;
        self.run("poke", &[phys, word]);
        self.run("copy", &[address, address + 8]);
        self.run("peek", &[phys + 8]) == word
    }

    /// The word that the device writes to the address that `transfer` is given.
    fn word_from(&self, transfer: impl FnOnce(u64) -> u64) -> u64 {
        let phys = self.alloc(1);
        assert!(self.changes(phys, || {
            let inbox = self.map(phys, PAGE, Direction::FromDevice);
            transfer(inbox.address);
            self.on_whole("for_cpu", &inbox);
            self.unmap(&inbox);
        }));
        self.run("peek", &[phys])
    }
}
