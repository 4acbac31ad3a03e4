//! A NIC reaches no plaintext that was not meant to leave through it. Each test searches all that igb
//! can reach, first for bytes that it has sent, and then for those that went another way.

use ringfence_lab::host::{E1000E, IGB};
use ringfence_lab::{Guest, Launch, Nic, Reach};

use super::{CLEAR, PATIENT, SECRET, Sender};

/// An address of the far end, to which tests change the route.
const FAR: &str = "10.9.0.2";
const MODULES: &str =
    "ringfence igb e1000e gcm ctr ghash_generic seqiv tls wireguard esp4 xfrm_user";

/// The far end is an e1000e in a namespace of the same guest. `far` runs a command there.
pub fn with_far_end(launch: Launch) -> Guest {
    let launch = launch.set("--initramfs", "/lab/tunnels.cpio").cmdline("ipv6.disable=1");
    let guest = launch.device(IGB).device(E1000E).boot(MODULES);
    let far = guest.sh(&format!("ls {}/net", guest.sysfs(E1000E)));
    guest.sh(
        "mkdir -p /run /var/run; /bin/ip netns add far; far() { /bin/ip netns exec far \"$@\"; }",
    );
    guest.sh(&format!("/bin/ip link set {far} netns far; far guest-net-up {far} 10.0.0.4"));
    Nic::up(&guest, IGB);
    guest.sh("echo 1 >/proc/sys/net/core/high_order_alloc_disable");
    guest.sh(&format!(
        "far ip link set lo up; far ip addr add {FAR} dev lo; ip route add {FAR} via 10.0.0.4"
    ));
    guest.sh("for at in '' far; do ($at socat -u TCP-LISTEN:9,fork /dev/null &); done");
    guest
}

fn add_wireguard(guest: &Guest) {
    guest.sh("wg genkey >/tmp/key3 2>&-; wg genkey >/tmp/key4 2>&-");
    for (at, own, other) in [("", 3, 4), ("far", 4, 3)] {
        guest.sh(&format!(
            "{at} /bin/ip link add wg0 up type wireguard; {at} wg set wg0 listen-port 99 private-key /tmp/key{own} \
            peer $(wg pubkey </tmp/key{other}) allowed-ips 0.0.0.0/0 endpoint 10.0.0.{other}:99"
        ));
    }
}

#[track_caller]
fn assert_sees_only_what_it_sent(way: &str) {
    let reach = Reach::of(IGB);
    assert!(!reach.with("Sent").is_empty(), "the search finds nothing, so it proves nothing");
    assert!(reach.with(SECRET).is_empty(), "the NIC can read what went {way}");
}

/// A connection sends in place until `change`. After `undo`, it does so again.
#[track_caller]
fn divert_in_mid_stream(guest: &Guest, way: &str, change: &str, undo: &str) {
    let sender = Sender::connect(guest, "", &format!("{FAR}:9"));
    sender.assert_comes_to_send_in_place();
    guest.sh(change);
    sender.send(SECRET, 1);
    assert_sees_only_what_it_sent(way);
    // A connection that starts now finds the same.
    Sender::connect(guest, "", &format!("{FAR}:9")).send(SECRET, 1);
    assert_sees_only_what_it_sent(way);
    guest.sh(undo);
    sender.assert_comes_to_send_in_place();
}

#[test]
fn nothing_of_loopback_another_nic_ktls_or_a_new_route_into_wireguard() {
    let guest = with_far_end(Launch::new(PATIENT));
    add_wireguard(&guest);
    let route = |way| format!("ip route replace {FAR} {way}");
    divert_in_mid_stream(&guest, "into WireGuard", &route("dev wg0"), &route("via 10.0.0.4"));

    for (way, through, to) in [
        ("over loopback", "", "127.0.0.1:9"),
        ("to the NIC's own address", "", "10.0.0.3:9"),
        ("through another NIC", "far", "10.0.0.1:9"),
    ] {
        Sender::connect(&guest, through, to).send(SECRET, 1);
        assert_sees_only_what_it_sent(way);
    }
    guest.sh(&format!("guest-sockets tls 10.0.0.1:9 '{CLEAR}' '{SECRET}'"));
    assert_sees_only_what_it_sent("through kTLS");
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn nothing_of_ipsec_or_of_a_redirect() {
        let guest = with_far_end(Launch::new(PATIENT));
        let ends = format!("src 10.0.0.3 dst {FAR}");
        let state = format!(
            "/bin/ip xfrm state add {ends} proto esp spi 1 aead 'rfc4106(gcm(aes))' 0x{} 128",
            "07".repeat(20)
        );
        let policy = |way| format!("/bin/ip xfrm policy add {ends} dir {way} tmpl proto esp");
        let encrypt =
            format!("{state} && far {state} && far {} && {}", policy("in"), policy("out"));
        let flush = "far /bin/ip xfrm policy flush; /bin/ip xfrm policy flush";
        divert_in_mid_stream(&guest, "through IPsec", &encrypt, flush);

        add_wireguard(&guest);
        guest.sh("modprobe -a sch_ingress cls_u32 act_mirred; nic=$(cd /sys/class/net; echo e*)");
        let redirect = format!(
            "/bin/tc qdisc add dev $nic clsact && /bin/tc filter add dev $nic egress protocol ip u32 \
            match ip dst {FAR} action mirred egress redirect dev wg0"
        );
        divert_in_mid_stream(
            &guest,
            "through a redirect",
            &redirect,
            "/bin/tc qdisc del dev $nic clsact",
        );
        guest.power_off();
    }
}
