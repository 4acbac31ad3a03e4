//! The small disk behind an assigned controller.

use crate::{Guest, host};

/// It ends with this many bytes that any test may write.
const SCRATCH: &str = "bs=512K count=1";

pub struct Disk<'a> {
    guest: &'a Guest,
    pub path: String,
}

impl<'a> Disk<'a> {
    pub fn of(guest: &'a Guest, host_address: &str) -> Self {
        Self::of_size(guest, host_address, 4 * crate::MIB)
    }

    /// Waits until the controller's driver has found it.
    pub fn of_size(guest: &'a Guest, host_address: &str, bytes: u64) -> Self {
        let (folder, sectors) = (guest.sysfs(host_address), bytes / 512);
        let address = folder.rsplit('/').next().unwrap();
        let find = format!(
            "for d in /sys/block/*; do readlink $d | grep -q {address} && grep -qx {sectors} $d/size && ls /dev/${{d##*/}}; done"
        );
        let path = guest.sh(&format!("until {find} | grep ^/dev; do sleep 0.2; done"));
        Self { guest, path }
    }

    /// Reads what the image starts with, and then random bytes that it has just written.
    #[track_caller]
    pub fn assert_carries_data(&self) {
        let Self { guest, path } = self;
        let read =
            guest.sh(&format!("dd if={path} bs=256K count=1 iflag=direct 2>/dev/null | md5sum"));
        assert_eq!(read, host::sh("seq 500000 | head -c 256K | md5sum"), "{path}");
        guest.sh("head -c 524288 /dev/urandom >/tmp/written");
        self.write("/tmp/written");
        guest.sh(&format!("{} | cmp - /tmp/written", self.read_back()));
    }

    /// The first 512 KiB of the file.
    pub fn write(&self, file: &str) {
        let path = &self.path;
        self.guest.sh(&format!("dd if={file} of={path} {SCRATCH} seek=7 conv=fsync 2>/dev/null"));
    }

    /// A command that prints them again, from the disk itself.
    pub fn read_back(&self) -> String {
        format!("dd if={} {SCRATCH} skip=7 iflag=direct 2>/dev/null", self.path)
    }

    /// Until the guest ends. `/tmp/wrong` gets a line for each read that differs from the first.
    pub fn start_endless_reads(&self) {
        let read = format!("dd if={} bs=64K count=2 iflag=direct 2>/dev/null | md5sum", self.path);
        self.guest.sh(&format!(
            ": >/tmp/wrong; first=$({read}); (while :; do [ \"$({read})\" = \"$first\" ] || echo >>/tmp/wrong; done &)"
        ));
    }
}
