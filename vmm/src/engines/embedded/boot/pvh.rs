//! An uncompressed vmlinux, entered through its PVH note.

use anyhow::{anyhow, bail};
use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::elf::{self, Elf, PvhBootCapability};
use linux_loader::loader::{Error, KernelLoader};
use ringfence_backend::ram::GuestRam;
use vm_memory::{Bytes, GuestAddress};

use super::{Entry, Images, TOO_SMALL, low_ram_end, memory_map, write_cmdline};
use crate::engines::embedded::layout;

const MAGIC: u32 = 0x336e_c578;
const NOT_A_KERNEL: &str =
    "it is not a kernel with a PVH entry point; give a vmlinux built with CONFIG_PVH, or a bzImage";

pub fn load(images: &Images, ram: &GuestRam) -> anyhow::Result<Entry> {
    let lowest = Some(GuestAddress(layout::HIGH_MEMORY));
    let kernel =
        Elf::load(ram, None, &mut &images.kernel, lowest).map_err(|error| match error {
            Error::Elf(elf::Error::ReadKernelImage) => anyhow!("it is cut short, or {TOO_SMALL}"),
            _ => anyhow!(NOT_A_KERNEL),
        })?;
    let PvhBootCapability::PvhEntryPresent(entry) = kernel.pvh_boot_cap else {
        bail!(NOT_A_KERNEL);
    };

    write_cmdline(ram, &images.cmdline)?;
    let initramfs = images.load_initramfs(ram, kernel.kernel_end..low_ram_end(ram))?;
    if let Some(place) = &initramfs {
        let (paddr, size) = (place.start, place.end - place.start);
        let module = hvm_modlist_entry { paddr, size, ..Default::default() };
        ram.write_obj(module, GuestAddress(layout::MODULE_LIST))?;
    }
    let map = memory_map(ram);
    let places = (layout::MEMORY_MAP..).step_by(size_of::<hvm_memmap_table_entry>());
    for (place, &(addr, size, type_)) in places.zip(&map) {
        let range = hvm_memmap_table_entry { addr, size, type_, reserved: 0 };
        ram.write_obj(range, GuestAddress(place))?;
    }
    let info = hvm_start_info {
        magic: MAGIC,
        version: 1,
        nr_modules: initramfs.is_some().into(),
        modlist_paddr: layout::MODULE_LIST,
        cmdline_paddr: layout::CMDLINE,
        rsdp_paddr: layout::ACPI,
        memmap_paddr: layout::MEMORY_MAP,
        memmap_entries: map.len() as u32,
        ..Default::default()
    };
    ram.write_obj(info, GuestAddress(layout::BOOT_INFO))?;
    Ok(Entry { eip: entry.0, ebx: layout::BOOT_INFO, ..Default::default() })
}
