//! An open VFIO device: its regions, its interrupts and its reset.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use vfio_bindings::bindings::vfio::*;
use vmm_sys_util::eventfd::EventFd;

use super::ioctl::{INFO_SIZE, capabilities, field, ioctl, pairs_in, raw_ioctl};

const GET_INFO: u32 = 7;
const GET_REGION_INFO: u32 = 8;
const GET_IRQ_INFO: u32 = 9;
const SET_IRQS: u32 = 10;
const RESET: u32 = 11;

pub struct Region {
    pub size: u64,
    /// Where it starts in the file.
    pub offset: u64,
    pub mappable: Vec<Range<u64>>,
}

pub struct DeviceFile {
    pub file: Arc<File>,
    /// The BARs, the ROM and config space, by VFIO's index.
    pub regions: Vec<Region>,
    pub irq_counts: Vec<u32>,
    /// Whether MSI-X can get more vectors while it is on.
    pub can_add_vectors: bool,
    /// vfio-pci resets a device as it is opened, and offers a reset only if that one worked.
    pub can_reset: bool,
}

fn parse_region(info: &[u8]) -> Option<Region> {
    let [needed, flags] = field::<[u32; 2]>(info, 0)?;
    let [size, offset] = field::<[u64; 2]>(info, 16)?;
    let sparse = capabilities(info, 12).find(|(id, _)| *id == VFIO_REGION_INFO_CAP_SPARSE_MMAP);
    let areas = match sparse {
        _ if flags & VFIO_REGION_INFO_FLAG_MMAP == 0 => Vec::new(),
        Some((_, at)) => pairs_in(info, at)?,
        None => vec![[0, size]],
    };
    let mappable = areas.into_iter().map(|[start, size]| start..start + size).collect();
    (needed as usize <= info.len()).then_some(Region { size, offset, mappable })
}

fn region(file: &File, index: u32) -> io::Result<Region> {
    let mut info = [0u32; INFO_SIZE / 4];
    (info[0], info[2]) = (INFO_SIZE as u32, index);
    // SAFETY: the words start with a `vfio_region_info`, whose `argsz` is the size of them all.
    unsafe { ioctl(file, GET_REGION_INFO, &mut info) }?;
    parse_region(zerocopy::IntoBytes::as_bytes(&info))
        .ok_or_else(|| io::Error::other(format!("the description of region {index} is too long")))
}

fn irq_info(file: &File, index: u32) -> io::Result<vfio_irq_info> {
    let argsz = size_of::<vfio_irq_info>() as u32;
    let mut info = vfio_irq_info { argsz, index, ..Default::default() };
    // SAFETY: the request is GET_IRQ_INFO's.
    match unsafe { ioctl(file, GET_IRQ_INFO, &mut info) } {
        // Only PCI Express has one for errors.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(info),
        result => result.map(|()| info),
    }
}

impl DeviceFile {
    pub fn new(file: File) -> io::Result<Self> {
        let argsz = size_of::<vfio_device_info>() as u32;
        let mut info = vfio_device_info { argsz, ..Default::default() };
        // SAFETY: the request is GET_INFO's.
        unsafe { ioctl(&file, GET_INFO, &mut info) }?;
        let regions = (0..=VFIO_PCI_CONFIG_REGION_INDEX).map(|index| region(&file, index));
        let irqs = (0..VFIO_PCI_NUM_IRQS).map(|index| irq_info(&file, index));
        let irqs: Vec<_> = irqs.collect::<Result<_, _>>()?;
        Ok(Self {
            regions: regions.collect::<Result<_, _>>()?,
            irq_counts: irqs.iter().map(|irq| irq.count).collect(),
            can_add_vectors: irqs[VFIO_PCI_MSIX_IRQ_INDEX as usize].flags & VFIO_IRQ_INFO_NORESIZE
                == 0,
            can_reset: info.flags & VFIO_DEVICE_FLAGS_RESET != 0,
            file: Arc::new(file),
        })
    }

    pub fn reset(&self) -> io::Result<()> {
        // SAFETY: RESET ignores its argument.
        if self.can_reset { unsafe { ioctl(&*self.file, RESET, &mut ()) } } else { Ok(()) }
    }

    fn set_irqs(
        &self,
        flags: u32,
        index: u32,
        vectors: Range<u32>,
        events: &[EventFd],
    ) -> io::Result<()> {
        let mut request =
            vec![4 * (5 + events.len() as u32), flags, index, vectors.start, vectors.len() as u32];
        request.extend(events.iter().map(|event| event.as_raw_fd() as u32));
        let address = request.as_mut_ptr().expose_provenance();
        // SAFETY: the words are a `vfio_irq_set`: its size, flags, index, start and count, and eventfds.
        match unsafe { raw_ioctl(&*self.file, VFIO_BASE + SET_IRQS, address) }? {
            0 => Ok(()),
            // The kernel has then enabled none.
            left => Err(io::Error::other(format!("the host has only {left} vectors left"))),
        }
    }

    /// The first call turns this kind on.
    pub fn connect(&self, index: u32, first: u32, triggers: &[EventFd]) -> io::Result<()> {
        let flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
        self.set_irqs(flags, index, first..first + triggers.len() as u32, triggers)
    }

    pub fn disconnect(&self, index: u32) -> io::Result<()> {
        self.set_irqs(VFIO_IRQ_SET_DATA_NONE | VFIO_IRQ_SET_ACTION_TRIGGER, index, 0..0, &[])
    }

    /// Now, or whenever `on` is signalled.
    pub fn unmask_intx(&self, on: Option<&EventFd>) -> io::Result<()> {
        let data = if on.is_some() { VFIO_IRQ_SET_DATA_EVENTFD } else { VFIO_IRQ_SET_DATA_NONE };
        let events = on.map(std::slice::from_ref).unwrap_or_default();
        self.set_irqs(data | VFIO_IRQ_SET_ACTION_UNMASK, VFIO_PCI_INTX_IRQ_INDEX, 0..1, events)
    }
}

#[test]
fn a_region_is_mappable_whole_in_parts_or_not_at_all() {
    let mappable = |flags: u64, first_capability: u64| {
        let head = [64 | flags << 32, first_capability << 32, 0x4000, 0];
        let info = [head, [1, 1, 0x1000, 0x2000]].concat();
        let region = parse_region(zerocopy::IntoBytes::as_bytes(&info[..])).unwrap();
        Vec::from_iter(region.mappable.into_iter().map(|range| (range.start, range.end)))
    };
    assert_eq!([mappable(7, 0), mappable(15, 32)], [[(0, 0x4000)], [(0x1000, 0x3000)]]);
    assert_eq!(mappable(3, 0), []);
}
