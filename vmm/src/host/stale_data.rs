//! MMIO Stale Data, by which a guest that has a device's registers can read what the CPU last moved
//! for others. Where no other mitigation clears the CPU's buffers anyway, older kernels do that only
//! for a VM that KVM knows to have a device. Only the VM's own process can tell KVM, and another VMM
//! sees nothing but vfio-user.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

pub const FINDING: &str =
    "on this CPU and kernel, MMIO Stale Data goes unmitigated for a device that another VMM has";
pub const FIX: &str = "use the embedded engine or a newer kernel, or set allow_mmio_stale_data = true in host.toml if its tenants trust each other";

/// A kernel that has this function goes by KVM's list of devices. Newer ones look at what a VM maps.
const OLD_TEST: &str = "kvm_arch_has_assigned_device";

fn is_unmitigated_under(root: &Path) -> bool {
    let clears_for = |name: &str| {
        let path = root.join("sys/devices/system/cpu/vulnerabilities").join(name);
        fs::read_to_string(path).is_ok_and(|state| state.starts_with("Mitigation: Clear"))
    };
    let has_old_test = || {
        let Ok(symbols) = File::open(root.join("proc/kallsyms")) else { return true };
        BufReader::new(symbols).lines().any(|line| line.map_or(true, |it| it.contains(OLD_TEST)))
    };
    clears_for("mmio_stale_data")
        && !["mds", "tsx_async_abort", "reg_file_data_sampling"].into_iter().any(clears_for)
        && has_old_test()
}

pub fn is_unmitigated() -> bool {
    is_unmitigated_under("/".as_ref())
}

#[test]
fn only_a_cpu_with_no_other_clearing_on_an_older_kernel_is_at_risk() {
    const CLEARS: &str = "Mitigation: Clear CPU buffers; SMT disabled";
    for (stale_data, taa, symbol, is_at_risk) in [
        (CLEARS, "Mitigation: TSX disabled", OLD_TEST, true),
        (CLEARS, CLEARS, OLD_TEST, false),
        (CLEARS, "Not affected", "kvm_arch_init_vm", false),
        ("Not affected", "Not affected", OLD_TEST, false),
    ] {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("sys/devices/system/cpu/vulnerabilities");
        [&folder, &root.path().join("proc")].iter().for_each(|it| fs::create_dir_all(it).unwrap());
        fs::write(folder.join("mmio_stale_data"), stale_data).unwrap();
        fs::write(folder.join("tsx_async_abort"), taa).unwrap();
        fs::write(root.path().join("proc/kallsyms"), format!("0 T {symbol}\t[kvm]\n")).unwrap();
        assert_eq!(is_unmitigated_under(root.path()), is_at_risk, "{stale_data} {taa} {symbol}");
    }
}
