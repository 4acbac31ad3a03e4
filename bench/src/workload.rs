//! The loads. `bench/scripts/peer` makes those of a NIC, and the guest itself the others.

use std::fmt;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use ringfence_lab::{KIB, MIB, PAGE};
use serde::{Deserialize, Serialize};

const PEER_PORT: u16 = 7070;
/// The payload of a full TCP packet.
const PACKET: f64 = 1448.0;
const DATAGRAMS_IN_A_BURST: f64 = 90.0;
const GIGANTIC_PAGE: u64 = 1024 * MIB;
/// Of `file-set`.
pub const FILES: u64 = 512;
pub const PAGES_IN_A_FILE: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Basic,
    /// The heavy forms of the streams, and a flood.
    Heavy,
    /// These two get guests of their own: one with two NICs, and one with rings of 4,096.
    Forwarding,
    BigRings,
    Application,
    MessageSize,
    FileSet,
    Disk,
    /// A driver that polls. Without an IOMMU it cannot run, so it has no baseline.
    DiskInUserSpace,
    /// One kind of exit and nothing else, for the model's prices.
    Exits,
}

pub struct Workload {
    pub name: &'static str,
    pub kind: Kind,
    /// The unit of its timed rate.
    pub rate: &'static str,
    /// How many requests the meter counts.
    pub requests: u64,
    /// For bulk data, which the meter reports for each full packet.
    pub packets_in_a_request: Option<f64>,
    pub disk: Option<DiskJob>,
    /// The bytes of each unit that an unprotected guest's CPU never touches. A copy finds them in DRAM.
    pub untouched_bytes: f64,
}

#[derive(Clone, Copy)]
pub enum DiskJob {
    ThroughTheKernel {
        writes: bool,
        bytes: u64,
    },
    /// With `maps`, each request maps and unmaps its page.
    InUserSpace {
        page_size: u64,
        maps: bool,
    },
}

const fn small(name: &'static str, kind: Kind, rate: &'static str, requests: u64) -> Workload {
    Workload {
        name,
        kind,
        rate,
        requests,
        packets_in_a_request: None,
        disk: None,
        untouched_bytes: 0.0,
    }
}

const fn kernel_disk(name: &'static str, writes: bool, bytes: u64, requests: u64) -> Workload {
    let disk = Some(DiskJob::ThroughTheKernel { writes, bytes });
    Workload { disk, ..small(name, Kind::Disk, REQUESTS, requests).leaving_untouched(bytes as f64) }
}

/// The peer sends bursts of datagrams with this payload.
const fn datagrams(name: &'static str, kind: Kind, bytes: f64) -> Workload {
    let each = small(name, kind, "packets/s", 40).leaving_untouched(bytes);
    Workload { packets_in_a_request: Some(DATAGRAMS_IN_A_BURST), ..each }
}

const fn user_disk(name: &'static str, page_size: u64, maps: bool, requests: u64) -> Workload {
    let disk = Some(DiskJob::InUserSpace { page_size, maps });
    Workload { disk, ..small(name, Kind::DiskInUserSpace, REQUESTS, requests) }
}

const fn bulk(name: &'static str, kind: Kind, bytes: u64, requests: u64) -> Workload {
    Workload {
        packets_in_a_request: Some(bytes as f64 / PACKET),
        ..small(name, kind, MEGABITS, requests)
    }
}

const MEGABITS: &str = "Mbit/s";
const ROUND_TRIPS: &str = "round trips/s";
const REQUESTS: &str = "requests/s";

