//! The calls that the Go runtime of Kata Containers 4.1 makes for a pod with a VFIO device, in
//! their order, with the checks that it makes of the answers. Kata itself does not run here.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use ringfence_lab::host::{self, EDU, IGB};
use ringfence_lab::{DEADLINE, Edu, MIB, Nic, wait_until};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use super::fleet::{self, SOCKET};

/// One connection, kept alive as Go's client keeps it.
struct Client(BufReader<UnixStream>);

impl Client {
    fn connect() -> Self {
        let socket = UnixStream::connect(SOCKET).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        Self(BufReader::new(socket))
    }

    #[track_caller]
    fn send(&mut self, method: &str, target: &str, body: Value, files: &[BorrowedFd]) -> Value {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let length = body.len();
        let request = format!(
            "{method} {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"
        );
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(files.is_empty() || control.push(SendAncillaryMessage::ScmRights(files)));
        let parts = [IoSlice::new(request.as_bytes())];
        sendmsg(self.0.get_ref(), &parts, &mut control, SendFlags::empty()).unwrap();

        let head: Vec<_> =
            (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body).unwrap();
        assert!(head[0].starts_with("HTTP/1.1 20"), "{target}: {}", String::from_utf8_lossy(&body));
        serde_json::from_slice(&body).unwrap_or_default()
    }

    #[track_caller]
    fn get(&mut self, action: &str) -> Value {
        self.send("GET", &format!("/api/v1/{action}"), Value::Null, &[])
    }

    #[track_caller]
    fn put(&mut self, action: &str, body: Value) -> Value {
        self.send("PUT", &format!("/api/v1/{action}"), body, &[])
    }
}

/// The descriptor of a new tap device.
#[allow(unsafe_code)]
fn open_tap() -> File {
    use rustix::ioctl::{Updater, ioctl};
    const TUNSETIFF: u32 = 0x4004_54ca;
    const TAP_WITH_VNET_HEADERS: u16 = 0x5002;

    host::sh("modprobe tun");
    let tap = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    let mut request = [0u8; 40];
    request[..4].copy_from_slice(b"pod0");
    request[16..18].copy_from_slice(&TAP_WITH_VNET_HEADERS.to_le_bytes());
    // SAFETY: the ioctl reads and writes a `struct ifreq`, which has 40 bytes.
    unsafe { ioctl(&tap, Updater::<TUNSETIFF, _>::new(&mut request)) }.unwrap();
    tap
}

#[test]
fn a_pods_life() {
    let mut command = fleet::stand_in();
    let mut guest =
        fleet::start(command.args(["--api-socket", SOCKET, "-v", "--seccomp", "false"]));
    let mut api = Client::connect();
    assert_eq!(api.get("vmm.ping")["pid"], guest.process.id());
    // With enable_iommu, and with debug, which gives it a serial port.
    api.put("vm.create", json!({
        "payload": fleet::payload("memhp_default_state=online"),
        "cpus": {
            "boot_vcpus": 1, "max_vcpus": 2,
            "topology": { "threads_per_core": 1, "cores_per_die": 2, "dies_per_package": 1, "packages": 1 },
        },
        "memory": { "size": 512 * MIB, "shared": false, "hugepages": false, "hotplug_size": 1024 * MIB },
        "platform": { "num_pci_segments": 2, "iommu_segments": [0] },
        "rng": { "src": "/dev/urandom", "iommu": true },
        "serial": { "mode": "Tty" },
        "console": { "mode": "Off", "iommu": true },
        "vsock": { "cid": 3, "socket": "/tmp/stand-in/clh.sock", "iommu": true },
    }));
    assert_eq!(api.get("vm.info")["state"], "Created");
    let (net, tap) = (json!({ "mac": "02:00:00:00:00:01", "iommu": true }), open_tap());
    Client::connect().send("PUT", "http://localhost/api/v1/vm.add-net", net, &[tap.as_fd()]);
    drop(tap);
    api.put("vm.boot", Value::Null);
    assert_eq!(api.get("vm.info")["state"], "Running");
    let threads = host::sh(&format!("cat /proc/{}/task/*/comm", guest.process.id()));
    assert!(threads.contains("vcpu0"), "Kata puts the vCPUs in the pod's cgroup: {threads}");

    guest.log_in("ringfence virtio_net igb edu");
    host::sh("ip addr add 10.9.0.1/24 dev pod0; ip link set pod0 up");
    guest.sh("ip addr add 10.9.0.2/24 dev eth0; ip link set eth0 up; ping -c 1 -W 60 10.9.0.1");

    let [nic, _] = [IGB, EDU].map(|address| {
        api.put(
            "vm.add-device",
            json!({ "path": host::sysfs(address), "iommu": true, "pci_segment": 0 }),
        )
    });
    assert_eq!(host::sysfs(nic["bdf"].as_str().unwrap()), guest.sysfs(IGB));
    Nic::up(&guest, IGB).assert_carries_data();
    assert_eq!(guest.status().text("policy_in_force"), Some("shared"));

    api.put("vm.resize", json!({ "desired_vcpus": 2, "desired_ram": 768 * MIB }));
    assert_eq!(api.get("vm.info")["config"]["memory"]["size"], 768 * MIB);
    assert_eq!(guest.status().count("memory_bytes"), 768 * MIB);
    let edu = Edu::of(&guest, EDU);
    let mut phys = 0;
    wait_until("the guest uses its new RAM", || {
        phys = edu.alloc(1);
        phys >= 1 << 32
    });
    let buffer = edu.map(phys, 8, ringfence_lab::Direction::FromDevice);
    assert!(edu.can_write(&buffer));
    edu.unmap(&buffer);
    assert!(!edu.can_write(&buffer));

    api.put("vm.remove-device", json!({ "id": nic["id"] }));
    wait_until("the host has the NIC back", || !host::is_in_use(IGB));
    guest.assert_no_kernel_warning();
    api.put("vmm.shutdown", Value::Null);
    assert_eq!(guest.process.wait(), Some(0));
    fleet::assert_all_is_released(EDU);
}
