//! Real fleet engines, set up with the files that ringfence ships for them.

use std::fs;
use std::path::Path;

use ringfence_lab::host;

mod containerd;
mod kata;
mod libvirt;

const HOST_CONFIG: &str = "/etc/ringfence/host.toml";
pub const NODE: &str = include_str!("node.sh");
/// For a pod, as a lab guest has on its console.
pub const SHELL: &str = "echo lab guest ready; exec sh -i 2>&1";

fn write(path: &str, text: &str) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// As the package and the manual have it. No engine passes our environment on.
fn install_stand_in(cloud_hypervisor: &str) {
    host::sh(&format!("{NODE}install_ringfence"));
    write(HOST_CONFIG, &format!("version = 1\ncloud_hypervisor = '{cloud_hypervisor}'\n"));
}

fn tenants() -> Vec<String> {
    let list = host::ringfence("list").1;
    list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
}

fn assert_nothing_is_left(device: &str) {
    ringfence_lab::wait_until("every process has ended", || {
        host::sh(
            "pgrep -c -r RSD -x 'ringfence|exe|cloud-hyperviso|virtiofsd|containerd-shim' || true",
        ) == "0"
    });
    assert!(
        !host::is_in_use(device)
            || !Path::new(&format!("{}/vfio-dev", host::sysfs(device))).exists()
    );
    assert_eq!(
        (host::pinned_kib(), host::sh("ls -A -I '*.last-*' /run/ringfence")),
        (0, "".into())
    );
}
