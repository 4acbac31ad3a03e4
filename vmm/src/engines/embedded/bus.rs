//! Routes a trapped access to the device at its address, without a lock.

use std::ops::Range;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

/// Offsets and sizes come from the guest. `data` starts as ones for a read.
pub trait BusDevice: Send + Sync {
    fn read(&self, _offset: u64, _data: &mut [u8]) {}
    fn write(&self, offset: u64, data: &[u8]);
}

type Entry = (Range<u64>, Arc<dyn BusDevice>);

#[derive(Default)]
pub struct Bus {
    entries: ArcSwap<Vec<Entry>>,
    changing: Mutex<()>,
}

/// A device's place on a bus, which it leaves when this is dropped.
pub struct Claim {
    bus: Arc<Bus>,
    start: u64,
}

impl Bus {
    /// `None` if another device has a part of the range.
    pub fn claim(self: &Arc<Self>, range: Range<u64>, device: Arc<dyn BusDevice>) -> Option<Claim> {
        let _changing = self.changing.lock();
        let mut entries = Vec::clone(&self.entries.load());
        if entries.iter().any(|(taken, _)| taken.start < range.end && range.start < taken.end) {
            return None;
        }
        let start = range.start;
        entries.push((range, device));
        self.entries.store(Arc::new(entries));
        Some(Claim { bus: self.clone(), start })
    }

    fn with_device(&self, address: u64, access: impl FnOnce(&dyn BusDevice, u64)) {
        let entries = self.entries.load();
        if let Some((range, device)) = entries.iter().find(|(range, _)| range.contains(&address)) {
            access(&**device, address - range.start);
        }
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        data.fill(0xff);
        self.with_device(address, |device, offset| device.read(offset, data));
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        self.with_device(address, |device, offset| device.write(offset, data));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let changing = self.bus.changing.lock();
        let mut entries = Vec::clone(&self.bus.entries.load());
        entries.retain(|(range, _)| range.start != self.start);
        let old = self.bus.entries.swap(Arc::new(entries));
        // The device goes last, because it may hold claims of its own.
        drop(changing);
        drop(old);
    }
}

#[test]
fn a_range_has_one_owner_until_its_claim_is_dropped() {
    struct Echo;
    impl BusDevice for Echo {
        fn read(&self, offset: u64, data: &mut [u8]) {
            data.fill(offset as u8);
        }
        fn write(&self, _: u64, _: &[u8]) {}
    }
    let (bus, mut byte) = (Arc::new(Bus::default()), [0]);
    let claim = bus.claim(16..32, Arc::new(Echo)).unwrap();
    assert!(bus.claim(31..40, Arc::new(Echo)).is_none());
    bus.read(20, &mut byte);
    assert_eq!(byte, [4]);
    drop(claim);
    bus.read(20, &mut byte);
    assert_eq!(byte, [0xff]);
}
