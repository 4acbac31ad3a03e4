//! A driver in user space for an edu device, which runs in a guest. It aims DMA at what it has
//! mapped and at what it has not, and prints as JSON which of it landed.
//! With a third argument, it makes a pipe there once it has mapped, and waits for that to be written.
//! If that is `stride`, it only maps and unmaps one page at ever new addresses, and prints how often it could.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ringfence_backend::host_iommu::{Access, DmaGate};
use ringfence_backend::pci::PciFunction;
use ringfence_backend::pci::registers::COMMAND;
use ringfence_backend::vfio::{self, AssignedDevice, Backend, OpenGroup};
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

const PAGE: usize = 4096;
const CANARY: u64 = 0x5a5a_5a5a_5a5a_5a5a;
const MEMORY_AND_MASTERING: u16 = 6;
/// A part of the device's own buffer that holds zeros.
const ZEROS: u64 = 0x4_0800;

/// Whether a write by the device to `address` changes the page.
fn lands(edu: &AssignedDevice, address: u64, page: VolatileSlice) -> bool {
    page.write_obj(CANARY, 0).unwrap();
    // Mapped, because vfio-pci may cut a write in halves, of which edu takes only the lower.
    let direct = edu.bars().remove(0).direct.unwrap();
    let place = FileOffset::from_arc(direct.file, direct.offset);
    let bar = MmapRegion::<()>::from_file(place, PAGE).unwrap();
    for (register, value) in [(0x80, ZEROS), (0x88, address), (0x90, 8), (0x98, 3)] {
        bar.get_ref::<u64>(register).unwrap().store(value);
    }
    let mut command = [1; 4];
    while command[0] & 1 == 1 {
        edu.read_bar(0, 0x98, &mut command);
    }
    page.read_obj::<u64>(0).unwrap() != CANARY
}

fn virtual_address(page: VolatileSlice) -> u64 {
    page.ptr_guard().as_ptr() as u64
}

fn physical_address(page: VolatileSlice) -> u64 {
    page.write_obj(CANARY, 0).unwrap();
    let (mut entry, at) = ([0; 8], virtual_address(page) / PAGE as u64 * 8);
    File::open("/proc/self/pagemap").unwrap().read_exact_at(&mut entry, at).unwrap();
    (u64::from_le_bytes(entry) & ((1 << 55) - 1)) * PAGE as u64
}

fn main() {
    let arguments: Vec<_> = std::env::args().collect();
    let backend = Backend::ALL.iter().find(|(name, _)| *name == arguments[2]).unwrap().1;
    let opened = vfio::open_for_polling(&[Path::new(&arguments[1])], backend);
    let OpenGroup { mut iommu, devices } = opened.unwrap().remove(0);
    let edu = &*devices[0];
    edu.set_open(true);
    edu.write_config(COMMAND, &MEMORY_AND_MASTERING.to_le_bytes());

    let memory = MmapRegion::<()>::new(3 * PAGE).unwrap();
    let [mapped, neighbour, read_only] =
        [0, 1, 2].map(|at| memory.get_slice(at * PAGE, PAGE).unwrap());
    if arguments.get(3).is_some_and(|it| it == "stride") {
        let maps_at = |address: &u64| {
            iommu
                .map(*address, mapped, Access::READ_WRITE)
                .and_then(|()| iommu.unmap(*address, PAGE as u64))
                .is_ok()
        };
        return println!("{}", (8..10_008).map(|index| index << 30).take_while(maps_at).count());
    }
    let lands_by_its_address = |page| lands(edu, virtual_address(page), page);
    iommu.map(virtual_address(mapped), mapped, Access::READ_WRITE).unwrap();
    iommu.map(virtual_address(read_only), read_only, Access { read: true, write: false }).unwrap();
    if let Some(pipe) = arguments.get(3) {
        rustix::fs::mkfifoat(rustix::fs::CWD, pipe, 0o600.into()).unwrap();
        std::fs::read(pipe).unwrap();
    }
    // Where a bypass has it, and where direct-map has it for the kernel's drivers.
    let windows = [0, 4 << 30].map(|base| base + physical_address(neighbour));
    let landed = serde_json::json!({
        "mapped": lands_by_its_address(mapped),
        "neighbour": lands_by_its_address(neighbour),
        "physical": windows.iter().any(|address| lands(edu, *address, neighbour)),
        "read_only": lands_by_its_address(read_only),
        "unmapped": iommu.unmap(virtual_address(mapped), PAGE as u64).unwrap() == 0
            || lands_by_its_address(mapped),
    });
    println!("{landed}");
}
