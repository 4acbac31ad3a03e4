//! The command line of a tenant.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Guest, Process, host};

/// docs/testing.md gives the reason for each setting. All else is as the distribution has it.
pub const CMDLINE: &str = "console=ttyS0 quiet panic=-1 maxcpus=1 cryptomgr.notests \
    initcall_blacklist=jent_mod_init tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1";

#[derive(Clone)]
pub struct Launch {
    flags: BTreeMap<&'static str, String>,
    repeated: Vec<String>,
    is_stock: bool,
}

impl Launch {
    pub fn new(policy: &str) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!("t{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let engine = std::env::var("LAB_ENGINE").unwrap_or("embedded".into());
        let flags = [
            ("--engine", &*engine),
            ("--name", &*name),
            ("--kernel", "/boot/vmlinux"),
            ("--initramfs", "/lab/guest.cpio"),
            ("--cmdline", CMDLINE),
            ("--memory", "size=512M"),
            ("--serial", "tty"),
            ("--policy", policy),
        ];
        let flags = flags.map(|(flag, value)| (flag, value.into())).into();
        Self { flags, repeated: Vec::new(), is_stock: false }
    }

    /// Nobody names a policy.
    pub fn by_default() -> Self {
        Self::new("").without("--policy")
    }

    /// The initramfs that has ext4, NVMe and the power button, and no NIC driver.
    pub fn for_disks() -> Self {
        Self::by_default().set("--initramfs", "/lab/disk-root.cpio").set("--memory", "size=256M")
    }

    /// A guest that boots in a moment, and does nothing.
    pub fn idle() -> Self {
        let launch = Self::by_default().set("--memory", "size=128M").set("--stop-timeout", "1s");
        launch.set("--kernel", "/lab/bare-metal/idle.flat").without("--initramfs")
    }

    /// The guest that a snapshot has, under a new name.
    pub fn restoring(folder: &str) -> Self {
        Self::only_a_name().set("--restore", folder)
    }

    pub fn only_a_name() -> Self {
        let mut launch = Self::by_default();
        launch.flags.retain(|flag, _| *flag == "--name");
        launch
    }

    /// Starts a restored guest, whose shell is still there, and waits until it has its devices.
    pub fn resume(&self) -> Guest {
        let guest = Guest::new(self.name(), self.spawn());
        guest.sh("true");
        crate::wait_until("it has woken", || guest.events().contains("woken"));
        guest
    }

    /// The same machine on plain QEMU.
    pub fn on_stock(self) -> Self {
        Self { is_stock: true, ..self }
    }

    pub(crate) fn value_of(&self, flag: &str) -> Option<&str> {
        self.flags.get(flag).map(String::as_str)
    }

    pub fn is_embedded(&self) -> bool {
        self.value_of("--engine") == Some("embedded")
    }

    pub fn name(&self) -> &str {
        &self.flags["--name"]
    }

    pub fn set(mut self, flag: &'static str, value: &str) -> Self {
        self.flags.insert(flag, value.into());
        self
    }

    pub fn without(mut self, flag: &str) -> Self {
        self.flags.remove(flag);
        self
    }

    /// For a flag that repeats.
    pub fn with(mut self, flag: &str, value: &str) -> Self {
        self.repeated.extend([flag.into(), value.into()]);
        self
    }

    /// For a flag without a value.
    pub fn flag(mut self, flag: &str) -> Self {
        self.repeated.push(flag.into());
        self
    }

    pub fn vcpus(self, count: u32) -> Self {
        self.set("--cpus", &format!("boot={count}"))
    }

    pub fn cmdline(self, more: &str) -> Self {
        let cmdline = format!("{} {more}", self.flags["--cmdline"]);
        self.set("--cmdline", &cmdline)
    }

    /// A host address, then any `,key=value`.
    pub fn device(self, device: &str) -> Self {
        self.with("--device", &format!("path={}", host::sysfs(device)))
    }

    /// `ringfence run`, behind a wrapper such as `prlimit` if one is given.
    pub fn spawn_under(&self, wrapper: &[&str]) -> Process {
        let flags = self.flags.iter().map(|(flag, value)| (*flag, value.as_str()));
        let mut words = Vec::from_iter(wrapper.iter().map(|word| word.to_string()));
        if self.is_stock {
            let repeated = self.repeated.chunks(2).map(|pair| (&*pair[0], &*pair[1]));
            words.extend(crate::stock::command(flags.chain(repeated)));
        } else {
            let flags = flags.flat_map(|(flag, value)| [flag, value]);
            words.extend(["ringfence", "run"].into_iter().chain(flags).map(String::from));
            words.extend_from_slice(&self.repeated);
        }
        Process::spawn(Command::new(&words[0]).args(&words[1..]))
    }

    pub fn spawn(&self) -> Process {
        self.spawn_under(&[])
    }

    /// As a service runs: without a terminal, and once it answers.
    pub fn spawn_in_background(&self) -> Process {
        let process = self.spawn_under(&["sh", "-c", r#"exec "$@" </dev/null"#, "-"]);
        self.await_answer();
        process
    }

    pub fn await_answer(&self) {
        crate::wait_until("the tenant answers", || {
            host::ringfence(&format!("status {}", self.name())).0 == 0
        });
    }

    /// Another command of ringfence, with the tenant's name last.
    pub fn attend(&self, words: &str) -> Process {
        Process::spawn(Command::new("ringfence").args(words.split(' ')).arg(self.name()))
    }

    /// Boots to a shell, and loads these modules in order.
    pub fn boot(&self, modules: &str) -> Guest {
        self.boot_under(&[], modules)
    }

    pub fn boot_under(&self, wrapper: &[&str], modules: &str) -> Guest {
        let process = self.spawn_under(wrapper);
        let guest = Guest { is_stock: self.is_stock, ..Guest::new(self.name(), process) };
        guest.log_in(modules);
        if self.is_stock {
            self.size_stock_balloon(&guest);
        }
        guest
    }
}
