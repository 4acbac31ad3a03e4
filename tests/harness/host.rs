//! The emulated host, as `ci/lab/boot-host` builds it.

use std::fs::File;
use std::path::Path;
use std::process::Command;

pub const IGB: &str = "0000:00:03.0";
pub const E1000E: &str = "0000:00:04.0";
pub const EDU: &str = "0000:00:05.0";
pub const SECOND_EDU: &str = "0000:00:06.0";
/// Two functions in one IOMMU group.
pub const EDU_PAIR: [&str; 2] = ["0000:00:07.0", "0000:00:07.1"];
/// A virtio NIC and an edu device in one IOMMU group, so that the second can go wherever the NIC can.
pub const NIC_WITH_EDU: [&str; 2] = ["0000:00:16.0", "0000:00:16.1"];
/// A device that exists while [`make_virtual_function`] lasts.
pub const IGB_VF: &str = "0000:00:13.0";
/// A virtio-serial device with 32 MSI-X vectors.
pub const WIDE: &str = "0000:00:08.0";

/// Only the narrow host has this one. It is on bus 1, whose port reports PCIe errors.
pub const E1000E_ON_A_PORT: &str = "0000:01:00.0";

pub const VMXNET3: &str = "0000:00:0c.0";
pub const VIRTIO_NET: &str = "0000:00:0d.0";
pub const E1000: &str = "0000:00:18.0";
pub const RTL8139: &str = "0000:00:19.0";
/// Neither driver is in the frontend's table. The second has a disk like [`NVME`]'s.
pub const PCNET: &str = "0000:00:0e.0";
pub const MEGARAID: &str = "0000:00:0f.0";
/// Both have a disk like [`NVME`]'s. The first also has one of 512 MiB, for swap.
pub const AHCI: &str = "0000:00:1a.0";
pub const XHCI: &str = "0000:00:1b.0";

/// An NVMe disk, which is the file [`NVME_IMAGE`] and starts with the output of `seq`.
/// The controller has a second namespace, with protection information.
pub const NVME: &str = "0000:00:09.0";
pub const NVME_IMAGE: &str = "/lab/nvme.img";

/// The path of a program from no registry. `ci/lab/lab` skips the tests whose variables are not set.
pub fn external(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("this test needs {variable}"))
}

/// `ringfence list` gives a tenant only a moment to answer, so one call can miss it.
#[track_caller]
pub fn await_listed(text: &str) {
    crate::wait_until(&format!("the list has {text:?}"), || {
        sh("ringfence list || true").contains(text)
    });
}

/// The memory that every process has pinned, in KiB.
pub fn pinned_kib() -> u64 {
    let sum =
        "cat /proc/[0-9]*/status 2>/dev/null | awk '/VmLck|VmPin/ { sum += $2 } END { print sum }'";
    sh(sum).parse().unwrap()
}

/// What a process holds: its descriptors, its threads, and the KiB that it has pinned.
pub fn holdings(pid: u64) -> [u64; 3] {
    let entries = |name| std::fs::read_dir(format!("/proc/{pid}/{name}")).unwrap().count() as u64;
    [entries("fd"), entries("task"), pinned_bytes(pid) >> 10]
}

pub fn pinned_bytes(pid: u64) -> u64 {
    process_bytes(pid, &["VmLck", "VmPin"])
}

/// The sum of these lines of a process's status in /proc.
pub fn process_bytes(pid: u64, keys: &[&str]) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let lines = status.lines().filter(|line| keys.iter().any(|key| line.starts_with(key)));
    lines.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum::<u64>() << 10
}

/// The clock ticks that all vCPUs have run for.
pub fn vcpu_ticks() -> u64 {
    let sum = "cat /proc/[0-9]*/task/*/stat 2>/dev/null | awk '$2 ~ /^.vcpu/ { sum += $14 + $15 } END { print sum }'";
    sh(sum).parse().unwrap()
}

/// The pages of all IOMMU page tables.
pub fn iommu_table_pages() -> u64 {
    let count =
        "echo 1 >/proc/sys/vm/stat_refresh; awk '/^nr_iommu_pages/ { print $2 }' /proc/vmstat";
    sh(count).parse().unwrap()
}

/// What `--host-iommu auto` should choose for root.
pub fn preferred_iommu() -> &'static str {
    if Path::new("/dev/iommu").exists() { "iommufd" } else { "type1" }
}

/// Whether a process holds the device.
pub fn is_in_use(address: &str) -> bool {
    let group = std::fs::read_link(format!("{}/iommu_group", sysfs(address))).unwrap();
    File::open(Path::new("/dev/vfio").join(group.file_name().unwrap())).is_err()
}

pub fn is_bus_master(address: &str) -> bool {
    std::fs::read(format!("{}/config", sysfs(address))).unwrap()[4] & 4 != 0
}

