//! What an administrator does to a running guest's NICs, CPUs and memory.

use ringfence_lab::host::{E1000E, IGB};
use ringfence_lab::{Guest, Nic};

fn assert_carries_data_after(nic: &Nic, change: &str) {
    nic.change(change);
    nic.assert_carries_data();
}

fn drivers_come_and_go(guest: &Guest) {
    let igb = guest.sysfs(IGB);
    for change in [
        "echo ${PWD##*/} >driver/unbind; echo ${PWD##*/} >/sys/bus/pci/drivers/igb/bind".into(),
        format!("echo 1 >remove; [ ! -e {igb} ] && echo 1 >/sys/bus/pci/rescan"),
    ] {
        Nic::up(guest, IGB);
        guest.sh(&format!("(cd {igb}; {change})"));
        Nic::up(guest, IGB).assert_carries_data();
    }
}

fn rings_change(nic: &Nic) {
    assert_carries_data_after(nic, "ethtool -L $nic combined 1 && ethtool -G $nic rx 512 tx 128");
    assert_carries_data_after(nic, "ethtool -L $nic combined 2 && ip link set $nic mtu 9000");
    nic.change("ip link set $nic mtu 1500");
}

/// The program sends the peer's answer back from the receive buffer, changed, for another answer.
fn xdp_reflects(guest: &Guest, nic: &Nic) {
    let ask = "{ echo -n 0; seq 200; } >/tmp/asked; socat -t 3 - UDP:10.0.0.1:7 </tmp/asked";
    let answers = |first: char| {
        let expected = guest.sh(&format!("{{ echo -n {first}; seq 200; }} | md5sum"));
        ringfence_lab::assert_becomes("the answer", expected, || {
            guest.sh(&format!("{ask} | md5sum"))
        });
    };
    assert_carries_data_after(nic, "/bin/ip link set $nic xdpdrv obj /bin/reflect.o sec xdp");
    answers('1');
    nic.change("/bin/ip link set $nic xdpdrv off");
    answers('0');
}

fn cpus_and_memory_go_and_come(guest: &Guest, nic: &Nic) {
    let blocks = "for block in /sys/devices/system/memory/memory*/online; do";
    guest.sh(&format!("{blocks} timeout 5 sh -c \"echo 0 >$block\"; done 2>/dev/null; true"));
    guest.sh("grep -q offline /sys/devices/system/memory/memory*/state");
    assert_carries_data_after(nic, "echo 0 >/sys/devices/system/cpu/cpu1/online");
    guest.sh(&format!("{blocks} echo 1 >$block; done"));
    assert_carries_data_after(nic, "echo 1 >/sys/devices/system/cpu/cpu1/online");
}

/// The lab's peer has no VLANs, so the other NIC stands in for it, in a namespace of its own.
fn vlan_carries_data(guest: &Guest, [near, far]: [&str; 2]) {
    for (nic, vlan) in [(near, "v1"), (far, "v2")] {
        guest.sh(&format!(
            "ip link set {nic} up; /bin/ip link add link {nic} name {vlan} type vlan id 5"
        ));
    }
    guest.sh("mkdir -p /run /var/run; /bin/ip netns add far && /bin/ip link set v2 netns far");
    guest.sh("/bin/ip -n far addr add 10.5.0.2/24 dev v2 && /bin/ip -n far link set v2 up");
    guest.sh("guest-net-up v1 10.5.0.1 10.5.0.2");
    guest.sh("(nsenter -n/run/netns/far timeout 90 socat -u /tmp/sent TCP-LISTEN:1,reuseaddr &)");
    guest.sh("timeout 90 socat -u TCP:10.5.0.2:1,retry=20 - | cmp - /tmp/sent");
    guest.sh("/bin/ip link del v1; /bin/ip -n far link del v2; /bin/ip netns del far");
}

/// The switch to the next policy happens under the bond.
fn bond_carries_data(guest: &Guest, members: [&str; 2], next_policy: &str) {
    guest.sh("/bin/ip link add bond type bond mode active-backup miimon 100");
    for nic in members {
        guest.sh(&format!("ip link set {nic} down; /bin/ip link set {nic} master bond"));
    }
    let bond = Nic::named(guest, "bond".into(), "10.0.0.10");
    bond.assert_carries_data();
    guest.switch_to(next_policy);
    for nic in members {
        let choose = format!("echo {nic} >/sys/class/net/bond/bonding/active_slave");
        assert_carries_data_after(
            &bond,
            &format!("until {choose}; do sleep 0.5; done 2>/dev/null"),
        );
    }
    guest.sh("/bin/ip link del bond");
}

mod long {
    use super::*;

    #[test]
    fn nics_carry_data_after_every_change_under_every_policy() {
        let launch = super::super::launch("bounce").flag("--may-trap").vcpus(2);
        let launch = launch.set("--memory", "size=1G").cmdline("movablecore=256M");
        let guest = launch.device(IGB).device(E1000E).boot("ringfence igb e1000e 8021q");
        guest.sh("modprobe bonding max_bonds=0");
        for next in
            ["single-use", "shared", "persistent", "direct-map", "software", "recycle", "bounce"]
        {
            let e1000e = Nic::up(&guest, E1000E);
            e1000e.drop_address();
            guest.sh(&format!("ip link set {} down", e1000e.interface));
            drivers_come_and_go(&guest);
            let igb = Nic::up(&guest, IGB);
            rings_change(&igb);
            xdp_reflects(&guest, &igb);
            cpus_and_memory_go_and_come(&guest, &igb);
            igb.drop_address();
            let both = [&*igb.interface, &*e1000e.interface];
            vlan_carries_data(&guest, both);
            bond_carries_data(&guest, both, next);
        }
        let status = guest.status();
        assert_eq!(["host/refused", "guest/failures"].map(|path| status.count(path)), [0; 2]);
        guest.power_off();
    }
}
