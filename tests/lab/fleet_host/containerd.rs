//! containerd, with Kata on ringfence's stand-in as a runtime.

use std::process::Command;

use ringfence_lab::host::{self, Changed};
use ringfence_lab::{Guest, Process, wait_until};
use serde_json::json;

use super::{install_stand_in, write};

pub const IMAGE: &str = "docker.io/library/busybox:1.37";
/// As a lab guest has on its console.
pub const SHELL: &str = "echo lab guest ready; exec sh -i 2>&1";
const CONFIGURATION: &str = "/etc/ringfence/kata/configuration.toml";

/// Each with its shim and its own configuration, below /opt/kata.
#[derive(Clone, Copy, PartialEq)]
pub struct Runtime(&'static str, &'static str);

pub const GO: Runtime = Runtime("bin", "configuration-clh.toml");
pub const RUST: Runtime = Runtime("runtime-rs/bin", "runtime-rs/configuration-clh-runtime-rs.toml");

impl Runtime {
    fn shim(self) -> String {
        format!("/opt/kata/{}/containerd-shim-kata-v2", self.0)
    }
}

/// What the emulation needs: a small guest from an initramfs, and patience.
const FOR_THE_LAB: &str = r#"
[hypervisor.clh]
image = ""
initrd = "/opt/kata/share/kata-containers/kata-containers-initrd.img"
default_memory = 768
default_maxvcpus = 1
virtio_fs_daemon = "/usr/libexec/virtiofsd"
valid_virtio_fs_daemon_paths = ["/usr/libexec/virtiofsd"]
virtio_fs_extra_args = ["--thread-pool-size=1", "--announce-submounts"]
kernel_params = "cgroup_no_v1=all systemd.unified_cgroup_hierarchy=1 tsc=reliable cryptomgr.notests agent.hotplug_timeout=60"
"#;

pub struct Containerd {
    runtime: Runtime,
    _daemon: Process,
    _syslog: Process,
    _mounts: Changed,
}

/// The lab guest's busybox and socat, under the name that the example pod uses.
fn import_image() {
    host::sh(
        "rm -rf /tmp/image; mkdir -p /tmp/image/root; cd /tmp/image/root
        cpio --quiet -id --nonmatching 'lib/modules*' </lab/guest.cpio; tar -cf ../layer.tar .",
    );
    let layer = format!("sha256:{}", host::sh("sha256sum /tmp/image/layer.tar | cut -c -64"));
    let config = json!({
        "architecture": "amd64", "os": "linux", "rootfs": { "type": "layers", "diff_ids": [layer] },
        "config": { "Env": ["PATH=/bin"], "Cmd": ["sleep", "1000000"] },
    });
    write("/tmp/image/config.json", &config.to_string());
    let manifest =
        json!([{ "Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"] }]);
    write("/tmp/image/manifest.json", &manifest.to_string());
    host::sh("cd /tmp/image; tar -c *.json layer.tar | ctr -n k8s.io images import -");
}

impl Containerd {
    pub fn start(runtime: Runtime) -> Self {
        let kata = host::external("KATA");
        let _mounts = host::change(
            &format!(
                "modprobe tun; mkdir -p /opt/kata /var/lib/containerd /dev/shm; mount --bind {kata} /opt/kata; mount -t tmpfs images /var/lib/containerd"
            ),
            "umount -Rl /opt/kata /var/lib/containerd; rm -r /etc/ringfence/kata",
        );
        install_stand_in(
            "/opt/kata/bin/cloud-hypervisor",
            "[limits]\npolicies = ['bounce', 'persistent', 'shared']\n",
        );
        write(
            "/etc/ringfence/kata/config.d/50-ringfence.toml",
            include_str!("../../../ci/packaging/fleet/kata.toml"),
        );
        let patience = match runtime == GO {
            true => "[agent.kata]\ndial_timeout = 150\n",
            false => "[agent.kata]\ndial_timeout_ms = 1000\nreconnect_timeout_ms = 150000\n",
        };
        write("/etc/ringfence/kata/config.d/90-lab.toml", &format!("{FOR_THE_LAB}{patience}"));
        host::sh(&format!(
            "cp /opt/kata/share/defaults/kata-containers/{} {CONFIGURATION}",
            runtime.1
        ));

        let handler = include_str!("../../../ci/packaging/fleet/containerd.toml");
        // A kubelet without a cluster knows no RuntimeClass, and takes the default.
        write(
            "/etc/containerd/config.toml",
            &format!(
                "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = '{IMAGE}'\ndisable_apparmor = true\n\
            [plugins.'io.containerd.grpc.v1.cri'.cni]\nbin_dir = '/usr/lib/cni'\n\
            [plugins.'io.containerd.grpc.v1.cri'.containerd]\ndefault_runtime_name = 'kata-ringfence'\n{}",
                handler.replace(
                    &format!("= \"{}\"", RUST.shim()),
                    &format!("= \"{}\"", runtime.shim())
                )
            ),
        );
        // The Go runtime does not start without one.
        let _syslog = Process::spawn(Command::new("socat").args([
            "-u",
            "UNIX-RECV:/dev/log,unlink-early",
            "-",
        ]));
        let _daemon = Process::spawn(
            Command::new("containerd")
                .env_remove("RINGFENCE_HOST_CONFIG")
                .env_remove("CLOUD_HYPERVISOR"),
        );
        wait_until("containerd answers", || {
            host::sh("ctr version >/dev/null 2>&1 || echo no").is_empty()
        });
        import_image();
        Self { runtime, _daemon, _syslog, _mounts }
    }

    /// A sandbox with a shell, under the annotations that containerd gives a pod's.
    pub fn spawn_pod(&self, name: &str, flags: &str) -> Process {
        let line = format!(
            "-n k8s.io run --rm --privileged --privileged-without-host-devices --runtime {} \
            --runtime-config-path {CONFIGURATION} --annotation io.kubernetes.cri.sandbox-namespace=lab \
            --annotation io.kubernetes.cri.sandbox-name={name} {flags} {IMAGE} {name} sh -c",
            self.runtime.shim()
        );
        Process::spawn(Command::new("ctr").args(line.split_whitespace()).arg(SHELL))
    }

    pub fn run_pod(&self, name: &str, flags: &str) -> Guest {
        let guest = Guest::new(&format!("lab_{name}"), self.spawn_pod(name, flags));
        guest.log_in("");
        guest
    }
}
