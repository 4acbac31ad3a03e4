//! A polled NVMe driver with one command in flight. The product only ever reads with it.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use ringfence_backend::host_iommu::DmaGate;
use ringfence_backend::host_iommu::{Access, HostIommu};
use ringfence_backend::pci::PciFunction;
use ringfence_backend::pci::registers::{COMMAND, COMMAND_BUS_MASTER, COMMAND_MEMORY, read_u32};
use ringfence_backend::vfio::AssignedDevice;
use vm_memory::Bytes;

use super::Page;

const CLASS: u32 = 0x01_08_02;
const COMMAND_NO_INTX: u16 = 1 << 10;

const CAP: u64 = 0x00;
const VS: u64 = 0x08;
const CC: u64 = 0x14;
const CSTS: u64 = 0x1c;
const AQA: u64 = 0x24;
const ASQ: u64 = 0x28;
const ACQ: u64 = 0x30;
const DOORBELLS: u64 = 0x1000;
/// Enabled, with 4 KiB pages, commands of 64 bytes and completions of 16.
const CC_ENABLED: u32 = 1 | 6 << 16 | 4 << 20;
const CSTS_READY: u32 = 1;
/// Version 1.1.
const LISTS_NAMESPACES_SINCE: u32 = 0x1_01_00;

const CREATE_SUBMISSION_QUEUE: u32 = 0x01;
const CREATE_COMPLETION_QUEUE: u32 = 0x05;
const IDENTIFY: u32 = 0x06;
const SET_FEATURES: u32 = 0x09;
pub const READ: u32 = 0x02;
const IDENTIFY_NAMESPACE: u32 = 0;
const IDENTIFY_ACTIVE_NAMESPACES: u32 = 2;
const FEATURE_QUEUE_COUNTS: u32 = 7;

const PAGE: u64 = 4096;
/// The first address of the driver's own pages, which are below the 32-bit hole for interrupts.
const FIRST_OWN_ADDRESS: u64 = 1 << 30;
/// The fewest that a controller may offer.
const DEPTH: u32 = 2;
const COMMAND_PATIENCE: Duration = Duration::from_secs(30);
/// In a guest, reading the clock can be a system call.
const POLLS_BETWEEN_CLOCKS: u32 = 1 << 16;
const ADMIN: usize = 0;
const IO: usize = 1;

struct Mapped {
    page: Page,
    address: u64,
}

struct Queue {
    commands: Mapped,
    completions: Mapped,
    sent: u32,
}

pub struct Nvme {
    device: Arc<AssignedDevice>,
    doorbell_stride: u64,
    ready_patience: Duration,
    queues: [Queue; 2],
    inbox: Mapped,
    namespace: u32,
    block_size: u64,
    blocks: u64,
}

/// The words of a command that this driver uses.
struct Command {
    opcode: u32,
    namespace: u32,
    data: u64,
    words_from_10: [u32; 2],
}

pub fn is_nvme(device: &AssignedDevice) -> bool {
    read_u32(device, 8) >> 8 == CLASS
}

fn read_register(device: &AssignedDevice, offset: u64) -> u32 {
    let mut value = [0; 4];
    device.read_bar(0, offset, &mut value);
    u32::from_le_bytes(value)
}

impl Nvme {
    pub fn open(device: Arc<AssignedDevice>, iommu: &mut dyn HostIommu) -> anyhow::Result<Self> {
        let mut addresses = (FIRST_OWN_ADDRESS..).step_by(PAGE as usize);
        let mut map = || {
            let (page, address) = (Page::new(PAGE)?, addresses.next().unwrap_or_default());
            iommu.map(address, page.memory(), Access::READ_WRITE).context("cannot map a queue")?;
            anyhow::Ok(Mapped { page, address })
        };
        let mut queue = || anyhow::Ok(Queue { commands: map()?, completions: map()?, sent: 0 });
        let queues = [queue()?, queue()?];
        device.write_config(COMMAND, &COMMAND_MEMORY.to_le_bytes());
        let [low, high] = [CAP, CAP + 4].map(|offset| read_register(&device, offset));
        ensure!(high >> 16 & 0xf == 0, "it does not take 4 KiB pages");
        let mut disk = Self {
            device,
            doorbell_stride: 4 << (high & 0xf),
            ready_patience: Duration::from_millis(500) * ((low >> 24) + 1),
            queues,
            inbox: map()?,
            namespace: 1,
            block_size: 0,
            blocks: 0,
        };
        disk.enable()?;
        disk.find_namespace()?;
        Ok(disk)
    }

    fn write(&self, offset: u64, value: u32) {
        self.device.write_bar(0, offset, &value.to_le_bytes());
    }

