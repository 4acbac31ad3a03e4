//! The faults in the host's kernel log, which is the only place where an IOMMU reports them.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use ringfence_backend::iommu::status::{Direction, Fault};
use tokio::net::unix::pipe::Receiver;

use super::device::pci_address;

// In the flags of an AMD event.
const AMD_INTERRUPT: u64 = 0x08;
const AMD_WRITE: u64 = 0x20;

/// The word that follows `marker`, without a closing bracket.
fn after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    text.split_once(marker)?.1.split([' ', ']', '\n']).next()
}

fn hex(word: &str) -> Option<u64> {
    u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}

/// Intel's report has no PCI segment, so it is taken to be of the first.
fn intel(message: &str) -> Option<Fault> {
    let report = message.strip_prefix("DMAR: [DMA ")?;
    Some(Fault {
        device: pci_address(after(report, "Request device [")?)?,
        address: hex(after(report, "fault addr ")?)?,
        direction: if report.starts_with("Write") { Direction::Write } else { Direction::Read },
    })
}

fn amd(message: &str) -> Option<Fault> {
    let (source, report) = message.split_once("AMD-Vi: Event logged [IO_PAGE_FAULT")?;
    let named_first = || after(source, " ")?.strip_suffix(':');
    let device = after(report, "device=").or_else(named_first)?;
    let flags = hex(after(report, "flags=")?).filter(|flags| flags & AMD_INTERRUPT == 0)?;
    Some(Fault {
        device: pci_address(device)?,
        address: hex(after(report, "address=")?)?,
        direction: if flags & AMD_WRITE != 0 { Direction::Write } else { Direction::Read },
    })
}

/// Of a record as `/dev/kmsg` gives it.
pub(super) fn fault_in(record: &str) -> Option<Fault> {
    let (head, message) = record.split_once(';')?;
    // A line that a program wrote never has the kernel's facility, which is 0.
    head.split(',').next()?.parse::<u32>().ok().filter(|priority| *priority < 8)?;
    intel(message).or_else(|| amd(message))
}

/// From the moment that it is opened.
pub fn open() -> io::Result<File> {
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    file.seek(SeekFrom::End(0))?;
    Ok(file)
}

/// The log reads as a pipe does, a record at a time.
pub async fn next_fault(log: &Receiver) -> io::Result<Fault> {
    let mut record = vec![0; 8192];
    loop {
        // Not `read`, which takes a short read for the end of what is there.
        log.readable().await?;
        match log.try_read(&mut record) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(length) => {
                if let Some(fault) = fault_in(&String::from_utf8_lossy(&record[..length])) {
                    return Ok(fault);
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // The kernel has overwritten records that were not read yet.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error),
        }
    }
}

#[test]
fn reports_of_both_vendors_are_read_and_nothing_else() {
    let read = |record: &str| fault_in(record).map(|fault| fault.to_string());
    let intel = "DMAR: [DMA Write NO_PASID] Request device [00:05.0] fault addr 0x40000 [fault reason 0x05] PTE Write access is not set\n";
    let amd = "AMD-Vi: Event logged [IO_PAGE_FAULT";
    for (message, fault) in [
        (intel.into(), Some("a write to 0x40000 by 0000:00:05.0")),
        ("DMAR: [DMA Read] Request device [af:00.1] PASID ffffffff fault addr fe000 [fault reason 06]".into(), Some("a read of 0xfe000 by 0000:af:00.1")),
        (format!("vfio-pci 0001:41:00.0: {amd} domain=0x000d address=0x1f00 flags=0x0020]\n DEVICE=+pci"), Some("a write to 0x1f00 by 0001:41:00.0")),
        (format!("{amd} device=0000:41:10.2 domain=0x000d address=0x0 flags=0x0000]"), Some("a read of 0x0 by 0000:41:10.2")),
        (format!("{amd} device=41:10.2 domain=0x000d address=0xfd00 flags=0x0008]"), None),
        ("DMAR: [INTR-REMAP] Request device [00:05.0] fault index 0x1 [fault reason 0x25]".into(), None),
        ("DMAR: [DMA Write NO_PASID] Request device [".into(), None),
    ] {
        assert_eq!(read(&format!("3,812,5000,-;{message}")).as_deref(), fault, "{message}");
    }
    assert_eq!(read(&format!("11,812,5000,-;{intel}")), None);
}
