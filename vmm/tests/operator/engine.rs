//! The cloud-hypervisor engine's own code: a guest's life, the REST API, and vfio-user.

use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

use crate::fleet::{Fleet, Running, wait_until};

const RAM: u64 = 64 << 20;
/// The device and vendor ids of a virtio-iommu.
const IOMMU_IDS: &str = "10571af4";

fn with_api(fleet: &Fleet, version: &str, flags: &str) -> Running {
    let line = format!("run --name t1 --engine cloud-hypervisor --api-socket api.sock{flags}");
    let tenant = Running(fleet.command(&line).env("FAKE_VERSION", version).spawn().unwrap());
    wait_until(|| UnixStream::connect(fleet.path("api.sock")).is_ok());
    tenant
}

fn put(fleet: &Fleet, action: &str, body: Value) -> (u16, String) {
    fleet.request_on("api.sock", "PUT", &format!("/api/v1/{action}"), &body.to_string())
}

fn info(fleet: &Fleet) -> Value {
    serde_json::from_str(&fleet.request_on("api.sock", "GET", "/api/v1/vm.info", "").1).unwrap()
}

fn vm() -> Value {
    json!({ "payload": { "kernel": "vmlinux" }, "memory": { "size": RAM }, "balloon": { "size": 0 } })
}

#[test]
fn a_guest_is_paused_resumed_rebooted_and_stopped() {
    let fleet = Fleet::new();
    let mut tenant = fleet.launch("t1", "cmdline = 'button'");
    for (command, state, boots) in [
        ("pause t1", "paused", 1),
        ("resume t1", "running", 1),
        ("reboot t1", "running", 2),
        ("reboot t1 --force", "running", 3),
    ] {
        assert_eq!(fleet.run(command).0, 0, "{command}");
        let status = fleet.json("status t1").1;
        assert_eq!((&status["guest_state"], &status["boots"]), (&state.into(), &boots.into()));
    }
    wait_until(|| fleet.run("logs t1").1.matches("the fake guest runs").count() == 3);
    assert_eq!(fleet.run("stop t1").0, 0);
    assert_eq!(tenant.0.wait().unwrap().code(), Some(0));
}

#[test]
fn a_clients_vm_gets_the_iommu_which_sees_its_ram_until_it_is_deleted() {
    for (version, slot) in [("53", "0000:00:0f.0"), ("51", "0000:00:01.0")] {
        let fleet = Fleet::new();
        let _tenant = with_api(&fleet, version, "");
        let mut wanted = vm();
        wanted["payload"]["cmdline"] = "ringfence.policy=shared".into();
        wanted["disks"] = json!([{ "path": fleet.path("root.img"), "iommu": true }]);
        assert_eq!(put(&fleet, "vm.create", wanted).0, 204);
        assert_eq!(put(&fleet, "vm.boot", json!({})).0, 204);
        fleet.await_state("t1", "running");

        let (status, Value::Object(shown)) = (fleet.json("status t1").1, info(&fleet)) else {
            panic!()
        };
        assert_eq!(
            (&status["memory_bytes"], &status["requested_policy"]),
            (&RAM.into(), &"shared".into())
        );
        assert_eq!(
            shown["device_tree"]["_ringfence"],
            json!({ "pci_bdf": slot, "ids": IOMMU_IDS })
        );
        let config = &shown["config"];
        assert_eq!(
            config["disks"],
            json!([{ "path": fleet.path("root.img"), "image_type": "Raw" }])
        );
        assert_eq!((&config["user_devices"], &config["balloon"]["size"]), (&json!([]), &0.into()));

        assert_eq!(put(&fleet, "vm.delete", json!({})).0, 204);
        wait_until(|| fleet.json("status t1").1["memory_bytes"] == 0);
        assert_eq!(put(&fleet, "vm.create", vm()).0, 204);
    }
}

#[test]
fn before_v53_a_guest_boots_from_flags_and_its_power_off_ends_the_tenant() {
    let fleet = Fleet::new();
    let flags = " --kernel vmlinux --cmdline button --balloon 0 --disk root.img,readonly=on initrd,readonly=on";
    let mut tenant = with_api(&fleet, "51", flags);
    fleet.await_state("t1", "running");
    let (code, said) = fleet.run("reboot t1");
    assert!(code == 3 && said.contains("--force"), "{said}");
    assert_eq!(fleet.run("stop t1").0, 0);
    assert_eq!(tenant.0.wait().unwrap().code(), Some(0));
}

