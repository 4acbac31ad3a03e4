//! The manual's guides, with the lab's names in the places of the examples'.

use std::process::Command;

use crate::{CMDLINE, Guest, Process, host};

const FOLDER: &str = "/tmp/guide";

pub struct Guide(String);

impl Guide {
    pub fn new(page: &str) -> Self {
        host::sh(&format!("rm -rf {FOLDER}; mkdir {FOLDER}; truncate -s 1M {FOLDER}/root.img"));
        Self(page.into())
            .replace("enp3s0f0", host::IGB)
            .replace("\"vmlinuz", "\"/boot/vmlinux")
            .replace("\"initrd.img", "\"/lab/guest.cpio")
            .replace("console=ttyS0 root=/dev/vda1", CMDLINE)
    }

    pub fn replace(self, example: &str, ours: &str) -> Self {
        Self(self.0.replace(example, ours))
    }

    /// Blocks of code count from 0, whatever their language.
    pub fn block(&self, number: usize) -> &str {
        self.0.split("```").nth(2 * number + 1).unwrap().split_once('\n').unwrap().1
    }

    pub fn save(&self, text: &str, name: &str) {
        std::fs::write(format!("{FOLDER}/{name}"), text).unwrap();
    }

    /// Runs a block that must succeed, and returns its output.
    #[track_caller]
    pub fn run(&self, number: usize) -> String {
        host::sh(&format!("cd {FOLDER}; {}", self.block(number)))
    }

    /// Runs one command that launches the tenant `t1`. The guest's shell is on `ringfence console`.
    pub fn launch(&self, command: &str) -> (Process, Guest) {
        let script = format!("exec {} </dev/null", command.trim_end_matches([' ', '&', '\n']));
        let tenant = Process::spawn(Command::new("sh").args(["-c", &script]).current_dir(FOLDER));
        crate::wait_until("the tenant answers", || {
            assert!(
                std::fs::exists(format!("/proc/{}/exe", tenant.id())).unwrap(),
                "{}",
                tenant.errors()
            );
            host::ringfence("status t1").0 == 0
        });
        (
            tenant,
            Guest::new("t1", Process::spawn(Command::new("ringfence").args(["console", "t1"]))),
        )
    }
}
