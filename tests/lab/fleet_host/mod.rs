//! Real fleet engines, set up with the files that ringfence ships for them.

use std::fs;
use std::path::Path;

use ringfence_lab::host;

mod containerd;
mod kata;
mod kubelet;
mod libvirt;

const HOST_CONFIG: &str = "/etc/ringfence/host.toml";

fn write(path: &str, text: &str) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// As the package and the manual have it. No engine passes our environment on.
fn install_stand_in(cloud_hypervisor: &str, more_settings: &str) {
    host::sh(
        "mkdir -p /usr/lib/ringfence; cp /lab/bin/ringfence /usr/bin; ln -sf ../../bin/ringfence /usr/lib/ringfence/cloud-hypervisor",
    );
    write(
        HOST_CONFIG,
        &format!("version = 1\ncloud_hypervisor = '{cloud_hypervisor}'\n{more_settings}"),
    );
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
