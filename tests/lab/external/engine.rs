//! `ringfence run --engine cloud-hypervisor`, beyond what both engines do.

use std::path::Path;

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{Direction, Edu, Launch, MIB, Nic, PAGE, wait_until};

use crate::bad_input::assert_refused;

fn tenant() -> Launch {
    Launch::new("persistent").set("--engine", "cloud-hypervisor")
}

#[test]
fn its_own_flags_are_passed_on_and_dma_waits_for_the_frontend() {
    let launch = tenant();
    host::sh(
        "echo packed >/tmp/raw; truncate -s 1M /tmp/raw; qemu-img convert -O qcow2 /tmp/raw /tmp/qcow2",
    );
    let guest = launch
        .with("--disk", "path=/tmp/qcow2,image_type=qcow2")
        .with("--vsock", "cid=3,socket=/tmp/vsock")
        .device(EDU)
        .boot("virtio_blk edu");
    assert_eq!(guest.sh("head -n 1 /dev/vda"), "packed");
    assert!(Path::new("/tmp/vsock").exists());

    let edu = Edu::of(&guest, EDU);
    assert!(!edu.can_write(&edu.map_new_page()));
    // The stock driver finds no device without a VIOT, so it counts as none.
    guest.sh("modprobe virtio_iommu || true");
    wait_until("the log says so", || guest.process.errors().contains("has no frontend"));
    assert!(guest.status().text("reason").unwrap().contains("load ringfence.ko"));

    guest.process.send("reboot -f");
    guest.log_in("edu ringfence");
    let edu = Edu::of(&guest, EDU);
    assert!(edu.can_write(&edu.map_new_page()));
    assert_eq!(edu.run("interrupts", &[1, 5]), 5);
    guest.power_off();
}

#[test]
fn a_block_device_takes_a_discard_of_what_was_just_written() {
    let launch = tenant();
    let _device = host::change(
        "modprobe loop; truncate -s 8M /tmp/device.img; losetup /dev/loop0 /tmp/device.img",
        "losetup -d /dev/loop0",
    );
    let guest = launch.with("--disk", "path=/dev/loop0").boot("virtio_blk");
    guest.sh("dd if=/dev/urandom of=/dev/vda bs=1M count=1 oflag=direct; blkdiscard /dev/vda");
    guest.sh("cmp -n 1048576 /dev/vda /dev/zero");
    guest.power_off();
}

#[test]
fn a_cut_by_a_signal_to_a_terminals_whole_job_is_reported() {
    let launch = tenant();
    let launch = launch.set("--serial", "null").set("--console", "tty").set("--stop-timeout", "1s");
    let on_a_terminal = r#"exec script -qec "exec $(printf '%q ' "$@")" /dev/null"#;
    let mut terminal =
        launch.spawn_under(&["env", "SHELL=/bin/bash", "bash", "-c", on_a_terminal, "-"]);
    wait_until("it runs", || !host::sh("pgrep -w -x vcpu0 || true").is_empty());
    host::sh(&format!("kill -INT -- -$(pgrep -P {})", terminal.id()));
    assert_eq!(terminal.wait(), Some(4));
}

#[test]
fn what_cannot_work_is_refused_up_front() {
    let launch = tenant().device(EDU);
    let virtio_mem = "size=512M,hotplug_method=virtio-mem,hotplug_size=1G";
    for (launch, words) in [
        (launch.clone().set("--memory", virtio_mem), ["virtio-mem", "hotplug_method=acpi"]),
        (launch.clone().with("--balloon", "size=512M"), ["balloon", "make it smaller"]),
        (launch.with("--restore", "source_url=file:///tmp"), ["not protected", "vm.restore"]),
    ] {
        assert_refused(&launch, &[], words);
    }
}

#[test]
fn when_either_process_is_killed_under_traffic_both_end_and_dma_stops() {
    let launch = tenant().device(IGB);
    for (victim, code) in [("ringfence", None), ("cloud-hyperviso", Some(1))] {
        let mut guest = launch.boot("ringfence igb");
        Nic::up(&guest, IGB).start_endless_traffic();
        assert!(host::is_bus_master(IGB) && host::pinned_kib() > 0);
        host::sh(&format!("pkill -KILL -x {victim}"));
        assert_eq!(guest.process.wait(), code);
        super::fleet::assert_all_is_released(IGB);
    }
}

#[test]
fn ram_and_a_vcpu_that_were_added_later_do_not_get_in_the_way_of_a_switch() {
    let launch = tenant();
    let launch = launch.set("--memory", "size=512M,hotplug_size=1G");
    let launch = launch.set("--cpus", "boot=1,max=2");
    let launch =
        launch.set("--api-socket", "path=/tmp/resized.sock").cmdline("memhp_default_state=online");
    let guest = launch.device(IGB).boot("ringfence igb");
    let nic = Nic::up(&guest, IGB);
    host::sh("/lab/external/ch-remote --api-socket /tmp/resized.sock resize --memory 1G");
    let total = "awk '/MemTotal/ { print $2 }' /proc/meminfo";
    wait_until("the guest has the new RAM", || guest.number(total) > 800_000);
    host::sh("/lab/external/ch-remote --api-socket /tmp/resized.sock resize --cpus 2");
    guest.sh(
        "until echo 1 >/sys/devices/system/cpu/cpu1/online; do sleep 0.2; done; taskset -p 2 $$",
    );
    for policy in ["direct-map", "persistent", "shared", "bounce"] {
        guest.switch_to(policy);
        nic.change("true");
        nic.assert_carries_data();
    }
    assert_eq!(guest.status().count("host/refused"), 0);
    guest.power_off();
}

#[test]
fn added_ram_needs_no_more_requests_than_boot_ram() {
    let launch = tenant();
    for policy in ["persistent,idle=3600s", "direct-map"] {
        let launch =
            launch.clone().set("--policy", policy).set("--memory", "size=512M,hotplug_size=8G");
        let launch = launch
            .set("--api-socket", "path=/tmp/added.sock")
            .cmdline("memhp_default_state=online");
        let guest = launch.device(EDU).boot("ringfence edu");
        let edu = Edu::of(&guest, EDU);
        edu.run("mask", &[48]);
        host::sh("/lab/external/ch-remote --api-socket /tmp/added.sock resize --memory 1G");
        let mut phys = 0;
        wait_until("the guest uses its new RAM", || {
            phys = edu.alloc(1);
            phys >= 1 << 32
        });
        if policy == "direct-map" {
            wait_until("that is mapped too", || guest.status().count("pinned_bytes") >= 1024 * MIB);
        }
        let receive =
            || edu.changes(phys, || _ = edu.receive(phys, PAGE, Direction::FromDevice, 0));
        assert!(receive());
        let before = guest.status();
        assert!(receive() && receive());
        assert_eq!(guest.status().requests_since(&before), 0, "{policy}");
        guest.power_off();
    }
}

#[test]
fn an_existing_tap_is_taken() {
    let launch = tenant();
    let _tap = host::change(
        "modprobe tun; ip tuntap add tap7 mode tap; ip addr add 192.0.2.1/24 dev tap7; ip link set tap7 up",
        "ip link del tap7",
    );
    let guest = launch.with("--net", "tap=tap7").boot("virtio_net");
    guest.sh("guest-net-up eth0 192.0.2.2 192.0.2.1");
    guest.power_off();
}
