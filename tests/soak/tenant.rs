//! One of the soak's tenants, and what has to hold of it.

use ringfence_lab::{Edu, Guest, Launch, Nic, assert_becomes, host, wait_until};

use crate::traffic::{self, TRANSFER_BYTES};

/// This policy keeps nothing mapped once the NIC is down.
const AT_REST: &str = "shared";
pub const MEMLOCK: u64 = 1 << 30;

pub struct Tenant {
    pub guest: Guest,
    pub policy: &'static str,
    launch: Launch,
    nic: &'static str,
    edu: &'static str,
    /// Two pages for the edu device.
    pages: u64,
    /// What its process held before any traffic.
    at_rest: [u64; 3],
    whole_in_earlier_boots: u64,
}

fn spawn(launch: &Launch) -> Guest {
    let memlock = format!("--memlock={MEMLOCK}");
    // All guests share one CPU: while another turns a BAR on or off, the emulator can crash a guest.
    let wrapper =
        ["taskset", "-c", "1", "prlimit", &memlock, "setpriv", "--bounding-set=-ipc_lock"];
    Guest::new(launch.name(), launch.spawn_under(&wrapper))
}

impl Tenant {
    pub fn launch(nic: &'static str, edu: &'static str) -> Self {
        let launch = Launch::new(AT_REST).vcpus(2).set("--memory", "size=256M").flag("--may-trap");
        let launch = launch.cmdline("ipv6.disable=1").device(nic).device(edu);
        let (guest, policy) = (spawn(&launch), AT_REST);
        let mut tenant = Self {
            guest,
            policy,
            launch,
            nic,
            edu,
            pages: 0,
            at_rest: [0; 3],
            whole_in_earlier_boots: 0,
        };
        tenant.log_in();
        tenant.at_rest = tenant.rest();
        tenant.resume();
        tenant
    }

    pub fn pid(&self) -> u64 {
        self.guest.status().count("pid")
    }

    fn log_in(&mut self) {
        self.guest.log_in("ringfence igb e1000e edu");
        traffic::prepare(&self.guest);
        self.resume();
    }

    /// For whenever the drivers were bound anew.
    pub fn set_devices_up(&mut self) {
        Nic::up(&self.guest, self.nic);
        self.pages = Edu::of(&self.guest, self.edu).alloc(2);
    }

    pub fn resume(&mut self) {
        self.set_devices_up();
        traffic::start(&self.guest);
    }

    pub fn switch_to(&mut self, policy: &'static str) {
        self.guest.switch_to(policy);
        self.policy = policy;
    }

    /// Ends the traffic, and returns what the process then holds.
    fn rest(&mut self) -> [u64; 3] {
        traffic::stop(&self.guest);
        self.switch_to(AT_REST);
        Nic::up(&self.guest, self.nic).down();
        let mapped = || ["pinned_bytes", "host_mappings"].map(|it| self.guest.status().count(it));
        ringfence_lab::assert_becomes("what is mapped", [0; 2], mapped);
        let pid = self.guest.status().count("pid");
        // The least, because a client's connection and a switch's threads take a moment to go.
        let samples = (0..10).map(|_| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            host::holdings(pid)
        });
        samples.min().unwrap()
    }

    pub fn assert_holds_what_it_did_at_first(&mut self) {
        self.rest();
        let pid = self.pid();
        assert_becomes("descriptors, threads and pinned KiB", self.at_rest, || host::holdings(pid));
    }

    fn close_the_books(&mut self) {
        let tally = traffic::tally(&self.guest);
        assert_eq!(tally.corrupt, 0);
        self.whole_in_earlier_boots += tally.whole;
        self.guest.assert_no_kernel_warning();
    }

    pub fn reboot(&mut self, command: &str) {
        self.close_the_books();
        self.guest.process.send(command);
        self.log_in();
    }

    pub fn kill_and_launch(&mut self) {
        self.close_the_books();
        host::sh(&format!("kill -KILL {}", self.pid()));
        self.guest.process.wait();
        for device in [self.nic, self.edu] {
            wait_until("the device is free", || !host::is_in_use(device));
            assert!(!host::is_bus_master(device));
        }
        self.guest = spawn(&self.launch.clone().set("--policy", self.policy));
        self.log_in();
    }

    /// Whatever counts a mishap. None may change while only the other tenant is disturbed.
    pub fn mishaps(&self) -> Vec<u64> {
        let status = self.guest.status();
        let counted = [
            "pid",
            "faults",
            "host/refused",
            "host/rejected",
            "host/withheld_doorbells",
            "guest/failures",
        ];
        let links = self.guest.number("cat /sys/class/net/eth*/carrier_changes");
        counted
            .map(|it| status.count(it))
            .into_iter()
            .chain([links, traffic::tally(&self.guest).cut])
            .collect()
    }

    pub fn assert_traffic_goes_on(&self) {
        let mut tally = traffic::tally(&self.guest);
        let before = tally.whole;
        wait_until("another transfer comes back whole", || {
            self.guest.sh("sleep 0.5");
            tally = traffic::tally(&self.guest);
            tally.whole > before
        });
        assert_eq!(tally.corrupt, 0, "{}", self.guest.name);
    }

    pub fn assert_well(&self) {
        self.assert_traffic_goes_on();
        let status = self.guest.status();
        assert_eq!(status.text("policy_in_force"), Some(self.policy));
        let reached = Edu::of(&self.guest, self.edu).reaches_a_buffer_and_beyond(self.pages);
        assert_eq!(reached, [true, self.policy == "direct-map"], "under {}", self.policy);
        self.guest.assert_no_kernel_warning();
    }

    /// Returns the bytes that came back whole.
    pub fn end(mut self) -> u64 {
        self.assert_holds_what_it_did_at_first();
        self.close_the_books();
        self.guest.power_off();
        self.whole_in_earlier_boots * TRANSFER_BYTES
    }
}
