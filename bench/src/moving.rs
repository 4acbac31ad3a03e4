//! What a migration and an upgrade cost a guest with a VF. The host pings the guest every millisecond,
//! through the PF, so an outage is timed by the same clock as the move and not by ringfence's own word.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Guest, Installation, Launch};
use rustix::net::{AddressFamily, SocketType, ipproto, socket};
use serde_json::Value;

const GUEST: Ipv4Addr = Ipv4Addr::new(10, 1, 0, 2);
const PING_PAUSE: Duration = Duration::from_millis(1);
const MARGIN: Duration = Duration::from_millis(100);
const ECHO_REQUEST: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0];

#[derive(clap::Args)]
pub struct Moving {
    #[arg(long, value_delimiter = ',', default_value = "embedded,cloud-hypervisor")]
    engines: Vec<String>,
    /// The guests' RAM, in MiB. Each fills an eighth of it.
    #[arg(long, value_delimiter = ',', default_value = "512,4096")]
    sizes: Vec<u64>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Flags for the tenants, such as -v.
    #[arg(long, allow_hyphen_values = true)]
    flag: Vec<String>,
}

/// Returns the work's report, with the longest time without an answer and the pings that never got one.
fn under_pings(work: impl FnOnce() -> Value) -> Value {
    let pings = UdpSocket::from(
        socket(AddressFamily::INET, SocketType::DGRAM, Some(ipproto::ICMP)).unwrap(),
    );
    rustix::net::sockopt::set_socket_recv_buffer_size_force(&pings, 16 << 20).unwrap();
    pings.set_read_timeout(Some(MARGIN)).unwrap();
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let sender = scope.spawn(|| {
            let send = |_: &_| {
                thread::sleep(PING_PAUSE);
                // One that cannot be sent counts as lost.
                let _ = pings.send_to(&ECHO_REQUEST, SocketAddrV4::new(GUEST, 0));
                !is_over.load(Ordering::Relaxed)
            };
            (0..).take_while(send).count() + 1
        });
        let receiver = scope.spawn(|| {
            let mut answers = vec![Instant::now()];
            loop {
                match pings.recv(&mut [0; 64]) {
                    Ok(_) => answers.push(Instant::now()),
                    Err(_) if is_over.load(Ordering::Relaxed) => return answers,
                    Err(_) => {}
                }
            }
        });
        thread::sleep(MARGIN);
        let (start, mut report) = (Instant::now(), work());
        report["total_ms"] = (start.elapsed().as_millis() as u64).into();
        thread::sleep(MARGIN);
        is_over.store(true, Ordering::Relaxed);
        let (end, sent, mut answers) =
            (Instant::now(), sender.join().unwrap(), receiver.join().unwrap());
        report["lost"] = (sent + 1).saturating_sub(answers.len()).into();
        answers.push(end);
        let longest =
            answers.windows(2).map(|pair| pair[1].saturating_duration_since(pair[0])).max();
        report["silence_ms"] = (longest.unwrap().as_millis() as u64).into();
        report
    })
}

const COLUMNS: [(&str, &str); 7] = [
    ("silence_ms", "longest silence, ms"),
    ("outage_ms", "reported outage, ms"),
    ("park_ms", "the driver stops, ms"),
    ("pause_ms", "pause, ms"),
    ("wake_ms", "the driver starts, ms"),
    ("lost", "pings lost"),
    ("total_ms", "the command, ms"),
];

fn print_row(name: &str, reports: impl Iterator<Item = Value>) {
    let reports = Vec::from_iter(reports);
    let cell = |(key, _): (&str, _)| {
        let mut values = Vec::from_iter(reports.iter().map(|it| it[key].as_u64().unwrap()));
        values.sort_unstable();
        format!("{} ({} to {})", values[values.len() / 2], values[0], values[values.len() - 1])
    };
    println!("| {name} | {} |", COLUMNS.map(cell).join(" | "));
}

impl Moving {
    fn with_flags(&self, launch: Launch) -> Launch {
        self.flag.iter().fold(launch, |launch, flag| launch.flag(flag))
    }

    fn measure(&self, engine: &str, mib: u64, installed: &Installation) {
        let launch =
            Launch::by_default().set("--engine", engine).set("--memory", &format!("size={mib}M"));
        let launch = self.with_flags(launch).with("--device", &format!("pf={IGB}"));
        let guest = launch.boot_under(Installation::WRAPPER, "ringfence igbvf");
        guest.sh(&format!("guest-net-up eth0 {GUEST} 10.1.0.1"));
        guest.sh(
            "mount -t tmpfs -o size=100% memory /mnt; head -c 1048576 /dev/urandom >/tmp/piece",
        );
        guest.sh(&format!(
            "for n in $(seq {}); do echo /tmp/piece; done | xargs cat >/mnt/filled",
            mib / 8
        ));
        let mut guest = Some(guest);
        let migrate = |_| {
            let awaiting =
                self.with_flags(Launch::only_a_name()).await_guest_under(Installation::WRAPPER);
            under_pings(|| {
                let (moved, report) = guest.take().unwrap().migrate(awaiting);
                guest = Some(moved);
                report
            })
        };
        print_row(&format!("`migrate`, {engine}, {mib} MiB"), (0..self.rounds).map(migrate));
        let guest: Guest = guest.unwrap();
        for program in ["cloud-hypervisor", "ringfence"]
            .into_iter()
            .filter(|it| [engine, "ringfence"].contains(it))
        {
            let upgrade = |_| {
                installed.renew(program);
                under_pings(|| guest.upgrade())
            };
            print_row(
                &format!("`upgrade` of {program}, {engine}, {mib} MiB"),
                (0..self.rounds).map(upgrade),
            );
        }
        guest.power_off();
    }

    pub fn run(self) {
        let (_igb, installed) = (host::make_virtual_functions(0), Installation::make());
        host::sh(&format!(
            "ip addr add 10.1.0.1/24 dev $(ls {}/net); sysctl -q net.ipv4.ping_group_range='0 0'",
            host::sysfs(IGB)
        ));
        println!(
            "| in emulation | {} |\n|{}",
            COLUMNS.map(|it| it.1).join(" | "),
            " --- |".repeat(COLUMNS.len() + 1)
        );
        for engine in &self.engines {
            if engine != "embedded" && std::env::var_os("CLOUD_HYPERVISOR").is_none() {
                println!("Skipped on {engine}: set CLOUD_HYPERVISOR");
                continue;
            }
            self.sizes.iter().for_each(|mib| self.measure(engine, *mib, &installed));
        }
    }
}
