//! Block devices as they come.

use ringfence_lab::{Launch, host};

use crate::bad_input::assert_refused;

#[test]
fn a_disk_keeps_its_sector_size() {
    let _device = host::change(
        "modprobe loop; head -c 4M /dev/urandom >/tmp/4k.img; losetup -b 4096 /dev/loop0 /tmp/4k.img",
        "losetup -d /dev/loop0",
    );
    let launch = Launch::for_disks().with("--disk", "path=/dev/loop0");
    let guest = launch.boot("virtio_blk");
    assert_eq!(guest.number("cat /sys/block/vda/queue/logical_block_size"), 4096);
    guest.sh("dd if=/dev/urandom of=/dev/vda bs=4K seek=3 count=5 conv=fsync 2>&1");
    assert_eq!(guest.sh("md5sum </dev/vda"), host::sh("md5sum </tmp/4k.img"));
    guest.power_off();

    let twice = launch.with("--disk", "path=/dev/loop0").flag("--check");
    assert_refused(&twice, &[], ["is given twice", "keep one"]);
}
