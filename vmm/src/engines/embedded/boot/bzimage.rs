//! A bzImage, entered by Linux's 32-bit boot protocol.

use anyhow::{Context, anyhow, ensure};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::bzimage::{self, BzImage};
use linux_loader::loader::{Error, KernelLoader};
use ringfence_backend::ram::GuestRam;
use vm_memory::{Bytes, GuestAddress};

use super::{Entry, Images, TOO_SMALL, low_ram_end, memory_map, write_cmdline};
use crate::engines::embedded::layout;

const UNREGISTERED_LOADER: u8 = 0xff;
const DAMAGED: &str = "it is a damaged bzImage; copy it again";

pub fn load(images: &Images, ram: &GuestRam) -> anyhow::Result<Entry> {
    let lowest = Some(GuestAddress(layout::HIGH_MEMORY));
    let kernel =
        BzImage::load(ram, None, &mut &images.kernel, lowest).map_err(|error| match error {
            Error::Bzimage(bzimage::Error::ReadBzImageCompressedKernel) => anyhow!(TOO_SMALL),
            _ => anyhow!(DAMAGED),
        })?;
    let mut header = kernel.setup_header.context(DAMAGED)?;
    // The header counts in 16-byte paragraphs.
    let size = kernel.kernel_end - kernel.kernel_load.0;
    ensure!(size.div_ceil(16) >= header.syssize.into(), DAMAGED);

    write_cmdline(ram, &images.cmdline)?;
    header.type_of_loader = UNREGISTERED_LOADER;
    header.cmd_line_ptr = layout::CMDLINE as u32;
    let unpacked_end = header.pref_address.saturating_add(header.init_size.into());
    let top = low_ram_end(ram).min(u64::from(header.initrd_addr_max) + 1);
    if let Some(place) = images.load_initramfs(ram, unpacked_end.max(kernel.kernel_end)..top)? {
        header.ramdisk_image = place.start as u32;
        header.ramdisk_size = (place.end - place.start) as u32;
    }

    let mut params =
        boot_params { hdr: header, acpi_rsdp_addr: layout::ACPI, ..Default::default() };
    for (index, (addr, size, r#type)) in memory_map(ram).into_iter().enumerate() {
        params.e820_table[index] = boot_e820_entry { addr, size, r#type };
        params.e820_entries += 1;
    }
    ram.write_obj(params, GuestAddress(layout::BOOT_INFO))?;
    Ok(Entry { eip: kernel.kernel_load.0, esi: layout::BOOT_INFO, ..Default::default() })
}
