//! The loads that `ci/bench/peer` puts on a guest.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use crate::record::Speed;

const PEER_PORT: u16 = 7070;

/// Each with the unit of its rate.
pub const WORKLOADS: [(&str, &str); 10] = [
    ("stream-out", "Mbit/s"),
    ("stream-in", "Mbit/s"),
    ("rr-1", "round trips/s"),
    ("rr-16", "round trips/s"),
    ("memcached", "requests/s"),
    ("web-1k", "requests/s"),
    ("web-1k-sendfile", "requests/s"),
    ("web-1m", "Mbit/s"),
    ("web-1m-sendfile", "Mbit/s"),
    ("sip", "calls/s"),
];

pub fn names() -> [&'static str; WORKLOADS.len()] {
    WORKLOADS.map(|(name, _)| name)
}

/// The error is what the peer said in place of numbers.
pub fn run(peer: Ipv4Addr, workload: &str, guest: Ipv4Addr, seconds: u8) -> Result<Speed, String> {
    let mut stream = TcpStream::connect((peer, PEER_PORT))
        .unwrap_or_else(|error| panic!("cannot reach {peer}: {error}; start ci/bench/peer there"));
    stream.write_all(format!("{workload} {guest} {seconds}\n").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    let numbers: Result<Vec<f64>, _> = answer.split_whitespace().map(str::parse).collect();
    match numbers.as_deref() {
        Ok(&[rate] | &[rate @ 0.0, ..]) => Ok(Speed { rate, median_us: None, p99_us: None }),
        Ok(&[rate, median, p99]) => Ok(Speed { rate, median_us: Some(median), p99_us: Some(p99) }),
        _ => Err(answer.trim().into()),
    }
}