pub fn sysfs(address: &str) -> String {
    format!("/sys/bus/pci/devices/{address}")
}

/// Runs a shell script that must succeed, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    let output = Command::new("bash").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

/// A command's exit code, and its JSON.
pub fn ringfence(line: &str) -> (i32, serde_json::Value) {
    let output = Command::new("ringfence").args(line.split(' ')).arg("--json").output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

/// A change to the host, which a second script undoes when this is dropped.
pub struct Changed(String);

pub fn change(script: &str, undo: &str) -> Changed {
    sh(script);
    Changed(undo.into())
}

impl Drop for Changed {
    fn drop(&mut self) {
        sh(&self.0);
    }
}

/// Gives the igb to the host's own driver, as after a boot: it is down, and has no virtual function.
pub fn give_igb_to_the_host() -> [Changed; 2] {
    let (unbound, igb) = (unbind(IGB), sysfs(IGB));
    let await_leases = "while ls /run/ringfence-devices/*.lease 2>/dev/null; do ringfence device tidy; sleep 0.2; done";
    let undo = format!("timeout 60 sh -c '{await_leases}'; echo 0 >{igb}/sriov_numvfs; rmmod igb");
    [change("modprobe igb", &undo), unbound]
}

/// Gives the igb to the host's own driver, and a virtual function of it to vfio-pci.
pub fn make_virtual_function() -> [Changed; 2] {
    make_virtual_functions(1)
}

pub fn make_virtual_functions(count: u64) -> [Changed; 2] {
    let (given, igb) = (give_igb_to_the_host(), sysfs(IGB));
    sh(&format!(
        "echo {count} >{igb}/sriov_numvfs; link=$(ls {igb}/net)
        ip link set $link mtu 9000 up; until grep -qx 1 {igb}/net/$link/carrier; do sleep 0.2; done"
    ));
    given
}

/// Makes the kernel report a PCIe error that cannot be corrected.
pub fn inject_pcie_error(bus: u32, slot: u32) {
    const COMPLETER_ABORT: u32 = 1 << 15;
    sh("modprobe aer_inject");
    let address = bus | slot << 8;
    // Then what cannot and what can be corrected, the header, and the segment.
    let error = [address, COMPLETER_ABORT, 0, 0, 0, 0, 0, 0];
    std::fs::write("/dev/aer_inject", error.map(u32::to_le_bytes).concat()).unwrap();
}

/// The script has `r OFFSET [VALUE]` for an edu device's registers, and `run COMMAND` for a transfer.
fn drive_edu(address: &str, script: &str) -> String {
    sh(&format!(
        "bar=$(head -c 18 {}/resource); r() {{ busybox devmem $((bar + $1)) 64 $2; }}
        run() {{ r 0x90 8; r 0x98 $1; for try in $(seq 200); do [ $(($(r 0x98))) = $1 ] || return 0; done; false; }}
        {script}",
        sysfs(address)
    ))
}

/// Has an edu device write a word of zeros behind its driver's back: to `target`, or else where
/// it wrote last.
pub fn make_edu_write(address: &str, target: Option<u64>) {
    let aim = target.map_or(String::new(), |target| format!("r 0x88 {target};"));
    drive_edu(address, &format!("{aim} r 0x80 0x40800; run 3"));
}

/// Has it read a word from where it wrote last, and then write zeros there.
pub fn make_edu_read_and_write_again(address: &str) {
    drive_edu(
        address,
        "at=$(r 0x88); r 0x80 $at; r 0x88 0x40000; run 1; r 0x80 0x40800; r 0x88 $at; run 3",
    );
}

/// Has it write zeros this far past where it wrote last.
pub fn make_edu_write_further(address: &str, bytes: u64) {
    drive_edu(address, &format!("r 0x88 $(($(r 0x88) + {bytes})); r 0x80 0x40800; run 3"));
}

/// Has it read a word this far past where it read last.
pub fn make_edu_read_further(address: &str, bytes: u64) {
    drive_edu(address, &format!("r 0x80 $(($(r 0x80) + {bytes})); r 0x88 0x40000; run 1"));
}

/// For the tenants that start meanwhile.
pub fn allow_mappings(count: u32) -> Changed {
    let file = "/sys/module/vfio_iommu_type1/parameters/dma_entry_limit";
    change(
        &format!("echo {count} >{file}"),
        &format!("echo {} >{file}", sh(&format!("cat {file}"))),
    )
}

/// Takes a device from vfio-pci.
pub fn unbind(address: &str) -> Changed {
    let driver = "/sys/bus/pci/drivers/vfio-pci";
    change(&format!("echo {address} >{driver}/unbind"), &format!("echo {address} >{driver}/bind"))
}
