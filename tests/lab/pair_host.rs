//! Two emulated hosts on one network, with one disk between them. The tests run on the first.

mod long {
    use std::process::Command;

    use ringfence_lab::host::{self, IGB, IGB_VF};
    use ringfence_lab::{Conversation, Guest, Guide, Launch, Nic, Process, wait_until};

    use crate::any_engine::moving::assert_is_heard;

    fn attach(name: &str, through: &[&str]) -> Guest {
        let words = [through, &["ringfence", "console", name]].concat();
        let guest = Guest::new(name, Process::spawn(Command::new(words[0]).args(&words[1..])));
        guest.process.send("echo here-$((6 * 7))");
        guest.process.expect("here-42");
        guest.process.expect("@status 0@\n");
        guest
    }

    fn move_there_and_back(engine: &str) {
        let _igb = host::give_igb_to_the_host();
        wait_until("the other host is up", || {
            host::sh("ssh host2 true && echo up || true") == "up"
        });
        let launch = Launch::by_default()
            .set("--engine", engine)
            .set("--memory", "size=256M")
            .set("--name", "t1");
        let launch = launch
            .with("--label", "tier=web")
            .with("--device", &format!("pf={IGB}"))
            .with("--disk", "/dev/vdb");
        let mut guest = launch.boot("ringfence igbvf virtio_blk");
        guest.use_checked_memory(32);
        Nic::up(&guest, IGB_VF).start_conversation();
        let write =
            "head -c 262144 /dev/urandom | tee /tmp/written | dd of=/dev/vda conv=fsync 2>&1";
        let compare =
            "dd if=/dev/vda bs=256K count=1 iflag=direct 2>/dev/null | cmp - /tmp/written";
        guest.sh(write);
        let guide = Guide::new(include_str!("../../docs/moving.md"));
        (0..2).for_each(|block| println!("{}", host::sh(guide.block(block))));
        assert_eq!(guest.process.wait(), Some(0));

        let guest = attach("t1", &["ssh", "host2"]);
        assert_is_heard(&guest);
        guest.sh(compare);
        guest.sh(write);
        // This host's cache has the old bytes for as long as something has the disk open.
        let _holder = std::fs::File::open("/dev/vdb").unwrap();
        host::sh("head -c 1M /dev/vdb >/dev/null");
        guest.sh(write);
        println!(
            "{}",
            host::sh("ssh host2 ringfence migrate --label tier=web ssh://root@host1:22")
        );

        let guest = attach("t1", &[]);
        assert_is_heard(&guest);
        guest.sh(compare);
        guest.assert_memory_is_intact();
        Conversation(&guest).assert_ends_whole();
        guest.assert_no_kernel_warning();
        guest.process.send("poweroff -f");
        guest.operate("wait");
    }

    #[test]
    fn on_the_embedded_engine() {
        move_there_and_back("embedded");
    }

    #[test]
    fn on_cloud_hypervisor() {
        move_there_and_back("cloud-hypervisor");
    }
}
