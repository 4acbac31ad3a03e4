//! An assigned NIC, and traffic between it and the lab's peer.

use crate::{Guest, host};

const PEER: &str = "10.0.0.1";
const TALK: &str = "until [ -e /tmp/enough ]; do head -c 16000 /dev/urandom; sleep 0.4; done";

/// A stall ends before the harness's deadline, so that the guest can still say where it is.
#[track_caller]
fn run_or_explain(guest: &Guest, seconds: u32, command: &str) {
    let state = "cat /proc/net/tcp /proc/net/dev; grep MSI /proc/interrupts; ping -c 2 10.0.0.1";
    guest.sh(&format!("timeout {seconds} {command} || {{ {state}; false; }}"));
}

pub struct Conversation<'a>(pub &'a Guest);

impl Conversation<'_> {
    /// The bytes that have come back.
    pub fn heard(&self) -> u64 {
        self.0.number("stat -c %s /tmp/heard")
    }

    #[track_caller]
    pub fn assert_goes_past(&self, heard: u64) {
        let wait = format!("until [ $(stat -c %s /tmp/heard) -gt {heard} ]; do sleep 0.1; done");
        run_or_explain(self.0, 150, &format!("sh -c '{wait}'"));
    }

    pub fn assert_ends_whole(self) {
        self.0.sh("[ ! -e /tmp/ended ] && touch /tmp/enough");
        self.0.sh("until [ -e /tmp/ended ]; do sleep 0.2; done; cmp /tmp/said /tmp/heard");
    }
}

pub struct Nic<'a> {
    guest: &'a Guest,
    pub interface: String,
    address: String,
}

impl<'a> Nic<'a> {
    /// Returns once the peer answers. Only one NIC of a guest may be up, or the route is unclear.
    pub fn up(guest: &'a Guest, host_address: &str) -> Self {
        let is_virtio = [host::VIRTIO_NET, host::NIC_WITH_EDU[0]].contains(&host_address);
        let between = if is_virtio { "virtio*/" } else { "" };
        let net = format!("{}/{between}net", guest.sysfs(host_address));
        let interface = guest.sh(&format!("until ls {net} 2>/dev/null; do sleep 0.2; done"));
        let address = match host_address {
            host::IGB => "10.0.0.3",
            host::E1000E => "10.0.0.4",
            host::VMXNET3 => "10.0.0.6",
            host::VIRTIO_NET => "10.0.0.7",
            host::E1000 => "10.0.0.8",
            host::RTL8139 => "10.0.0.9",
            host::PCNET => "10.0.0.10",
            _ => "10.0.0.5",
        };
        Self::named(guest, interface, address)
    }

    /// For a guest that is no tenant, and so has no status to find its NIC by.
    pub fn named(guest: &'a Guest, interface: String, address: &str) -> Self {
        let nic = Self { guest, interface, address: address.into() };
        nic.change("true");
        nic
    }

    /// Runs a command, in which `$nic` is the interface, and returns once the peer answers again.
    pub fn change(&self, command: &str) {
        let Self { guest, interface, address } = self;
        guest.sh(&format!("nic={interface}; {command} && guest-net-up $nic {address}"));
    }

    pub fn down(self) {
        self.guest.sh(&format!("ip link set {} down", self.interface));
    }

    /// The link stays up, and another NIC can have the route.
    pub fn drop_address(&self) {
        self.guest.sh(&format!("ip addr flush dev {}", self.interface));
    }

    /// Has the peer ping every NIC of the lab, whatever becomes of this guest, or stop that.
    pub fn have_peer_ping(&self, pings: bool) {
        self.transfer(&format!("-u /dev/null TCP:{PEER}:{}", if pings { 20 } else { 21 }));
    }

    #[track_caller]
    fn transfer(&self, arguments: &str) {
        run_or_explain(self.guest, 90, &format!("socat -b 65536 {arguments}"));
    }

    /// Sends random bytes to the peer and back, and compares them.
    #[track_caller]
    pub fn assert_carries_data(&self) {
        // QEMU's NICs drop a packet if one of its buffers spans host pages that are not adjacent.
        self.guest.sh("echo 1 >/proc/sys/net/core/high_order_alloc_disable");
        self.guest.sh("[ -e /tmp/sent ] || head -c 1000000 /dev/urandom >/tmp/sent");
        self.transfer(&format!("-t 120 - TCP:{PEER}:7 </tmp/sent >/tmp/back"));
        self.guest.sh("cmp /tmp/sent /tmp/back");
    }

