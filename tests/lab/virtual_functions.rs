//! `--device pf=`: which VF a launch takes, and how it goes back.

use ringfence_lab::host::{self, IGB};
use ringfence_lab::{Launch, Process, Status, assert_becomes};
use serde_json::{Value, json};

use crate::bad_input::assert_refused;

const MAC: &str = "02:00:00:00:00:42";

fn with_vf(settings: &str) -> Launch {
    Launch::idle().with("--device", &format!("pf={IGB}{settings}"))
}

/// The settings of every VF, as iproute2 reads them.
pub fn settings() -> Vec<Value> {
    let link = host::sh(&format!("ip -json link show $(ls {}/net)", host::sysfs(IGB)));
    let describe = |vf: &Value| {
        json!([
            vf["address"],
            vf["vlan_list"][0]["vlan"],
            vf["rate"]["max_tx"],
            vf["trust"],
            vf["spoofchk"]
        ])
    };
    serde_json::from_str::<Value>(&link).unwrap()[0]["vfinfo_list"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect()
}

pub fn untouched() -> Vec<Value> {
    vec![json!(["00:00:00:00:00:00", null, 0, false, true]); 7]
}

/// The tenant's VF, as `device list` shows it.
fn listed(launch: &Launch) -> Value {
    launch.await_answer();
    let address = Status::of(launch.name()).0["devices"][0]["host_address"].take();
    let all = host::ringfence("device list").1;
    all.as_array().unwrap().iter().find(|it| it["address"] == address).unwrap().clone()
}

fn settings_of(vf: &Value) -> Value {
    settings().swap_remove(vf["vf"].as_u64().unwrap() as usize)
}

#[test]
fn launches_make_and_share_out_vfs_and_no_setting_outlives_its_tenant() {
    let _igb = host::give_igb_to_the_host();
    let launches =
        [&format!(",mac={MAC},vlan=7,max_tx_rate=100,trust=on,spoofchk=off"), ""].map(with_vf);
    let [tuned, plain] = launches.each_ref().map(Launch::spawn);
    let [first, second] = launches.each_ref().map(listed);
    assert_ne!(first["address"], second["address"]);
    assert_eq!([&first["pf"], &first["mac"], &first["tenant"]], [IGB, MAC, launches[0].name()]);
    assert_eq!(settings_of(&first), json!([MAC, 7, 100, true, false]));
    assert_eq!(
        settings_of(&second),
        json!([second["mac"].as_str().unwrap(), null, 0, false, true])
    );

    let holder = format!("in use by the tenant {}", launches[0].name());
    assert_refused(
        &with_vf(&format!(",mac={MAC},vlan=7")),
        &[],
        [&format!("has {MAC} already"), &holder],
    );

    // The keepers go with their tenants, as when systemd kills a whole unit.
    host::sh("pkill -KILL -f '^ringfence device tidy'");
    drop((tuned, plain));
    assert!(settings().contains(&json!([MAC, 7, 100, true, false])));
    let next = launches[1].spawn();
    let mut expected = untouched();
    let vf = listed(&launches[1]);
    expected[vf["vf"].as_u64().unwrap() as usize][0] = second["mac"].clone();
    assert_eq!(settings(), expected);

    drop(next);
    assert_becomes("the VFs are as they were", untouched(), settings);
}

mod long {
    use super::*;

    #[test]
    fn a_vf_that_somebody_else_has_or_needs_is_never_taken() {
        let _functions = host::make_virtual_functions(4);
        // The lab has put all four on vfio-pci. The first stays there unused.
        let [routed, opened] = ["0000:00:13.2", "0000:00:13.4"];
        let _host_uses = host::change(
            &format!(
                "modprobe igbvf; ringfence device release {routed} 0000:00:13.6
                link=$(ls {}/net); ip link set $link up; ip addr add 192.0.2.1/24 dev $link",
                host::sysfs(routed)
            ),
            "rmmod igbvf",
        );
        let by_address = Launch::idle().device(opened);
        let _other = by_address.spawn_in_background();
        let before = settings();

        assert_refused(
            &with_vf(",vlan=7,max_tx_rate=1000Gbit"),
            &[],
            ["refuses this max_tx_rate=", "kernel's log"],
        );
        assert_becomes("the refused launch has left nothing", before.clone(), settings);
        let as_nobody = ["env", "RINGFENCE_RUNTIME_DIR=/tmp/nobody", "setpriv", "--reuid=65534"];
        assert_refused(&with_vf(""), &as_nobody, ["pf=", "as root"]);

        let rivals = [(); 3].map(|()| with_vf(",vlan=9"));
        let mut tenants = rivals.each_ref().map(Launch::spawn);
        assert_becomes("one of them runs", 1, || {
            tenants.iter_mut().map(Process::has_ended).filter(|it| !it).count()
        });
        for (launch, tenant) in rivals.iter().zip(&mut tenants) {
            match tenant.has_ended() {
                true => {
                    assert!(tenant.wait() == Some(1) && tenant.errors().contains("none of the 4"))
                }
                false => assert_eq!(listed(launch)["vf"], 3),
            }
        }
        let holder = format!("in use by the tenant {}", by_address.name());
        assert_refused(&Launch::idle().device(opened), &[], [&holder, "stop that tenant"]);
        drop(tenants);
        assert_becomes("the VFs are as they were", before, settings);
    }
}