    fn configure(&self, configuration: u32) -> anyhow::Result<()> {
        self.write(CC, configuration);
        let start = Instant::now();
        while read_register(&self.device, CSTS) & CSTS_READY != configuration & 1 {
            ensure!(start.elapsed() < self.ready_patience, "its controller does not start or stop");
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn enable(&mut self) -> anyhow::Result<()> {
        self.configure(0)?;
        let command = COMMAND_MEMORY | COMMAND_BUS_MASTER | COMMAND_NO_INTX;
        self.device.write_config(COMMAND, &command.to_le_bytes());
        self.device.set_open(true);
        let [admin, io] =
            self.queues.each_ref().map(|it| (it.commands.address, it.completions.address));
        self.write(AQA, (DEPTH - 1) << 16 | (DEPTH - 1));
        for (register, address) in [(ASQ, admin.0), (ACQ, admin.1)] {
            self.write(register, address as u32);
            self.write(register + 4, (address >> 32) as u32);
        }
        self.configure(CC_ENABLED)?;

        let (queue, contiguous) = ((DEPTH - 1) << 16 | IO as u32, 1);
        for (opcode, data, words_from_10) in [
            (SET_FEATURES, 0, [FEATURE_QUEUE_COUNTS, 0]),
            (CREATE_COMPLETION_QUEUE, io.1, [queue, contiguous]),
            (CREATE_SUBMISSION_QUEUE, io.0, [queue, (IO as u32) << 16 | contiguous]),
        ] {
            self.run(ADMIN, Command { opcode, namespace: 0, data, words_from_10 })?;
        }
        Ok(())
    }

    fn identify(&mut self, namespace: u32, what: u32) -> anyhow::Result<()> {
        let data = self.inbox.address;
        self.run(ADMIN, Command { opcode: IDENTIFY, namespace, data, words_from_10: [what, 0] })
    }

    fn find_namespace(&mut self) -> anyhow::Result<()> {
        if read_register(&self.device, VS) >= LISTS_NAMESPACES_SINCE {
            self.identify(0, IDENTIFY_ACTIVE_NAMESPACES)?;
            self.namespace = self.inbox.page.memory().read_obj(0)?;
        }
        ensure!(self.namespace != 0, "it has no namespace");
        self.identify(self.namespace, IDENTIFY_NAMESPACE)?;
        let answer = self.inbox.page.memory();
        let in_use = usize::from(answer.read_obj::<u8>(26)?);
        let format: u32 = answer.read_obj(128 + 4 * (in_use & 0xf | in_use >> 1 & 0x30))?;
        let (metadata, order) = (format & 0xffff, format >> 16 & 0xff);
        ensure!(
            metadata == 0 && (9..=12).contains(&order),
            "its blocks have metadata, or are larger than 4 KiB"
        );
        (self.blocks, self.block_size) = (answer.read_obj(0)?, 1 << order);
        Ok(())
    }

    fn run(&mut self, index: usize, command: Command) -> anyhow::Result<()> {
        let Command { opcode, namespace, data, words_from_10 } = command;
        let sent = self.queues[index].sent;
        self.queues[index].sent = sent.wrapping_add(1);
        let (queue, slot, next) =
            (&self.queues[index], (sent % DEPTH) as usize, (sent % DEPTH + 1) % DEPTH);
        let mut words = [0u32; 16];
        [words[0], words[1], words[6], words[7]] =
            [opcode, namespace, data as u32, (data >> 32) as u32];
        [words[10], words[11]] = words_from_10;
        queue.commands.page.memory().write_obj(words, slot * size_of_val(&words))?;
        fence(Ordering::SeqCst);
        let doorbell = DOORBELLS + 2 * index as u64 * self.doorbell_stride;
        self.write(doorbell, next);

        // The controller flips this bit each time that it comes round.
        let (phase, mut polls, mut slow_since) = (!(sent / DEPTH) & 1, 0u32, None);
        let status = loop {
            let word: u32 =
                queue.completions.page.memory().load(slot * 16 + 12, Ordering::Acquire)?;
            if word >> 16 & 1 == phase {
                break word >> 17 & 0x7ff;
            }
            polls = polls.wrapping_add(1);
            if polls % POLLS_BETWEEN_CLOCKS == 0
                && slow_since.get_or_insert_with(Instant::now).elapsed() > COMMAND_PATIENCE
            {
                bail!("it does not answer command {opcode:#x}");
            }
            std::hint::spin_loop();
        };
        self.write(doorbell + self.doorbell_stride, next);
        ensure!(status == 0, "it failed command {opcode:#x} with status {status:#x}");
        Ok(())
    }

    /// `address` must be that of a mapped page.
    pub fn read_block(&mut self, block: u64, address: u64) -> anyhow::Result<()> {
        self.transfer_block(READ, block, address)
    }

    pub fn transfer_block(&mut self, opcode: u32, block: u64, address: u64) -> anyhow::Result<()> {
        ensure!(block < self.blocks, "it has only {} blocks", self.blocks);
        let (namespace, words_from_10) = (self.namespace, [block as u32, (block >> 32) as u32]);
        self.run(IO, Command { opcode, namespace, data: address, words_from_10 })
    }

    pub fn read(&mut self, block: u64) -> anyhow::Result<Vec<u8>> {
        self.read_block(block, self.inbox.address)?;
        let mut data = vec![0; self.block_size as usize];
        self.inbox.page.memory().read_slice(&mut data, 0)?;
        Ok(data)
    }
}

impl Drop for Nvme {
    fn drop(&mut self) {
        // Without bus mastering it is harmless even if it does not stop.
        let _ = self.configure(0);
        self.device.stop();
    }
}