    pub fn send(&self, bytes: u64) {
        self.transfer(&format!("-u /dev/zero,readbytes={bytes} TCP:{PEER}:9"));
    }

    pub fn receive(&self, bytes: u64) {
        self.transfer(&format!("-u TCP:{PEER}:19,readbytes={bytes} /dev/null"));
    }

    /// Streams both ways until the guest ends.
    pub fn start_endless_traffic(&self) {
        let before = self.packets();
        self.guest.sh(&format!("(socat -u /dev/zero TCP:{PEER}:9 >/dev/null 2>&1 &)"));
        self.guest.sh(&format!("(socat -u TCP:{PEER}:19 /dev/null >/dev/null 2>&1 &)"));
        crate::wait_until("traffic flows", || self.packets() > before + 1000);
    }

    /// One connection, on which random bytes go to the peer and come back at a steady pace.
    pub fn start_conversation(&self) -> Conversation<'a> {
        self.guest.sh("echo 1 >/proc/sys/net/core/high_order_alloc_disable; : >/tmp/heard");
        self.guest.sh(&format!(
            "({{ {TALK} | tee /tmp/said | socat -t 120 - TCP:{PEER}:8 >/tmp/heard; touch /tmp/ended; }} &)"
        ));
        Conversation(self.guest)
    }

    /// The same, compared as it comes. It keeps no pages, each of which would hold 2 MiB back from the host.
    pub fn start_echo(&self) {
        self.guest.sh("echo 1 >/proc/sys/net/core/high_order_alloc_disable; mkfifo /tmp/copy");
        self.guest.sh(&format!(
            "({{ {TALK} | tee /tmp/copy | socat -t 120 - TCP:{PEER}:8 | cmp - /tmp/copy; echo $? >/tmp/compared; }} &)"
        ));
    }

    /// The echo still flows, and then ends with every byte intact.
    #[track_caller]
    pub fn assert_echo_ends_whole(&self) {
        let before = self.packets();
        crate::wait_until("traffic flows", || self.packets() > before + 20);
        self.guest.sh("[ ! -e /tmp/compared ] && touch /tmp/enough");
        assert_eq!(
            self.guest.sh("until cat /tmp/compared 2>/dev/null | grep .; do sleep 0.2; done"),
            "0"
        );
    }

    pub fn link_changes(&self) -> u64 {
        self.guest.number(&format!("cat /sys/class/net/{}/carrier_changes", self.interface))
    }

    /// Pings the peer all the while, and has each ping answered. The kernel counts them, because
    /// ping's small socket drops answers whenever its vCPU stalls.
    #[track_caller]
    pub fn assert_loses_no_ping(&self, meanwhile: impl FnOnce()) {
        let counts = || {
            let pick = "awk '/^Icmp:/ { for (i = 2; i <= NF; i++) if (name[i]) count[name[i]] = $i; else name[i] = $i } \
                END { print count[\"OutEchos\"], count[\"InEchoReps\"] }' /proc/net/snmp";
            let line = self.guest.sh(pick);
            let (sent, answered) = line.split_once(' ').unwrap();
            [sent, answered].map(|count| count.parse::<i64>().unwrap())
        };
        let await_more = || {
            let [_, answered] = counts();
            crate::wait_until("pings are answered", || counts()[1] > answered + 3);
        };
        let unanswered = || counts().into_iter().reduce(|sent, answered| sent - answered);
        let before = unanswered();
        self.guest.sh(&format!("(ping -q -i 0.02 {PEER} >/dev/null &)"));
        await_more();
        meanwhile();
        await_more();
        self.guest.sh("killall ping; while pidof ping >/dev/null; do sleep 0.05; done");
        crate::assert_becomes("the pings without an answer", before, unanswered);
    }

    /// Sent and received.
    pub fn packets(&self) -> u64 {
        self.statistic("?x_packets")
    }

    /// The sum of the interface's counters whose names match.
    pub fn statistic(&self, pattern: &str) -> u64 {
        let files = format!("/sys/class/net/{}/statistics/{pattern}", self.interface);
        self.guest.number(&format!("awk '{{ sum += $1 }} END {{ print sum }}' {files}"))
    }
}
