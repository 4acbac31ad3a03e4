//! What happens to a tenant under traffic.

use ringfence_lab::{KIB, host};

use crate::tenant::{MEMLOCK, Tenant};

pub struct Disturbance {
    pub name: &'static str,
    pub weight: usize,
    pub apply: fn(&mut Tenant),
}

pub const DISTURBANCES: [Disturbance; 9] = [
    Disturbance { name: "switch", weight: 6, apply: switch },
    Disturbance { name: "reboot", weight: 1, apply: reboot },
    Disturbance { name: "unbind", weight: 1, apply: unbind_the_frontend },
    Disturbance { name: "reload", weight: 1, apply: reload_the_frontend },
    Disturbance { name: "offline", weight: 1, apply: take_a_vcpu_offline },
    Disturbance { name: "pressure", weight: 1, apply: press_on_memory },
    Disturbance { name: "no pinning", weight: 1, apply: refuse_to_pin },
    Disturbance { name: "kill", weight: 1, apply: Tenant::kill_and_launch },
    Disturbance { name: "leak check", weight: 1, apply: check_for_leaks },
];

/// Short idle times and small caps keep the caches turning over.
const POLICIES: [&str; 13] = [
    "direct-map",
    "single-use",
    "single-use,invalidation=deferred",
    "shared",
    "shared,invalidation=deferred",
    "persistent",
    "persistent,cap=512,idle=1s",
    "software",
    "software,idle=1s",
    "bounce",
    "bounce,idle=1s",
    "recycle",
    "recycle,idle=1s",
];

fn switch(tenant: &mut Tenant) {
    tenant.switch_to(fastrand::choice(POLICIES).unwrap());
}

/// The second way gives the driver no chance to stop its NIC.
fn reboot(tenant: &mut Tenant) {
    tenant.reboot(if fastrand::bool() { "reboot -f" } else { "echo b >/proc/sysrq-trigger" });
}

fn unbind_the_frontend(tenant: &mut Tenant) {
    tenant.guest.sh("(cd /sys/bus/virtio/drivers/ringfence; d=$(echo virtio*); echo $d >unbind && echo $d >bind)");
    tenant.set_devices_up();
}

fn reload_the_frontend(tenant: &mut Tenant) {
    tenant.guest.unload_frontend();
    tenant.guest.sh("modprobe ringfence");
    tenant.set_devices_up();
}

fn take_a_vcpu_offline(tenant: &mut Tenant) {
    for online in [0, 1, 0, 1] {
        tenant.guest.sh(&format!("echo {online} >/sys/devices/system/cpu/cpu1/online"));
        tenant.assert_traffic_goes_on();
    }
}

/// The guest fills its free pages with zeros, in which a stray DMA would show. Both kernels move what they can.
fn press_on_memory(tenant: &mut Tenant) {
    const COMPACT: &str = "echo 1 >/proc/sys/vm/compact_memory";
    let guest = &tenant.guest;
    let mib = guest.number("awk '/MemAvailable/ { print $2 }' /proc/meminfo") / KIB - 8;
    guest.sh(&format!(
        "mount -t tmpfs -o size=100% fill /mnt && dd if=/dev/zero of=/mnt/zeros bs=1M count={mib}"
    ));
    guest.sh(COMPACT);
    host::sh(COMPACT);
    tenant.assert_traffic_goes_on();
    let sums = guest
        .sh(&format!("dd if=/dev/zero bs=1M count={mib} 2>/dev/null | md5sum; md5sum </mnt/zeros"));
    let (expected, found) = sums.split_once('\n').unwrap();
    assert_eq!(found, expected, "something wrote to pages that it was not given");
    guest.sh("umount /mnt");
}

/// For a while, the host's kernel pins nothing more for it.
fn refuse_to_pin(tenant: &mut Tenant) {
    let pid = tenant.pid();
    host::sh(&format!(
        "prlimit --pid {pid} --memlock=0:; sleep 3; prlimit --pid {pid} --memlock={MEMLOCK}:"
    ));
    // A NIC whose restart fell into that time is down.
    tenant.set_devices_up();
}

fn check_for_leaks(tenant: &mut Tenant) {
    tenant.assert_holds_what_it_did_at_first();
    tenant.resume();
}
