//! Loads a kernel, by whichever boot protocol it speaks.

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use ringfence_backend::ram::{self, GuestRam};
use ringfence_policies::PAGE_SIZE;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, ReadVolatile};

use super::layout;
use crate::config::{Flag, MAX_CMDLINE, flag};
use crate::engines::boot_files::open_boot_file;
use crate::engines::helper::Helper;

mod bzimage;
mod multiboot;
mod pvh;

const HEAD_SIZE: u64 = 8192;
const TOO_SMALL: &str = "it does not fit in the guest's RAM; raise --memory size=";

pub struct BootConfig {
    pub kernel: PathBuf,
    pub initramfs: Option<PathBuf>,
    pub cmdline: String,
}

/// The registers that a kernel starts with.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub eip: u64,
    pub eax: u64,
    pub ebx: u64,
    pub esi: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    Pvh,
    BzImage,
    Multiboot,
}

/// The files stay open, so a reboot has them even if their paths lead nowhere by then.
pub struct Images {
    protocol: Protocol,
    kernel: File,
    kernel_path: PathBuf,
    initramfs: Option<File>,
    initramfs_path: Option<PathBuf>,
    cmdline: String,
}

fn detect(head: &[u8]) -> Option<Protocol> {
    match head {
        [0x7f, b'E', b'L', b'F', 2, ..] => Some(Protocol::Pvh),
        [0x7f, b'E', b'L', b'F', 1, ..] if multiboot::has_header(head) => Some(Protocol::Multiboot),
        _ => (head.get(0x202..0x206)? == b"HdrS").then_some(Protocol::BzImage),
    }
}

impl Images {
    pub fn open(config: &BootConfig) -> anyhow::Result<Self> {
        Self::open_with(config, open_boot_file)
    }

    /// The files that are at the same paths now.
    pub fn open_again(&self, helper: &Helper) -> anyhow::Result<Self> {
        let (kernel, initramfs) = (self.kernel_path.clone(), self.initramfs_path.clone());
        let config = BootConfig { kernel, initramfs, cmdline: self.cmdline.clone() };
        Self::open_with(&config, |_, path| helper.open(path))
    }

    fn open_with(
        config: &BootConfig,
        open: impl Fn(Flag, &Path) -> anyhow::Result<File>,
    ) -> anyhow::Result<Self> {
        let (kernel, path) = (open(flag::KERNEL, &config.kernel)?, config.kernel.display());
        let mut head = Vec::new();
        (&kernel).take(HEAD_SIZE).read_to_end(&mut head).context(flag::KERNEL)?;
        let Some(protocol) = detect(&head) else {
            let error = anyhow!("{path} is not a kernel; give an x86-64 vmlinux or bzImage");
            return Err(error.context(flag::KERNEL));
        };
        let initramfs = config.initramfs.as_deref().map(|path| open(flag::INITRAMFS, path));
        Ok(Self {
            protocol,
            kernel,
            kernel_path: config.kernel.clone(),
            initramfs: initramfs.transpose()?,
            initramfs_path: config.initramfs.clone(),
            cmdline: config.cmdline.clone(),
        })
    }

    pub fn start_cmdline_with(&mut self, word: &str) -> anyhow::Result<()> {
        let (length, room) = (self.cmdline.len(), MAX_CMDLINE - word.len() - 1);
        ensure!(length < room, "it has {length} bytes; keep it under {room}, so that {word} fits");
        self.cmdline = format!("{word} {}", self.cmdline);
        Ok(())
    }

    /// A result that does not fit is dropped.
    pub fn change_cmdline(&mut self, change: fn(&str) -> String) {
        let changed = change(&self.cmdline);
        if changed.len() < MAX_CMDLINE {
            self.cmdline = changed;
        }
    }

    pub fn is_multiboot(&self) -> bool {
        self.protocol == Protocol::Multiboot
    }

    pub fn load(&self, ram: &GuestRam) -> anyhow::Result<Entry> {
        let load = match self.protocol {
            Protocol::Pvh => pvh::load,
            Protocol::BzImage => bzimage::load,
            Protocol::Multiboot => multiboot::load,
        };
        load(self, ram).with_context(|| format!("cannot boot {}", self.kernel_path.display()))
    }

    /// Puts the initramfs at the top of `free`, and returns its place.
    fn load_initramfs(
        &self,
        ram: &GuestRam,
        free: Range<u64>,
    ) -> anyhow::Result<Option<Range<u64>>> {
        ensure!(free.start <= free.end, TOO_SMALL);
        let Some(mut file) = self.initramfs.as_ref() else { return Ok(None) };
        let size @ 1.. = file.metadata()?.len() else { return Ok(None) };
        let start = free.end.saturating_sub(size) / PAGE_SIZE * PAGE_SIZE;
        ensure!(start >= free.start, "with its initramfs {TOO_SMALL}");
        file.rewind()?;
        file.read_exact_volatile(&mut ram.get_slice(GuestAddress(start), size as usize)?)?;
        Ok(Some(start..start + size))
    }
}

fn write_cmdline(ram: &GuestRam, cmdline: &str) -> anyhow::Result<()> {
    Ok(ram.write_slice(format!("{cmdline}\0").as_bytes(), GuestAddress(layout::CMDLINE))?)
}

fn low_ram_end(ram: &GuestRam) -> u64 {
    ram::regions(ram).next().map_or(0, |region| region.end)
}

/// The start, size and E820 type of each range.
fn memory_map(ram: &GuestRam) -> Vec<(u64, u64, u32)> {
    const USABLE: u32 = 1;
    const RESERVED: u32 = 2;

    let mut map = vec![
        (0..layout::CONVENTIONAL_END, USABLE),
        (layout::CONVENTIONAL_END..layout::HIGH_MEMORY, RESERVED),
        (layout::HIGH_MEMORY..low_ram_end(ram), USABLE),
        (layout::ECAM, RESERVED),
    ];
    map.extend(ram::regions(ram).skip(1).map(|region| (region, USABLE)));
    map.into_iter().map(|(range, kind)| (range.start, range.end - range.start, kind)).collect()
}

#[test]
fn short_and_foreign_files_are_no_kernels() {
    for head in [&b""[..], b"#!/bin/sh\n", b"\x7fELF\x01", &[0; 4096]] {
        assert_eq!(detect(head), None);
    }
}
