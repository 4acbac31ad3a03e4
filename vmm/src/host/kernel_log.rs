//! The faults in the host's kernel log, which is the only place where an IOMMU reports them.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use ringfence_backend::iommu::status::{Direction, Fault};
use tokio::net::unix::pipe::Receiver;

use super::device::{DEVICES, names_in, pci_address};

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

/// Intel's reports have no PCI segment, nor do those of older kernels on AMD. Such an address stays
/// without one if several of the host's devices have it.
fn device(logged: &str, on_host: &[String]) -> Option<String> {
    let address = pci_address(logged)?;
    if logged.matches(':').count() == 2 {
        return Some(address);
    }
    let place = &address[address.find(':')?..];
    Some(match Vec::from_iter(on_host.iter().filter(|it| it.ends_with(place)))[..] {
        [] => address,
        [only] => only.clone(),
        _ => place[1..].into(),
    })
}

fn intel(message: &str, on_host: &[String]) -> Option<Fault> {
    let report = message.strip_prefix("DMAR: [DMA ")?;
    Some(Fault {
        device: device(after(report, "Request device [")?, on_host)?,
        address: hex(after(report, "fault addr ")?)?,
        direction: if report.starts_with("Write") { Direction::Write } else { Direction::Read },
    })
}

fn amd(message: &str, on_host: &[String]) -> Option<Fault> {
    let (source, report) = message.split_once("AMD-Vi: Event logged [IO_PAGE_FAULT")?;
    let named_first = || after(source, " ")?.strip_suffix(':');
    // Not in the middle of a line, where the kernel may be quoting somebody.
    let is_drivers = source.split(' ').count() == 3 && source.ends_with(": ");
    let logged = if source.is_empty() {
        after(report, "device=")
    } else {
        named_first().filter(|_| is_drivers)
    }?;
    let flags = hex(after(report, "flags=")?).filter(|flags| flags & AMD_INTERRUPT == 0)?;
    Some(Fault {
        device: device(logged, on_host)?,
        address: hex(after(report, "address=")?)?,
        direction: if flags & AMD_WRITE != 0 { Direction::Write } else { Direction::Read },
    })
}

/// Of a record as `/dev/kmsg` gives it.
pub(super) fn fault_in(record: &str, on_host: &[String]) -> Option<Fault> {
    let (head, message) = record.split_once(';')?;
    // A line that a program wrote never has the kernel's facility, which is 0.
    head.split(',').next()?.parse::<u32>().ok().filter(|priority| *priority < 8)?;
    intel(message, on_host).or_else(|| amd(message, on_host))
}

/// From the moment that it is opened.
pub fn open() -> io::Result<File> {
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    file.seek(SeekFrom::End(0))?;
    Ok(file)
}

/// Leaves the list as it is once a sandbox hides sysfs. Such a tenant gets no more devices.
pub fn list_devices(on_host: &mut Vec<String>) {
    let listed = names_in(DEVICES);
    if !listed.is_empty() {
        *on_host = listed;
    }
}

/// The log reads as a pipe does, a record at a time.
pub async fn next_fault(log: &Receiver, on_host: &mut Vec<String>) -> io::Result<Fault> {
    let mut record = vec![0; 8192];
    loop {
        // Not `read`, which takes a short read for the end of what is there.
        log.readable().await?;
        match log.try_read(&mut record) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(length) => {
                let record = String::from_utf8_lossy(&record[..length]);
                if fault_in(&record, &[]).is_some() {
                    list_devices(on_host);
                }
                if let Some(fault) = fault_in(&record, on_host) {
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
    let read = |record: &str| fault_in(record, &[]).map(|fault| fault.to_string());
    let intel = "DMAR: [DMA Write NO_PASID] Request device [00:05.0] fault addr 0x40000 [fault reason 0x05] PTE Write access is not set\n";
    let amd = "AMD-Vi: Event logged [IO_PAGE_FAULT";
    for (message, fault) in [
        (intel.into(), Some("a write to 0x40000 by 0000:00:05.0")),
        ("DMAR: [DMA Read] Request device [af:00.1] PASID ffffffff fault addr fe000 [fault reason 06]".into(), Some("a read of 0xfe000 by 0000:af:00.1")),
        (format!("vfio-pci 0001:41:00.0: {amd} domain=0x000d address=0x1f00 flags=0x0020]\n DEVICE=+pci"), Some("a write to 0x1f00 by 0001:41:00.0")),
        (format!("{amd} device=0000:41:10.2 domain=0x000d address=0x0 flags=0x0000]"), Some("a read of 0x0 by 0000:41:10.2")),
        (format!("{amd} device=41:10.2 domain=0x000d address=0xfd00 flags=0x0008]"), None),
        (format!("vfio-pci 0000:41:00.0: no '{amd} device=41:10.2 domain=0x000d address=0x0 flags=0x0000]'"), None),
        ("DMAR: [INTR-REMAP] Request device [00:05.0] fault index 0x1 [fault reason 0x25]".into(), None),
        ("DMAR: [DMA Write NO_PASID] Request device [".into(), None),
    ] {
        assert_eq!(read(&format!("3,812,5000,-;{message}")).as_deref(), fault, "{message}");
    }
    assert_eq!(read(&format!("11,812,5000,-;{intel}")), None);
}

#[test]
fn an_address_without_a_segment_is_of_the_only_device_that_has_it() {
    let on_host = ["0000:00:05.0", "0001:00:05.0", "0002:af:00.1"].map(String::from);
    let found =
        ["af:00.1", "00:05.0", "0001:00:05.0"].map(|logged| device(logged, &on_host).unwrap());
    assert_eq!(found, ["0002:af:00.1", "00:05.0", "0001:00:05.0"]);
}
