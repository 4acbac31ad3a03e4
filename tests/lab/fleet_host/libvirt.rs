//! libvirt's drivers for cloud-hypervisor and for QEMU, with the example domains.

use std::path::Path;
use std::process::Command;

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{CMDLINE, Guest, Nic, Process, wait_until};

use super::{HOST_CONFIG, assert_nothing_is_left, install_stand_in, tenants, write};

/// The command with its connection.
struct Virsh(String);

impl Virsh {
    #[track_caller]
    fn run(&self, words: &str) -> String {
        host::sh(&format!("timeout 150 {} {words}", self.0))
    }

    /// Once its daemon answers. The example gets the lab's kernel and NIC.
    fn define(command: &str, example: &str) -> Self {
        wait_until("libvirt answers", || {
            host::sh(&format!("{command} list >/dev/null 2>&1 || echo no")).is_empty()
        });
        let changes = [
            ("/srv/t1/vmlinux", "/boot/vmlinux"),
            ("/srv/t1/initrd", "/lab/guest.cpio"),
            ("console=ttyS0", CMDLINE),
            (r#"bus="0x03" slot="0x00""#, r#"bus="0x00" slot="0x03""#),
        ];
        write(
            "/tmp/t1.xml",
            &changes.iter().fold(example.into(), |xml: String, (from, to)| xml.replace(from, to)),
        );
        let virsh = Self(command.into());
        virsh.run("define /tmp/t1.xml");
        virsh
    }

    /// Starts the domain, moves data, pauses it, switches its policy, and destroys it.
    fn live_a_life(&self, meanwhile: impl FnOnce(&Guest)) {
        self.run("start t1");
        let console =
            Process::spawn(Command::new("socat").args(["-", "UNIX-CONNECT:/run/t1.console"]));
        let guest = Guest::new(&tenants()[0], console);
        guest.log_in("ringfence igb");
        let nic = Nic::up(&guest, IGB);
        nic.assert_carries_data();
        assert_eq!(guest.status().text("policy_in_force"), Some("bounce"));
        self.run("suspend t1");
        assert_eq!(self.run("domstate t1"), "paused");
        meanwhile(&guest);
        self.run("resume t1");
        guest.switch_to("persistent");
        nic.assert_carries_data();
        self.run("destroy t1");
        assert_eq!(self.run("domstate t1"), "shut off");
    }
}

#[test]
fn the_ch_driver_runs_a_domain_on_the_stand_in() {
    let [libvirt, real] = ["LIBVIRT", "CLOUD_HYPERVISOR"].map(host::external);
    install_stand_in(&real);
    let _installed = host::change(
        &format!(
            "mkdir -p /opt/libvirt /var/log/libvirt/ch; mount --bind {libvirt} /opt/libvirt; ln -s /usr/lib/ringfence/cloud-hypervisor /usr/local/bin"
        ),
        "umount -l /opt/libvirt; rm /usr/local/bin/cloud-hypervisor",
    );
    let mut daemon = Command::new("/opt/libvirt/sbin/virtchd");
    let _daemon =
        Process::spawn(daemon.env_clear().env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin"));
    let virsh = Virsh::define(
        "/opt/libvirt/bin/virsh -c ch:///system",
        include_str!("../../../ci/packaging/fleet/libvirt-ch.xml"),
    );

    // Before cloud-hypervisor runs, and in its first call.
    for (settings, reason) in [
        ("policy = 'bonce'", "bonce"),
        ("policy = 'direct-map'\n[limits]\nmax_pinned = '64M'", "max_pinned"),
    ] {
        write(HOST_CONFIG, &format!("version = 1\ncloud_hypervisor = '{real}'\n{settings}\n"));
        assert!(virsh.run("start t1 2>&1 || echo exit $?").ends_with("exit 1"));
        assert!(host::sh("tail -n 3 /var/log/libvirt/ch/t1.log").contains(reason));
        assert_eq!(virsh.run("domstate t1"), "shut off");
        assert_nothing_is_left(IGB);
    }

    install_stand_in(&real);
    virsh.live_a_life(|guest| {
        wait_until("status says so", || guest.status().text("guest_state") == Some("paused"));
        let cgroup =
            host::sh(&format!("cut -d : -f 3 /proc/{}/cgroup", guest.status().count("pid")));
        let vmm = host::sh("cut -d : -f 3 /proc/$(cat /run/libvirt/ch/t1.pid)/cgroup");
        assert!(cgroup.contains("t1") && Path::new(&vmm).starts_with(&cgroup), "{cgroup}, {vmm}");
    });
    assert_nothing_is_left(IGB);
    virsh.run("undefine t1");
}

mod long {
    use super::*;

    #[test]
    fn the_qemu_driver_runs_a_domain_that_uses_serve() {
        let wrapper = "#!/bin/sh\nexport LD_LIBRARY_PATH=/opt/backports/usr/lib/x86_64-linux-gnu\nQEMU_MODULE_DIR=$LD_LIBRARY_PATH/qemu exec /opt/backports/usr/bin/qemu-system-x86_64 -L /usr/share/seabios \"$@\"\n";
        write("/opt/qemu-with-vfio-user", wrapper);
        // What the packages' scripts and units would do.
        host::sh(
            "chmod +x /opt/qemu-with-vfio-user; useradd --system --user-group libvirt-qemu; groupadd --force kvm; chmod 666 /dev/kvm",
        );
        write("/etc/libvirt/qemu.conf", "stdio_handler = 'file'\nnamespaces = []\n");
        write("/etc/libvirt/libvirtd.conf", "auth_unix_rw = 'none'\n");
        let _daemon = Process::spawn(&mut Command::new("libvirtd"));
        let example = include_str!("../../../ci/packaging/fleet/libvirt-qemu.xml");
        let virsh = Virsh::define(
            "virsh -c qemu:///system",
            &example.replace("/usr/bin/qemu-system-x86_64", "/opt/qemu-with-vfio-user"),
        );

        let mut server = Process::spawn(
            Command::new("ringfence").args(["serve", "--name", "t1", "--device", IGB]),
        );
        server.expect("\n");
        virsh.live_a_life(|_| {});
        host::sh("ringfence stop t1");
        assert_eq!(server.wait(), Some(0));
        assert_nothing_is_left(IGB);
        virsh.run("undefine t1");
    }
}
