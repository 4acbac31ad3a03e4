//! A host that runs out of room under a guest's disk. The write waits, and is not lost.

use ringfence_lab::{Guest, Launch, host, wait_until};

const FILL: &str =
    "fallocate -l $(($(df --output=avail -B1 /mnt | tail -n 1) - 2000000)) /mnt/other";

/// Left to the guest, the inode tables would take up room at a time of their own.
fn format(disk: &str) -> String {
    format!("mke2fs -q -t ext4 -E lazy_itable_init=0 {disk} 64M")
}

fn image_on_tmpfs() -> host::Changed {
    let script = format!("mount -t tmpfs -o size=80M small /mnt; {}", format("/mnt/sparse.img"));
    host::change(&script, "umount -l /mnt")
}

fn with_disk(disk: &str) -> Launch {
    Launch::for_disks().with("--disk", &format!("path={disk}"))
}

fn full_disks(guest: &Guest) -> String {
    guest.status().0["full_disks"].to_string()
}

/// Returns the guest in the middle of its write, and the sum of what it writes.
fn stall(launch: &Launch, disk: &str, fill: &str) -> (Guest, String) {
    let guest = launch.boot("virtio_blk crc32c_generic ext4");
    let sum = guest.sh("mount -t ext4 /dev/vda /mnt; yes $(head -c 99 /dev/urandom | md5sum) | head -c 20000000 >/tmp/file; md5sum </tmp/file");
    host::sh(fill);
    guest.process.send("cp /tmp/file /mnt && umount /mnt");
    wait_until("status says so", || full_disks(&guest) == format!("[{disk:?}]"));
    wait_until("an event says so", || guest.events().contains("disk-full"));
    (guest, sum)
}

fn assert_is_whole(disk: &str, sum: &str) {
    host::sh(&format!("e2fsck -fn {disk}"));
    assert_eq!(host::sh(&format!("debugfs -R 'cat file' {disk} | md5sum")), sum);
}

fn assert_a_write_waits(launch: &Launch, disk: &str, fill: &str, make_room: &str) {
    let (guest, sum) = stall(launch, disk, fill);
    host::sh(make_room);
    guest.process.expect("@status 0@\n");
    assert_eq!(full_disks(&guest), "[]");
    wait_until("an event says so", || guest.events().contains("disk-has-room"));
    guest.power_off();
    assert_is_whole(disk, &sum);
}

#[test]
fn a_write_waits_while_the_hosts_file_system_is_full() {
    let (_small, disk) = (image_on_tmpfs(), "/mnt/sparse.img");
    assert_a_write_waits(&with_disk(disk), disk, FILL, "rm /mnt/other");
}

mod long {
    use super::*;

    /// With its API open, cloud-hypervisor writes the disk itself.
    fn launches(disk: &str) -> Vec<Launch> {
        let launch = with_disk(disk);
        let with_api = launch.clone().set("--api-socket", "path=/tmp/full.sock");
        [launch.clone()].into_iter().chain((!launch.is_embedded()).then_some(with_api)).collect()
    }

    #[test]
    fn on_btrfs() {
        let disk = "/mnt/sparse.img";
        for launch in launches(disk) {
            let _btrfs = host::change(
                &format!(
                    "modprobe -a loop crc32c_generic btrfs; truncate -s 400M /tmp/btrfs.img
                    mkfs.btrfs -qf /tmp/btrfs.img; mount -o loop /tmp/btrfs.img /mnt; {}; sync",
                    format(disk)
                ),
                "umount -l /mnt; rm /tmp/btrfs.img",
            );
            assert_a_write_waits(&launch, disk, FILL, "rm /mnt/other; sync");
        }
    }

    #[test]
    fn on_a_thin_volume() {
        let pool = |mib: u64| {
            let table = "thin-pool /dev/loop0 /dev/loop1 128 0 1 error_if_no_space";
            format!("--noudevsync pool --table '0 {} {table}'", mib * 2048)
        };
        let disk = "/dev/mapper/thin";
        let _thin = host::change(
            &format!(
                "modprobe -a loop crc32c_generic dm_thin_pool; truncate -s 80M /tmp/pool.{{0,1}}
                for n in 0 1; do losetup /dev/loop$n /tmp/pool.$n; done
                dmsetup create {}; dmsetup mknodes; dmsetup message pool 0 'create_thin 0'
                dmsetup create --noudevsync thin --table '0 131072 thin /dev/mapper/pool 0'
                dmsetup mknodes; {}",
                pool(16),
                format(disk)
            ),
            "dmsetup remove --noudevsync --retry thin pool; dmsetup mknodes; losetup -D; rm /tmp/pool.?",
        );
        let grow = format!("dmsetup reload {}; dmsetup resume --noudevsync pool", pool(80));
        assert_a_write_waits(&with_disk(disk), disk, "true", &grow);
    }

    #[test]
    fn a_stop_waits_for_the_write() {
        let disk = "/mnt/sparse.img";
        for launch in launches(disk) {
            let _small = image_on_tmpfs();
            let (mut guest, sum) = stall(&launch.cmdline("obey_button=1"), disk, FILL);
            guest.process.signal(rustix::process::Signal::TERM);
            // Longer than a guest that ignores its button gets.
            assert_eq!(guest.process.wait_for(std::time::Duration::from_secs(35)), None);
            host::sh("rm /mnt/other");
            assert_eq!(guest.process.wait(), Some(0), "{}", guest.process.errors());
            assert_is_whole(disk, &sum);
        }
    }

    #[test]
    fn zeros_for_a_whole_disk_need_no_room() {
        let _small = host::change(
            "mount -t tmpfs -o size=80M small /mnt; head -c 8M /dev/urandom >/mnt/large.img; truncate -s 4G /mnt/large.img",
            "umount -l /mnt",
        );
        let launch = with_disk("/mnt/large.img").set("--initramfs", "/lab/life.cpio");
        // The embedded engine offers no such request, so its guest makes ordinary writes.
        if launch.is_embedded() {
            let guest = launch.boot("virtio_blk");
            return assert_eq!(guest.number("cat /sys/block/vda/queue/write_zeroes_max_bytes"), 0);
        }
        let guest = launch.set("--memory", "size=512M").boot("virtio_blk");
        guest.sh("/bin/blkdiscard -f --zeroout /dev/vda 2>&1");
        guest.power_off();
        host::sh("cmp -n 16M /mnt/large.img /dev/zero");
    }
}
