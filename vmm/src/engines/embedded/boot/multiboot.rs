//! A 32-bit ELF file with a multiboot header, as bare-metal tests are.

use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Context, ensure};
use ringfence_backend::ram::GuestRam;
use ringfence_policies::PAGE_SIZE;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, ReadVolatile};
use zerocopy::{FromBytes, IntoBytes};

use super::{Entry, Images, TOO_SMALL, low_ram_end, memory_map, write_cmdline};
use crate::engines::embedded::layout;

const HEADER_MAGIC: u32 = 0x1bad_b002;
const LOADER_MAGIC: u64 = 0x2bad_b002;
const CUT_SHORT: &str = "it is cut short; copy it again";

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct ElfHeader {
    _identity: [u8; 24],
    entry: u32,
    segments_offset: u32,
    _sections: [u16; 5],
    segment_size: u16,
    segments: u16,
    _rest: u16,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Segment {
    kind: u32,
    offset: u32,
    _virtual_address: u32,
    address: u32,
    file_size: u32,
    memory_size: u32,
}

pub fn has_header(head: &[u8]) -> bool {
    let words =
        head.windows(12).step_by(4).filter_map(|bytes| <[u32; 3]>::read_from_bytes(bytes).ok());
    words.into_iter().any(|[magic, flags, checksum]| {
        magic == HEADER_MAGIC && magic.wrapping_add(flags).wrapping_add(checksum) == 0
    })
}

fn read_at<T: FromBytes + IntoBytes>(images: &Images, offset: u64) -> anyhow::Result<T> {
    let mut value = T::new_zeroed();
    images.kernel.read_exact_at(value.as_mut_bytes(), offset).context(CUT_SHORT)?;
    Ok(value)
}

/// Returns the entry point, and the address past the last segment.
fn load_segments(images: &Images, ram: &GuestRam) -> anyhow::Result<(u64, u64)> {
    const LOADABLE: u32 = 1;

    let (header, mut file, mut end) = (read_at::<ElfHeader>(images, 0)?, &images.kernel, 0);
    for index in 0..u64::from(header.segments) {
        let offset = u64::from(header.segments_offset) + index * u64::from(header.segment_size);
        let segment: Segment = read_at(images, offset)?;
        if segment.kind != LOADABLE || segment.memory_size == 0 {
            continue;
        }
        let (address, size) = (GuestAddress(segment.address.into()), segment.memory_size as usize);
        let memory = ram.get_slice(address, size).ok().context(TOO_SMALL)?;
        // RAM is not zero after a reboot.
        memory.copy_from(&vec![0u8; size]);
        file.seek(SeekFrom::Start(segment.offset.into()))?;
        let mut contents = memory.subslice(0, size.min(segment.file_size as usize))?;
        file.read_exact_volatile(&mut contents).context(CUT_SHORT)?;
        end = end.max(address.0 + size as u64);
    }
    Ok((header.entry.into(), end))
}

pub fn load(images: &Images, ram: &GuestRam) -> anyhow::Result<Entry> {
    const HAS_SIZES_CMDLINE_MODULES_MAP: u64 = 0b100_1101;

    let (entry, end) = load_segments(images, ram)?;
    // By convention the first word is the program's name.
    let name = images.kernel_path.file_name().unwrap_or_default().to_string_lossy();
    write_cmdline(ram, &format!("{} {}", name.replace(' ', "_"), images.cmdline))?;

    // The module goes right after the program, which takes the RAM beyond it as free.
    let size = images.initramfs.as_ref().map_or(Ok(0), |file| file.metadata().map(|m| m.len()))?;
    let start = end.next_multiple_of(PAGE_SIZE);
    ensure!(start + size <= low_ram_end(ram), TOO_SMALL);
    let module = images.load_initramfs(ram, start..start + size)?;
    if let Some(place) = &module {
        let fields = [place.start as u32, place.end as u32, 0, 0];
        ram.write_obj(fields, GuestAddress(layout::MODULE_LIST))?;
    }

    let mut map = Vec::new();
    for (start, size, kind) in memory_map(ram) {
        map.extend([20u32.as_bytes(), start.as_bytes(), size.as_bytes(), kind.as_bytes()].concat());
    }
    ram.write_slice(&map, GuestAddress(layout::MEMORY_MAP))?;

    let kibibytes =
        [layout::CONVENTIONAL_END, low_ram_end(ram) - layout::HIGH_MEMORY].map(|b| b >> 10);
    let mut info = [0; 22];
    info[0] = HAS_SIZES_CMDLINE_MODULES_MAP;
    info[1..3].copy_from_slice(&kibibytes);
    info[4..7].copy_from_slice(&[layout::CMDLINE, module.is_some().into(), layout::MODULE_LIST]);
    info[11..13].copy_from_slice(&[map.len() as u64, layout::MEMORY_MAP]);
    ram.write_obj(info.map(|field| field as u32), GuestAddress(layout::BOOT_INFO))?;
    Ok(Entry { eip: entry, eax: LOADER_MAGIC, ebx: layout::BOOT_INFO, esi: 0 })
}
