//! docs/maintaining.md: the packaged units after a PCIe error, an upgrade and a reboot. It needs the narrow host.

use ringfence_lab::host::{self, E1000E_ON_A_PORT, IGB, IGB_VF};
use ringfence_lab::{Guide, wait_until};
use serde_json::Value;

use crate::ROOT;
use crate::container::Container;

const FILE: &str = "version = 1\nkernel = '/boot/idle.flat'\nmemory = '64M'\nstop_timeout = 1\n";

/// Waits until the tenant runs with both its devices in another process than this one, and returns that.
fn await_start(container: &Container, earlier: u64) -> u64 {
    let mut status = Value::Null;
    wait_until("the tenant runs", || {
        status =
            serde_json::from_str(&container.sh("ringfence status t1 --json")).unwrap_or_default();
        status["guest_state"] == "running" && status["pid"] != earlier
    });
    let mut devices = Vec::from_iter(
        status["devices"].as_array().unwrap().iter().map(|it| it["host_address"].as_str().unwrap()),
    );
    devices.sort();
    assert_eq!(devices, [IGB_VF, E1000E_ON_A_PORT]);
    assert!(vfs().contains("02:00:00:00:00:42"));
    status["pid"].as_u64().unwrap()
}

fn vfs() -> String {
    host::sh(&format!("ip link show $(ls {}/net)", host::sysfs(IGB)))
}

fn driver() -> String {
    host::sh(&format!("basename $(readlink {}/driver)", host::sysfs(E1000E_ON_A_PORT)))
}

pub fn run() {
    let guide = Guide::new(include_str!("../../docs/maintaining.md"));
    let devices =
        format!("devices = ['pf={IGB},mac=02:00:00:00:00:42', '{E1000E_ON_A_PORT},managed=on']");
    host::sh(&format!(
        "cp /lab/bare-metal/idle.flat {ROOT}/boot; modprobe e1000e; ringfence device release {E1000E_ON_A_PORT}"
    ));
    std::fs::write(format!("{ROOT}/etc/ringfence/tenants/t1.toml"), format!("{FILE}{devices}"))
        .unwrap();
    // The emulated e1000e has no reset that ringfence trusts.
    host::sh(&format!("cp /lab/host.toml {ROOT}/etc/ringfence"));
    let (igb, container) = (host::give_igb_to_the_host(), Container::boot());
    container.must(guide.block(0));
    let first = await_start(&container, 0);

    host::inject_pcie_error(1, 0);
    let second = await_start(&container, first);
    assert!(container.must("journalctl -u ringfence@t1").contains("has had a PCIe error"));

    container.must("cp /usr/bin/ringfence /usr/bin/new; mv /usr/bin/new /usr/bin/ringfence");
    wait_until("it needs a restart", || container.sh("ringfence list").contains("(restart)"));
    container.must(guide.block(2));
    await_start(&container, second);
    assert_eq!(container.must("ringfence status t1 | grep -c upgraded || true"), "0");

    // The control: any other end is final, and the devices go back even if everything is killed.
    container.must("systemctl kill --signal KILL ringfence@t1");
    wait_until("it has failed", || container.sh("systemctl is-failed ringfence@t1") == "failed");
    wait_until("the devices are back", || {
        driver() == "e1000e" && !vfs().contains("02:00:00:00:00:42")
    });
    assert!(container.sh(guide.block(1)).contains("as when it is killed"));

    // After a reboot, /run is empty, the PF is down and has no VFs, and each NIC is on its own driver.
    drop((container, igb));
    let (_igb, container) = (host::give_igb_to_the_host(), Container::boot());
    await_start(&container, 0);
    container.sh("systemctl stop ringfence@t1");
    assert_eq!(driver(), "e1000e");
    println!("an enabled tenant comes back with its devices after a PCIe error and after a reboot");
}
