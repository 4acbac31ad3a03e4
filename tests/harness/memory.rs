//! Memory: a guest that uses it, and a host that is short of it.

use crate::host::{self, Changed};
use crate::{Guest, Launch, MIB};

/// As the value of `--balloon`.
pub const REPORTING: &str = "size=0,free_page_reporting=on";

impl Guest {
    /// Keeps so many MiB of zeros in a file of this name.
    pub fn use_memory(&self, name: &str, mib: u64) {
        self.mount_memory();
        self.sh(&format!("dd if=/dev/zero of=/memory/{name} bs=1M count={mib} 2>&1"));
    }

    /// The same with bytes that [`Self::assert_memory_is_intact`] knows. They compress well.
    pub fn use_checked_memory(&self, mib: u64) {
        self.mount_memory();
        self.sh("for n in $(seq 256); do printf \"%-4096s\" $n.$RANDOM; done >/memory/pattern");
        self.sh(&format!("for n in $(seq {mib}); do cat /memory/pattern; done >/memory/checked"));
        self.sh("md5sum /memory/checked >/tmp/checked.md5");
    }

    #[track_caller]
    pub fn assert_memory_is_intact(&self) {
        self.sh("md5sum -c /tmp/checked.md5");
    }

    pub fn free_memory(&self, name: &str) {
        self.sh(&format!("rm /memory/{name}"));
    }

    pub fn total_mib(&self) -> u64 {
        self.number("awk '/MemTotal/ { print $2 }' /proc/meminfo") / 1024
    }

    fn mount_memory(&self) {
        self.sh("[ -e /memory ] || { mkdir /memory; mount -t tmpfs -o size=100% memory /memory; }");
    }

    /// By the tenant's account, which is up to some seconds old.
    pub fn resident_mib(&self) -> u64 {
        crate::wait_until("it is measured", || self.status().0["host_memory"].is_object());
        self.status().count("host_memory/resident_bytes") / MIB
    }
}

/// The host's only swap, until this is dropped.
pub fn add_zram(size: &str) -> Changed {
    host::change(
        &format!(
            "modprobe zram; echo {size} >/sys/block/zram0/disksize; mkswap -q /dev/zram0; swapon /dev/zram0"
        ),
        "swapoff /dev/zram0; rmmod zram",
    )
}

/// A cgroup of the host. Drop it after its guest.
pub struct Cgroup {
    folder: String,
    _made: Changed,
}

impl Cgroup {
    pub fn new(name: &str) -> Self {
        let folder = format!("/sys/fs/cgroup/{name}");
        let _made = host::change(
            &format!("echo +memory +io >/sys/fs/cgroup/cgroup.subtree_control; mkdir {folder}"),
            &format!(
                "echo 1 >{folder}/cgroup.kill; until rmdir {folder} 2>/dev/null; do sleep 0.1; done"
            ),
        );
        Self { folder, _made }
    }

    pub fn set(&self, file: &str, value: &str) {
        host::sh(&format!("echo '{value}' >{}/{file}", self.folder));
    }

    /// A file's number, or with a key, that of a line in it.
    pub fn count(&self, file: &str, key: &str) -> u64 {
        let pick = format!(
            "awk '\"{key}\" == \"\" || $1 == \"{key}\" {{ print $NF }}' {}/{file}",
            self.folder
        );
        host::sh(&pick).parse().unwrap()
    }

    /// The kernel's own account of the memory of processes in it.
    pub fn used_mib(&self) -> u64 {
        (self.count("memory.stat", "anon") + self.count("memory.stat", "shmem")) / MIB
    }

    /// As [`Launch::boot`].
    pub fn boot(&self, launch: &Launch, modules: &str) -> Guest {
        let enter = format!("echo $$ >{}/cgroup.procs && exec \"$@\"", self.folder);
        launch.boot_under(&["sh", "-c", &enter, "-"], modules)
    }
}
