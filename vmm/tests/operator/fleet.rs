//! Real tenants on the cloud-hypervisor engine, with the fake of `tests/fake_vmm` in that program's place.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Killed when it is dropped.
pub struct Running(pub Child);

impl Running {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // The process may have ended already.
        let _ = self.0.kill();
        self.0.wait().unwrap();
    }
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "gave up waiting");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A bzImage that can be loaded, and has no code.
fn empty_kernel() -> Vec<u8> {
    let mut image = vec![0; 4096];
    // The magic and the version; that it loads high, and where; and how high its initramfs may be.
    for (offset, bytes) in [
        (0x202, &b"HdrS\x0f\x02"[..]),
        (0x211, &[1]),
        (0x216, &[0x10]),
        (0x22c, &[0xff, 0xff, 0xff, 0x7f]),
    ] {
        image[offset..offset + bytes.len()].copy_from_slice(bytes);
    }
    image
}

pub struct Fleet(tempfile::TempDir);

impl Fleet {
    pub fn new() -> Self {
        let fleet = Self(tempfile::tempdir().unwrap());
        fs::write(fleet.path("vmlinux"), empty_kernel()).unwrap();
        fs::write(fleet.path("initrd"), "").unwrap();
        fs::write(fleet.path("root.img"), [0; 512]).unwrap();
        fs::write(fleet.path("host.toml"), "version = 1").unwrap();
        fleet
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringfence"));
        command.args(line.split(' ')).current_dir(self.0.path()).stdin(Stdio::null());
        command
            .env("CLOUD_HYPERVISOR", env!("CARGO_BIN_EXE_fake-cloud-hypervisor"))
            .env("RINGFENCE_HOST_CONFIG", self.path("host.toml"));
        command
            .env("RINGFENCE_RUNTIME_DIR", self.path("run"))
            .env("RINGFENCE_FAULT_SOCKET", self.path("faults"));
        command
    }

    /// The exit code, and both outputs.
    pub fn run(&self, line: &str) -> (i32, String) {
        let output = self.command(line).output().unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    pub fn json(&self, line: &str) -> (i32, Value) {
        let output = self.command(line).arg("--json").output().unwrap();
        (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running(self.command(line).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// From a file that ends with these lines.
    pub fn launch(&self, name: &str, lines: &str) -> Running {
        let text = format!(
            "# Ours.\nversion = 1\nengine = 'cloud-hypervisor'\nkernel = 'vmlinux'\n{lines}\n"
        );
        fs::write(self.path(&format!("{name}.toml")), text).unwrap();
        let tenant = self.spawn(&format!("run --config {name}.toml"));
        self.await_state(name, "running");
        tenant
    }

    #[track_caller]
    pub fn await_state(&self, name: &str, state: &str) {
        wait_until(|| self.json(&format!("status {name}")).1["guest_state"] == state);
    }

    /// The status code and the body.
    pub fn request(&self, name: &str, method: &str, path: &str, body: &str) -> (u16, String) {
        self.request_on(&format!("run/{name}.sock"), method, path, body)
    }

    pub fn request_on(&self, socket: &str, method: &str, path: &str, body: &str) -> (u16, String) {
        let mut socket = UnixStream::connect(self.path(socket)).unwrap();
        let head = format!(
            "{method} {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}",
            body.len()
        );
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        let mut response = Vec::new();
        // A tenant that refuses a body resets the connection behind its answer.
        let _ = socket.read_to_end(&mut response);
        let response = String::from_utf8(response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
    }
}
