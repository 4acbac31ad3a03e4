//! Whether the host itself depends on an interface.

use std::{fs, io};

use super::device::names_in;

/// Bonds and bridges nest, but not this deep.
const MAX_DEPTH: u32 = 8;

/// The interfaces in the kernel's tables. Every link that is up has link-local and multicast
/// routes, so those do not count.
fn routed(ipv4: &str, ipv6: &str) -> Vec<String> {
    let four = ipv4.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let six = ipv6.lines().filter(|line| !line.starts_with("fe80") && !line.starts_with("ff"));
    four.chain(six.filter_map(|line| line.split_whitespace().last())).map(String::from).collect()
}

fn carrier_among(routed: &[String], interface: &str, depth: u32) -> Option<String> {
    if routed.iter().any(|name| name == interface) {
        return Some(interface.into());
    }
    let mut uppers = interfaces_on(interface).into_iter().filter(|_| depth > 0);
    uppers.find_map(|upper| carrier_among(routed, &upper, depth - 1))
}

/// The bonds, bridges and VLANs right on top of it.
pub fn interfaces_on(interface: &str) -> Vec<String> {
    let links = names_in(format!("/sys/class/net/{interface}"));
    links.iter().filter_map(|link| link.strip_prefix("upper_")).map(String::from).collect()
}

/// The interface with routes: this one, or a bond, bridge or VLAN on top of it.
pub fn carrier_of_routes(interface: &str) -> io::Result<Option<String>> {
    let read = |table| match fs::read_to_string(format!("/proc/net/{table}")) {
        // The kernel lacks that protocol.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        text => text,
    };
    let mut routed = routed(&read("route")?, &read("ipv6_route")?);
    // That file has only the main table, but an address has routes in some table.
    let addresses = nix::ifaddrs::getifaddrs()?;
    let of_ipv4 = addresses.filter(|it| it.address.is_some_and(|it| it.as_sockaddr_in().is_some()));
    routed.extend(of_ipv4.map(|it| it.interface_name));
    Ok(carrier_among(&routed, interface, MAX_DEPTH))
}

#[test]
fn link_local_routes_do_not_count() {
    let ipv6 = "fe800000000000000000000000000000 40 0 0 1 eth1\nff000000000000000000000000000000 08 0 0 1 eth1\n\
        20010db8000000000000000000000000 40 0 0 1 eth2";
    assert_eq!(routed("Iface\tDestination\neth0\t00000000", ipv6), ["eth0", "eth2"]);
}
