//! All that a device can reach, by the page tables of the emulated host's VT-d. Root reads the host's
//! RAM through /proc/kcore.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::{PAGE, host};

/// The register that has the address of the root table.
const ROOT_TABLE_REGISTER: u64 = 0xfed9_0020;
const ADDRESS_BITS: u64 = 0x000f_ffff_ffff_f000;
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
const HUGE: u64 = 1 << 7;

/// A leaf of the tables, which takes one place in the IOTLB.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub address: u64,
    pub size: u64,
    pub is_writable: bool,
    host_phys: u64,
}

pub struct Reach {
    kcore: File,
    /// Each range of RAM, and where it starts in that file.
    ram: Vec<(std::ops::Range<u64>, u64)>,
    pub entries: Vec<Entry>,
}

fn words_at(file: &File, offset: u64, count: usize) -> Vec<u64> {
    let mut bytes = vec![0; 8 * count];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes.chunks(8).map(|word| u64::from_le_bytes(word.try_into().unwrap())).collect()
}

impl Reach {
    /// The device has to be on bus 0.
    pub fn of(device: &str) -> Self {
        let kcore = File::open("/proc/kcore").unwrap();
        // An ELF header has 8 words, and counts its segments in the last. A segment has 7.
        let count = words_at(&kcore, 0, 8)[7] as u16;
        let segments = words_at(&kcore, 64, 7 * usize::from(count));
        let ram = segments.chunks(7).filter(|it| it[0] as u32 == 1 && it[3] != u64::MAX);
        let ram = ram.map(|it| (it[3]..it[3] + it[4], it[1])).collect();
        let mut reach = Self { kcore, ram, entries: Vec::new() };

        let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
        let root = hex(&host::sh(&format!("busybox devmem {ROOT_TABLE_REGISTER} 64")));
        let function = (hex(&device[8..10]) << 3 | hex(&device[11..])) as usize;
        let contexts = reach.table(reach.table(root)[0]);
        let levels = (contexts[2 * function + 1] & 7) as u32 + 2;
        reach.walk(contexts[2 * function], levels, 0);
        reach
    }

    fn offset_of(&self, host_phys: u64) -> Option<u64> {
        let (range, offset) = self.ram.iter().find(|(range, _)| range.contains(&host_phys))?;
        Some(offset + host_phys - range.start)
    }

    fn table(&self, pointer: u64) -> Vec<u64> {
        words_at(&self.kcore, self.offset_of(pointer & ADDRESS_BITS).unwrap(), 512)
    }

    fn walk(&mut self, table: u64, level: u32, first: u64) {
        let size = PAGE << (9 * (level - 1));
        for (entry, index) in self.table(table).into_iter().zip(0..) {
            let (address, host_phys) = (first + index * size, entry & ADDRESS_BITS);
            if entry & (READABLE | WRITABLE) == 0 {
                continue;
            } else if level > 1 && entry & HUGE == 0 {
                self.walk(entry, level - 1, address);
            } else {
                let is_writable = entry & WRITABLE != 0;
                self.entries.push(Entry { address, size, is_writable, host_phys });
            }
        }
    }

    pub fn bytes_of(&self, entry: &Entry) -> Vec<u8> {
        let mut bytes = vec![0; entry.size as usize];
        self.kcore.read_exact_at(&mut bytes, self.offset_of(entry.host_phys).unwrap()).unwrap();
        bytes
    }

    /// The entries through which the device could read this text.
    pub fn with(&self, text: &str) -> Vec<Entry> {
        let has_it = |entry: &Entry| memchr::memmem::find(&self.bytes_of(entry), text.as_bytes());
        self.entries.iter().copied().filter(|entry| has_it(entry).is_some()).collect()
    }
}