#[test]
fn vm_create_is_refused_what_the_flags_are() {
    let fleet = Fleet::new();
    let _tenant = with_api(&fleet, "53", "");
    let (disk, device) = (json!({ "path": fleet.path("root.img") }), json!({ "path": "fe:1f.6" }));
    for (key, value, flags, cause) in [
        ("disks", json!([disk, disk]), "--disk root.img root.img", "is given twice"),
        ("devices", json!([device, device]), "--device fe:1f.6 fe:1f.6", "is given twice"),
        ("balloon", json!({ "size": RAM }), "--balloon 64M", "would leave nothing"),
        ("vdpa", json!([{ "iommu": true }]), "--vdpa iommu=on", "cannot be behind an IOMMU"),
        ("cpus", json!({ "boot_vcpus": 0 }), "--cpus 0", "from 1 to"),
    ] {
        let mut wanted = vm();
        wanted[key] = value;
        let (code, said) = put(&fleet, "vm.create", wanted);
        assert!(code == 400 && said.contains(cause), "{key}: {said}");
        let launch =
            "run --check --engine cloud-hypervisor --api-socket s --kernel vmlinux --memory 64M";
        let (code, said) = fleet.run(&format!("{launch} {flags}"));
        assert!(code == 1 && said.contains(cause), "{flags}: {said}");
    }
    assert_eq!(put(&fleet, "vm.create", vm()).0, 204);
}

#[test]
fn vm_resize_does_the_same_on_both_sockets_and_a_failure_keeps_the_balloon() {
    let fleet = Fleet::new();
    let _tenant = with_api(&fleet, "53", " --kernel vmlinux --memory 64M --balloon 16M");
    fleet.await_state("t1", "running");
    let balloon = || fleet.json("status t1").1["balloon"]["wanted_bytes"].as_u64().unwrap() >> 20;
    for (socket, smaller) in [("api.sock", 8), ("run/t1.sock", 4)] {
        let resize = |mib: u64| {
            let body = json!({ "desired_balloon": mib << 20 }).to_string();
            fleet.request_on(socket, "PUT", "/api/v1/vm.resize", &body)
        };
        assert!(resize(32).1.contains("no frontend"), "{socket}");
        assert_eq!((resize(smaller).0, balloon()), (204, smaller));
    }
    let (code, said) =
        put(&fleet, "vm.resize", json!({ "desired_balloon": 0, "desired_ram": 2 * RAM }));
    assert!(code == 500 && said.contains("no room"), "{said}");
    assert_eq!(balloon(), 4);
}

#[test]
fn a_disk_that_a_client_adds_is_checked_and_a_server_keeps_memory_from_going_back() {
    let fleet = Fleet::new();
    let _tenant = with_api(&fleet, "53", " --kernel vmlinux --balloon 0");
    fleet.await_state("t1", "running");
    assert!(
        put(&fleet, "vm.add-disk", json!({ "path": fleet.path("absent") }))
            .1
            .contains("cannot open")
    );
    assert_eq!(
        put(&fleet, "vm.add-disk", json!({ "vhost_user": true, "vhost_socket": "s" })).0,
        204
    );
    let reason = fleet.json("status t1").1["balloon"]["reason"].to_string();
    assert!(reason.contains("a vhost-user server"), "{reason}");
}

#[test]
fn with_an_api_socket_the_console_is_heard_and_a_client_sees_its_own_mode() {
    let fleet = Fleet::new();
    let _launched = fleet.launch("t1", "api_socket = 'api1.sock'\nserial = 'file=t1.log'");
    let _empty = fleet.spawn("run --name t2 --api-socket api2.sock");
    fleet.await_state("t2", "off");
    crate::fleet::wait_until(|| fleet.path("api2.sock").exists());
    let serial = serde_json::json!({ "mode": "File", "file": fleet.path("t2.log") });
    let vm = serde_json::json!({ "payload": { "kernel": "vmlinux" }, "serial": serial });
    for (action, body) in [("vm.create", vm.to_string()), ("vm.boot", String::new())] {
        assert_eq!(
            fleet.request_on("api2.sock", "PUT", &format!("/api/v1/{action}"), &body).0,
            204
        );
    }
    for (name, socket) in [("t1", "api1.sock"), ("t2", "api2.sock")] {
        fleet.await_state(name, "running");
        assert_eq!(fleet.run(&format!("reboot {name} --force")).0, 0);
        let (twice, log) = ("the fake guest runs\n".repeat(2), fleet.path(&format!("{name}.log")));
        crate::fleet::wait_until(|| fleet.run(&format!("logs {name}")).1 == twice);
        crate::fleet::wait_until(|| std::fs::read_to_string(&log).unwrap() == twice);
        assert_eq!(fleet.request(name, "PUT", "/api/v1/tenant.type", "x").0, 204);
        let info = fleet.request_on(socket, "GET", "/api/v1/vm.info", "").1;
        let info: serde_json::Value = serde_json::from_str(&info).unwrap();
        assert_eq!(info["config"]["serial"], serde_json::json!({ "mode": "File", "file": log }));
        // The next VM can have the same file.
        for (action, body) in
            [("vm.delete", String::new()), ("vm.create", info["config"].to_string())]
        {
            let answer = fleet.request_on(socket, "PUT", &format!("/api/v1/{action}"), &body);
            assert_eq!(answer, (204, String::new()));
        }
    }
}
