//! Migrating and upgrading a guest on one host.

use serde_json::Value;

use crate::{Guest, Launch, host, wait_until};

/// A tenant that waits for a guest. Its shell answers once that has come.
pub struct Awaiting {
    pub guest: Guest,
    pub socket: String,
}

impl Launch {
    /// Call it on [`Launch::only_a_name`].
    pub fn await_guest_under(&self, wrapper: &[&str]) -> Awaiting {
        let socket = format!("/tmp/{}.incoming", self.name());
        let process =
            self.clone().set("--incoming", &format!("unix:{socket}")).spawn_under(wrapper);
        wait_until("it listens", || std::fs::exists(&socket).unwrap());
        Awaiting { guest: Guest::new(self.name(), process), socket }
    }

    pub fn await_guest(&self) -> Awaiting {
        self.await_guest_under(&[])
    }
}

impl Guest {
    /// The exit code of `ringfence migrate`, and its report.
    pub fn try_migrate(&self, socket: &str, flags: &str) -> (i32, Value) {
        let (code, mut reports) =
            host::ringfence(&format!("migrate {} unix:{socket}{flags}", self.name));
        (code, reports[0].take())
    }

    /// Returns the guest in its new tenant, and the report.
    #[track_caller]
    pub fn migrate(mut self, to: Awaiting) -> (Guest, Value) {
        let (code, report) = self.try_migrate(&to.socket, "");
        assert_eq!(code, 0, "{report}\n{}\n{}", self.process.errors(), to.guest.process.errors());
        assert_eq!(self.process.wait(), Some(0), "{}", self.process.errors());
        (to.guest, report)
    }

    /// Returns the report.
    #[track_caller]
    pub fn upgrade(&self) -> Value {
        let (code, mut reports) = host::ringfence(&format!("upgrade {}", self.name));
        assert_eq!(code, 0, "{reports}\n{}", self.process.errors());
        self.process.pass_to(self.status().count("pid"));
        reports[0].take()
    }
}

/// Copies of the programs, which a test can replace as a package manager does.
pub struct Installation(#[allow(dead_code)] host::Changed);

impl Installation {
    pub const FOLDER: &str = "/tmp/installed";
    /// Launches a tenant with them.
    pub const WRAPPER: &[&str] = &[
        "env",
        "PATH=/tmp/installed:/usr/sbin:/usr/bin",
        "CLOUD_HYPERVISOR=/tmp/installed/cloud-hypervisor",
    ];

    pub fn make() -> Self {
        let folder = Self::FOLDER;
        Self(host::change(
            &format!("mkdir {folder}; cp /lab/bin/ringfence $CLOUD_HYPERVISOR {folder}"),
            &format!("rm -r {folder}"),
        ))
    }

    pub fn replace(&self, program: &str, with: &str) {
        host::sh(&format!("cd {}; cp {with} new; mv new {program}", Self::FOLDER));
    }

    pub fn renew(&self, program: &str) {
        self.replace(
            program,
            if program == "ringfence" { "/lab/bin/ringfence" } else { "$CLOUD_HYPERVISOR" },
        );
    }
}