pub static WORKLOADS: [Workload; 41] = [
    bulk("stream-out", Kind::Basic, 130_320, 160),
    bulk("stream-in", Kind::Basic, 130_320, 80),
    small("rr-1", Kind::Basic, ROUND_TRIPS, 1200),
    bulk("stream-out-4m", Kind::Heavy, 4 * MIB, 4),
    bulk("stream-in-behind", Kind::Heavy, MIB, 8),
    datagrams("udp-flood", Kind::Heavy, 18.0),
    datagrams("forward-64", Kind::Forwarding, 18.0),
    datagrams("forward-1500", Kind::Forwarding, 1472.0),
    bulk("big-rings-out", Kind::BigRings, 4 * MIB, 4),
    bulk("big-rings-in", Kind::BigRings, MIB, 8),
    small("rr-16", Kind::Application, ROUND_TRIPS, 40),
    small("memcached", Kind::Application, REQUESTS, 400),
    small("web-1k", Kind::Application, REQUESTS, 300),
    small("web-1k-sendfile", Kind::Application, REQUESTS, 300).leaving_untouched(1024.0),
    bulk("web-1m", Kind::Application, 1 << 20, 8),
    bulk("web-1m-sendfile", Kind::Application, 1 << 20, 8).leaving_untouched(PACKET),
    small("sip", Kind::Application, "calls/s", 20),
    small("size-64", Kind::MessageSize, ROUND_TRIPS, 300),
    small("size-256", Kind::MessageSize, ROUND_TRIPS, 300),
    small("size-1024", Kind::MessageSize, ROUND_TRIPS, 300),
    small("size-4096", Kind::MessageSize, ROUND_TRIPS, 200),
    small("size-16384", Kind::MessageSize, ROUND_TRIPS, 100),
    small("size-65536", Kind::MessageSize, ROUND_TRIPS, 40),
    bulk("file-set", Kind::FileSet, PAGES_IN_A_FILE << 12, 600).leaving_untouched(PACKET),
    kernel_disk("nvme-read", false, PAGE, 1200),
    kernel_disk("nvme-write", true, PAGE, 1200),
    kernel_disk("nvme-read-128k", false, 128 * KIB, 200),
    kernel_disk("nvme-write-128k", true, 128 * KIB, 200),
    kernel_disk("nvme-read-1m", false, MIB, 40),
    kernel_disk("nvme-write-1m", true, MIB, 40),
    user_disk("nvme-user-4k", PAGE, false, 400),
    user_disk("nvme-user-2m", 2 * MIB, false, 400),
    user_disk("nvme-user-1g", GIGANTIC_PAGE, false, 400),
    user_disk("nvme-map-4k", PAGE, true, 400),
    user_disk("nvme-map-2m", 2 * MIB, true, 80),
    user_disk("nvme-map-1g", GIGANTIC_PAGE, true, 4),
    small("exit-cpuid", Kind::Exits, REQUESTS, 4000),
    small("exit-kernel-port", Kind::Exits, REQUESTS, 4000),
    small("exit-kernel-mmio", Kind::Exits, REQUESTS, 4000),
    small("exit-user-port", Kind::Exits, REQUESTS, 4000),
    small("exit-user-mmio", Kind::Exits, REQUESTS, 4000),
];

/// What the manual's tables show for a NIC. Each is the worse of these workloads.
pub const HEADLINES: [(&str, &[&str]); 4] = [
    ("stream out", &["stream-out", "stream-out-4m"]),
    ("stream in", &["stream-in", "stream-in-behind"]),
    ("request", &["rr-1"]),
    ("forwarding", &["forward-64", "forward-1500"]),
];

impl Kind {
    /// Workloads with the same value can share a guest.
    pub fn guest(self) -> Self {
        match self {
            Self::Forwarding | Self::BigRings | Self::DiskInUserSpace => self,
            _ => Self::Basic,
        }
    }
}

impl Workload {
    const fn leaving_untouched(self, untouched_bytes: f64) -> Self {
        Self { untouched_bytes, ..self }
    }

    pub fn named(name: &str) -> Result<&'static Self, String> {
        let names = || Vec::from_iter(WORKLOADS.iter().map(|it| it.name)).join(", ");
        WORKLOADS.iter().find(|it| it.name == name).ok_or_else(|| format!("there are {}", names()))
    }

    pub fn is_stream(&self) -> bool {
        self.rate == MEGABITS
    }

    pub fn needs_a_disk(&self) -> bool {
        self.disk.is_some()
    }

    pub fn needs_a_gigantic_page(&self) -> bool {
        matches!(self.disk, Some(DiskJob::InUserSpace { page_size: GIGANTIC_PAGE, .. }))
    }

    /// What the meter's figures are for, and how many of them one of its counted requests is.
    pub fn unit(&self) -> (&'static str, f64) {
        match self.packets_in_a_request {
            Some(packets) if self.is_stream() => ("1,448 bytes", packets),
            Some(packets) => ("packet", packets),
            // Each connection makes the count.
            None if self.name == "rr-16" => ("request", 16.0),
            None => ("request", 1.0),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Length {
    Seconds(u8),
    /// Of requests, each of which waits for the last one's answer.
    Count(u64),
}

impl fmt::Display for Length {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Seconds(seconds) => write!(out, "seconds {seconds}"),
            Self::Count(count) => write!(out, "count {count}"),
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
pub struct Speed {
    pub rate: f64,
    pub median_us: Option<f64>,
    pub p99_us: Option<f64>,
}

impl Speed {
    /// The error is what the load said in place of numbers.
    pub fn parse(answer: &str) -> Result<Self, String> {
        let numbers: Result<Vec<f64>, _> = answer.split_whitespace().map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[rate] | &[rate @ 0.0, ..]) => Ok(Self { rate, median_us: None, p99_us: None }),
            Ok(&[rate, median, p99]) => {
                Ok(Self { rate, median_us: Some(median), p99_us: Some(p99) })
            }
            _ => Err(answer.trim().into()),
        }
    }
}

pub fn ask(peer: Ipv4Addr, port: u16, request: &str) -> String {
    let mut stream = TcpStream::connect((peer, port)).unwrap_or_else(|error| {
        panic!("cannot reach {peer}: {error}; start bench/scripts/peer there")
    });
    stream.write_all(format!("{request}\n").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

pub fn from_peer(
    peer: Ipv4Addr,
    name: &str,
    guest: Ipv4Addr,
    length: Length,
) -> Result<Speed, String> {
    Speed::parse(&ask(peer, PEER_PORT, &format!("{name} {guest} {length}")))
}
