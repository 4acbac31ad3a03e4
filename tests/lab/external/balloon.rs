//! cloud-hypervisor's own balloon beside ringfence's, and its API for ours.

use std::process::Command;

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{CMDLINE, Edu, Guest, MIB, Nic, Process, REPORTING, wait_until};
use serde_json::json;

use super::fleet::{self, SOCKET, remote};

/// `serve` knows its VMM by the socket on that command line. A link hides it, for the control.
fn serve_and_boot(real: &str, is_stock: bool, is_hidden: bool) -> (Process, Guest) {
    let balloon = |is_wanted: bool| ["--balloon", REPORTING].into_iter().filter(move |_| is_wanted);
    let mut serve = Command::new("ringfence");
    serve.args("serve --name served --policy persistent,idle=3600s --device".split(' ')).arg(EDU);
    let server = Process::spawn(serve.args(balloon(!is_stock)));
    let mut offers = server.expect("\n");
    if is_hidden {
        host::sh("ln -sfn /run/ringfence /tmp/hidden");
        offers = offers.replace("/run/ringfence", "/tmp/hidden");
    }
    let mut vmm = Command::new(real);
    let machine = "--kernel /boot/vmlinux --initramfs /lab/guest.cpio --memory size=512M,shared=on --serial tty --console off";
    vmm.args(machine.split(' ')).args(["--cmdline", CMDLINE]).args(balloon(is_stock));
    (server, Guest::new("served", Process::spawn(vmm.args(offers.split(' ')))))
}

#[test]
fn serve_refuses_a_vmm_that_has_its_own_balloon() {
    let real = host::external("CLOUD_HYPERVISOR");
    let (mut server, guest) = serve_and_boot(&real, true, false);
    let (code, errors) = (server.wait(), server.errors());
    assert!(code == Some(1) && errors.contains("the VMM's own --balloon"), "{code:?} {errors}");
    drop(guest);
    fleet::assert_all_is_released(EDU);
}

fn device_follows_its_page(real: &str, is_stock: bool) -> bool {
    let (server, guest) = serve_and_boot(real, is_stock, is_stock);
    guest.log_in("ringfence virtio_balloon edu");
    let follows = Edu::of(&guest, EDU).reaches_a_block_that_was_given_back();
    drop((guest, server));
    fleet::assert_all_is_released(EDU);
    follows
}

#[test]
fn the_stock_balloon_makes_a_device_write_to_a_replaced_page_and_ours_does_not() {
    let real = host::external("CLOUD_HYPERVISOR");
    assert!(!device_follows_its_page(&real, true), "the control shows no corruption");
    assert!(device_follows_its_page(&real, false));
}

#[test]
fn the_apis_balloon_is_ours_so_a_device_can_come_later() {
    let mut command = fleet::stand_in();
    let guest = fleet::start(command.args(["--api-socket", SOCKET]));
    let vm = json!({
        "payload": fleet::payload(""),
        "balloon": { "size": 0, "free_page_reporting": true },
        "serial": { "mode": "Tty" },
        "console": { "mode": "Off" },
    });
    std::fs::write("/tmp/stand-in/vm.json", vm.to_string()).unwrap();
    remote("create /tmp/stand-in/vm.json");
    remote("boot");
    guest.log_in("ringfence igb");
    remote(&format!("add-device path={}", host::sysfs(IGB)));
    wait_until("the guest reports", || guest.status().0["balloon"]["reporting"] == true);

    remote("resize --balloon 128M");
    wait_until("the guest follows", || remote("info")["memory_actual_size"] == 384 * MIB);
    assert_eq!(remote("info")["config"]["balloon"]["size"], 128 * MIB);
    assert!(!fleet::try_remote("resize --balloon 512M").status.success());
    // The tenant's own socket has the route too.
    host::sh(&format!(
        "/lab/external/ch-remote --api-socket /run/ringfence/{}.sock resize --balloon 0",
        guest.name
    ));
    wait_until("the guest has it back", || remote("info")["memory_actual_size"] == 512 * MIB);
    Nic::up(&guest, IGB).assert_carries_data();
    guest.power_off();
}
