//! Tenants from the Debian packages, in the clean root that `ci/lab/install-debs` has made.

use ringfence_lab::host::{self, E1000E, EDU, IGB};
use ringfence_lab::{Launch, Nic};
use ringfence_policies::POLICIES;

mod coming_back;
mod container;
mod first_guest;
mod units;

const ROOT: &str = "/tmp/installed";

/// With the module that DKMS built, in the initramfs that the hook filled.
fn a_guest_runs_every_policy(release: &str) {
    let launch = Launch::new("persistent")
        .vcpus(2)
        .device(IGB)
        .device(E1000E)
        .device(EDU)
        .flag("--may-trap");
    let launch = launch.set("--kernel", &format!("{ROOT}/boot/vmlinuz-{release}"));
    let launch = launch.set("--initramfs", &format!("{ROOT}/boot/initrd.img-{release}"));
    let guest = launch.cmdline("rdinit=/usr/bin/guest-init").boot("virtio_pci igb");
    // The softdep makes the frontend load ahead of the stock driver, where the kernel has that.
    guest.sh("{ modprobe -q virtio_iommu || modprobe ringfence; } && modprobe e1000e");
    for (policy, address) in POLICIES.iter().zip([IGB, E1000E].iter().cycle()) {
        let nic = Nic::up(&guest, address);
        guest.switch_to(policy.name);
        nic.assert_carries_data();
        nic.down();
    }
    let nic = Nic::up(&guest, IGB);
    guest.nap();
    nic.change("true");
    nic.assert_carries_data();
    host::sh(&format!("ringfence snapshot {} /tmp/saved && rm -r /tmp/saved", guest.name));
    nic.assert_carries_data();
    guest.load_vfio();
    guest.assert_a_process_is_confined(EDU);
    guest.switch_to("persistent");
    let status = guest.status();
    assert_eq!(status.count("host/refused") + status.count("host/rejected"), 0, "{status:?}");
    guest.power_off();
    println!(
        "Linux {release}: every policy carries data, it wakes and parks, and VFIO confines a process"
    );
}

fn main() {
    host::sh(&format!(
        "modprobe -a loop overlay; mkdir -p {ROOT} /tmp/{{image,changes,work}}; mount -o loop,ro /lab/installed.img /tmp/image
        mount -t overlay -o lowerdir=/tmp/image,upperdir=/tmp/changes,workdir=/tmp/work overlay {ROOT}"
    ));
    let releases = host::sh(&format!("ls -v {ROOT}/lib/modules"));
    let releases: Vec<_> = releases.lines().collect();
    assert_eq!(releases.len(), 3, "{releases:?}");
    if std::env::args().nth(1).is_some_and(|word| word == "coming-back") {
        return coming_back::run();
    }
    let is_wanted = |part: &str| std::env::args().nth(1).is_none_or(|word| word == part);
    releases
        .iter()
        .filter(|_| is_wanted("kernels"))
        .for_each(|release| a_guest_runs_every_policy(release));
    is_wanted("first-guest").then(first_guest::run);
    is_wanted("units").then(|| units::run(releases[1]));
}
