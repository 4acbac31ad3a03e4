//! `ringfence serve`, with QEMU as the vfio-user client.

use std::collections::BTreeMap;
use std::process::Command;

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{CMDLINE, Edu, Guest, Nic, Process};
use rustix::process::Signal;
use serde_json::json;

use crate::any_engine::density::resize;
use crate::any_engine::fault_matrix::{inside_the_guest, manuals_rows, patient};

const QEMU_ROOT: &str = "/opt/backports";

fn serve(name: &str, flags: &[&str]) -> Process {
    let devices = [IGB, EDU].map(|address| format!("path={}", host::sysfs(address)));
    Process::spawn(
        Command::new("ringfence")
            .args(["serve", "--name", name, "--stop-timeout", "2s"])
            .args(flags)
            .arg("--device")
            .args(devices),
    )
}

fn start_qemu(server: &Process, accelerator: &str, kernel: &str) -> Process {
    let mut qemu = Command::new(format!("{QEMU_ROOT}/usr/bin/qemu-system-x86_64"));
    qemu.env("LD_LIBRARY_PATH", format!("{QEMU_ROOT}/usr/lib/x86_64-linux-gnu"));
    let machine = "-M q35,memory-backend=ram -cpu host -nodefaults -display none \
        -serial stdio -object memory-backend-memfd,id=ram,size=512M,share=on -L /usr/share/seabios \
        -initrd /lab/guest.cpio -append";
    qemu.args(["-accel", accelerator, "-kernel", kernel]).args(machine.split_whitespace());
    // For a Xen guest, QEMU would unplug the NIC as if it were an emulated one.
    qemu.arg(format!("{CMDLINE} xen_emul_unplug=never"));
    for offer in server.expect("\n").split(' ').skip(1) {
        let keys: BTreeMap<_, _> =
            offer.split(',').filter_map(|pair| pair.split_once('=')).collect();
        let slot = format!("{:x}", keys["pci_device_id"].parse::<u8>().unwrap());
        let socket = json!({ "type": "unix", "path": keys["socket"] });
        let device = json!({ "driver": "vfio-user-pci", "socket": socket, "addr": slot });
        qemu.arg("-device").arg(device.to_string());
    }
    Process::spawn(&mut qemu)
}

#[test]
fn another_vmm_gets_protected_devices() {
    let mut server = serve("served", &[]);
    let guest = Guest::new("served", start_qemu(&server, "kvm", "/boot/vmlinux"));
    guest.log_in("edu igb");
    let edu = Edu::of(&guest, EDU);
    assert!(!edu.can_write(&edu.map_new_page()), "DMA is blocked until the frontend is there");
    assert!(guest.status().text("reason").unwrap().contains("load ringfence.ko"));

    guest.sh("modprobe ringfence");
    Nic::up(&guest, IGB).assert_carries_data();
    let (buffer, other) = (edu.map_new_page(), edu.alloc(1));
    assert!(edu.can_write(&buffer) && !edu.write_lands(buffer.aim_at(other), other));

    let (code, reason) = resize(&guest, "256M");
    assert!(code == 3 && reason.contains("cannot see all that this VMM has"), "{code} {reason}");

    // A stop takes the devices' DMA away, even from a VMM that outstays the timeout.
    assert!(host::is_bus_master(EDU) && host::pinned_kib() > 0);
    server.signal(Signal::TERM);
    assert_eq!(server.wait(), Some(4));
    assert!(!host::is_bus_master(EDU) && !host::is_bus_master(IGB));
    assert_eq!(
        host::sh("cd /run/ringfence; echo served*"),
        "served.last-console served.last-status"
    );
}

mod long {
    use super::*;

    #[test]
    fn a_xen_guest_passes_the_fault_matrix_and_its_switches() {
        let server = serve("xen", &["--may-trap", "--policy", "direct-map"]);
        // From a vmlinux, it would be a PVH guest.
        let qemu =
            start_qemu(&server, "kvm,xen-version=0x40011,kernel-irqchip=split", "/boot/bzImage");
        let guest = Guest::new("xen", qemu);
        guest.log_in("ringfence edu igb");
        assert_eq!(guest.sh("cat /sys/hypervisor/type /sys/hypervisor/guest_type"), "xen\nHVM");
        let nic = Nic::up(&guest, IGB);
        for row in manuals_rows() {
            guest.switch_to(&patient(row.policy));
            let inside = inside_the_guest(&row.edu(&guest), row.policy.contains("deferred"));
            assert_eq!(inside, row.cells[..7], "{}", row.policy);
            nic.change("true");
            nic.assert_carries_data();
        }
        guest.power_off();
    }
}
