//! containerd, with Kata on ringfence's stand-in as a runtime.

use std::process::Command;

use ringfence_lab::host::{self, Changed};
use ringfence_lab::{Guest, Process};

use super::{NODE, SHELL};

const IMAGE: &str = "docker.io/library/busybox:1.37";
const CONFIGURATION: &str = "/etc/ringfence/kata/configuration.toml";

/// As `ringfence host kata` calls each.
pub const RUST: &str = "runtime-rs";
pub const GO: &str = "go";
pub const GO_FOR_DEVICES: &str = "go-devices";

pub struct Containerd {
    shim: &'static str,
    _syslog: Process,
    _node: Changed,
}

impl Containerd {
    pub fn start(runtime: &str) -> Self {
        let (shim, timeouts) = match runtime {
            RUST => ("/opt/kata/runtime-rs/bin/containerd-shim-kata-v2", ""),
            _ => ("/opt/kata/bin/containerd-shim-kata-v2", "dial_timeout = 150"),
        };
        // The Go runtime does not start without one.
        let _syslog = Process::spawn(Command::new("socat").args([
            "-u",
            "UNIX-RECV:/dev/log,unlink-early",
            "-",
        ]));
        let _node = host::change(
            &format!(
                "{NODE}install_ringfence; install_kata '{timeouts}'; ringfence host kata --runtime {runtime}
                start_containerd; import_image"
            ),
            "pkill -x containerd; while pgrep -r RSD -x containerd; do sleep 0.2; done
            umount -Rl /opt/kata /var/lib/containerd; rm -r /etc/ringfence",
        );
        Self { shim, _syslog, _node }
    }

    /// A sandbox with a shell, under the annotations that containerd gives a pod's.
    pub fn spawn_pod(&self, name: &str, flags: &str) -> Process {
        let line = format!(
            "-n k8s.io run --rm --privileged --privileged-without-host-devices --runtime {} \
            --runtime-config-path {CONFIGURATION} --annotation io.kubernetes.cri.sandbox-namespace=lab \
            --annotation io.kubernetes.cri.sandbox-name={name} {flags} {IMAGE} {name} sh -c",
            self.shim
        );
        Process::spawn(Command::new("ctr").args(line.split_whitespace()).arg(SHELL))
    }

    pub fn run_pod(&self, name: &str, flags: &str) -> Guest {
        let guest = Guest::new(&format!("lab_{name}"), self.spawn_pod(name, flags));
        guest.log_in("");
        guest
    }
}
