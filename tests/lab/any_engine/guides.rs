//! The guides that work on either engine, and the figures that they show.

mod long {
    use ringfence_lab::host::{self, IGB, IGB_VF};
    use ringfence_lab::{Guest, Guide, Nic, Process, assert_becomes};
    use ringfence_openapi::assert_is;
    use serde_json::json;

    use crate::virtual_functions::{settings, untouched};

    const VF_GUIDE: &str = include_str!("../../../docs/virtual-functions.md");

    fn launch(guide: &Guide, file: &str, command: &str) -> (Process, Guest) {
        guide
            .save(&format!("{file}engine = '{}'", std::env::var("LAB_ENGINE").unwrap()), "t1.toml");
        guide.launch(command)
    }

    #[test]
    fn a_tenant_gets_its_vf_and_every_view_has_its_traffic() {
        let (_igb, guide) = (host::give_igb_to_the_host(), Guide::new(VF_GUIDE));
        let (mut tenant, guest) = launch(&guide, guide.block(0), guide.block(1));
        guest.log_in("igbvf");
        assert!(guide.run(2).contains("the guest has no frontend"));
        guest.sh("modprobe ringfence");
        let nic = Nic::up(&guest, IGB_VF);
        assert_eq!(guest.sh("cat /sys/class/net/eth0/address"), "02:00:00:00:00:42");
        nic.assert_carries_data();
        nic.send(500_000);
        // A packet of a protocol that the guest lacks counts as dropped.
        host::sh(&format!(
            "link=$(ls {}/net); printf '\\2\\0\\0\\0\\0\\102\\2\\0\\0\\0\\0\\1\\210\\265%060d' | socat -u - INTERFACE:$link",
            host::sysfs(IGB)
        ));

        let flow = |way: &str| {
            let count =
                |name| guest.number(&format!("cat /sys/class/net/eth0/statistics/{way}_{name}"));
            json!({ "packets": count("packets"), "bytes": count("bytes"), "drops": count("dropped") })
        };
        ringfence_lab::wait_until("status has the guest's own figures", || {
            let traffic = guest.status().device(IGB_VF)["traffic"].clone();
            traffic == json!({ "sent": flow("tx"), "received": flow("rx") })
                && traffic["sent"]["bytes"].as_u64() > Some(1_500_000)
        });
        nic.down();
        let status = guest.status();
        assert_is(&status.0, "Status");
        assert_eq!(status.text("frontend_version"), status.text("version"));
        let sent = status.count("devices/0/traffic/sent/packets");
        let shown = guide.run(2);
        assert!(
            shown.contains("02:00:00:00:00:42") && shown.contains(&format!("{sent} packets")),
            "{shown}"
        );
        for view in ["list", "top --count 1"] {
            ringfence_lab::wait_until(view, || {
                host::sh(&format!("ringfence {view} || true")).contains(&format!(" {sent} "))
            });
        }
        let exporter = Process::spawn(std::process::Command::new("ringfence").arg("exporter"));
        exporter.expect("serving");
        let series = format!(
            "ringfence_nic_packets_total{{tenant=\"t1\",device=\"{IGB_VF}\",direction=\"transmit\"}} {sent}"
        );
        ringfence_lab::wait_until(&series, || {
            host::sh("curl -s http://127.0.0.1:9754/metrics").contains(&series)
        });

        guest.process.send("poweroff -f");
        assert_eq!(tenant.wait(), Some(0), "{}", tenant.errors());
        assert!(
            guest.operate("logs").contains("Power down")
                && guest.operate("wait").contains("with 0")
        );
        assert_becomes("the VFs are as they were", untouched(), settings);
    }

    #[test]
    fn a_policy_is_chosen_and_saved() {
        let _igb = host::give_igb_to_the_host();
        let file = Guide::new(VF_GUIDE).block(0).to_owned();
        let guide = Guide::new(include_str!("../../../docs/choosing.md")).replace("60s", "5s");
        let command = guide.block(0).lines().next().unwrap().to_owned();
        let (_tenant, guest) = launch(&guide, &file, &command);
        guest.log_in("ringfence igbvf");
        Nic::up(&guest, IGB_VF);
        guest.sh("(socat -u /dev/zero TCP:10.0.0.1:9 &)");
        guide.replace(&command, "").run(0);
        assert_eq!(guest.status().text("policy_in_force"), Some("recycle"));
        assert!(host::sh("cat /tmp/guide/t1.toml").contains("policy = \"recycle\""));
    }
}
