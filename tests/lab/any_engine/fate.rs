//! Guests that pass, fail, panic and hang.

use std::process::Command;
use std::time::Duration;

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{CMDLINE, Launch, Process, Status, assert_becomes, wait_until};
use ringfence_openapi::assert_is;

const MANUAL: &str = include_str!("../../../docs/ci.md");

/// The manual's script. A panic halts the guest.
fn job(command: &str, timeout: &str) -> Process {
    let text = MANUAL.split("```").nth(1).unwrap().trim_start_matches("sh\n");
    std::fs::write("/tmp/in-guest", text).unwrap();
    let (mut script, engine) = (Command::new("sh"), std::env::var("LAB_ENGINE").unwrap());
    script.args(["-e", "/tmp/in-guest", command, "--engine", &engine, "--device", EDU]);
    script.envs([("KERNEL", "/boot/vmlinux"), ("INITRD", "/lab/host.cpio"), ("TIMEOUT", timeout)]);
    Process::spawn(script.env("CMDLINE", format!("{CMDLINE} panic=0")))
}

#[test]
fn the_manuals_job_ends_with_its_script() {
    let temporary_files = || host::sh("ls -d /tmp/tmp.* 2>/dev/null || true");
    let (before, mut job) = (temporary_files(), job("echo begun; sleep 1000", "170s"));
    job.expect("begun");
    job.signal(rustix::process::Signal::TERM);
    assert_eq!(job.wait(), Some(4));
    assert!(!host::is_in_use(EDU) && temporary_files() == before);
}

/// Its console says nothing, so only these modules can tell.
fn panics_with(modules: &str) -> Launch {
    let script =
        format!("mount -t proc proc /proc; modprobe -a {modules}; echo c >/proc/sysrq-trigger");
    let cmdline = CMDLINE.replace("ttyS0", "null");
    Launch::by_default()
        .set("--cmdline", &format!("{cmdline} panic=0 rdinit=/bin/sh -- -c \"{script}\""))
}

fn state(launch: &Launch) -> (String, u64) {
    let status = Status::of(launch.name());
    (status.text("guest_state").unwrap().into(), status.count("boots"))
}

#[test]
fn the_frontend_tells_of_a_panic_and_the_guest_is_held_until_it_is_rebooted_or_stopped() {
    let launch = panics_with("ringfence").device(EDU);
    let mut tenant = launch.spawn_in_background();
    let events = launch.attend("events");
    assert_becomes("its state", ("crashed".into(), 1), || state(&launch));
    events.expect(r#""event":"crashed""#);
    assert_is(&Status::of(launch.name()).0, "Status");
    host::await_listed(" crashed ");
    wait_until("it burns no core", || {
        let before = host::vcpu_ticks();
        std::thread::sleep(Duration::from_secs(1));
        host::vcpu_ticks() == before
    });

    host::sh(&format!("ringfence reboot {}", launch.name()));
    assert_becomes("its state", ("crashed".into(), 2), || state(&launch));
    assert_eq!(host::ringfence(&format!("stop {}", launch.name())).0, 1);
    assert_eq!(tenant.wait(), Some(1));
    events.expect(r#""event":"ended","exit_code":1"#);
}

#[test]
fn pvpanic_tells_of_a_panic() {
    let mut tenant = panics_with("pvpanic_mmio pvpanic_pci").flag("--no-reboot").spawn();
    assert!(
        tenant.wait() == Some(1) && tenant.errors().contains("has panicked"),
        "{}",
        tenant.errors()
    );
}

mod long {
    use super::*;

    #[test]
    fn the_manuals_job_tells_a_pass_a_failure_a_panic_and_a_hang_apart() {
        for (command, timeout, code, log) in [
            ("grep -q Linux /proc/version # it's a comment", "170s", 0, ""),
            ("exit 7", "170s", 7, ""),
            ("echo c >/proc/sysrq-trigger", "170s", 1, "has panicked: sysrq triggered crash"),
            ("sleep 1000", "12s", 4, "its timeout of 12s"),
        ] {
            let mut job = job(command, timeout);
            let (ended, errors) = (job.wait(), job.errors());
            assert!(ended == Some(code) && errors.contains(log), "{command}: {ended:?} {errors}");
        }
    }

    #[test]
    fn a_missing_root_is_named_and_no_protection_is_advised_against() {
        let launch = Launch::by_default().without("--initramfs").without("--serial").device(EDU);
        let launch = launch.cmdline("panic=0 root=/dev/vda");
        let _tenant = launch.spawn_in_background();
        assert_becomes("its state", ("crashed".into(), 1), || state(&launch));
        let [status, log] =
            ["status", "logs"].map(|verb| host::sh(&format!("ringfence {verb} {}", launch.name())));
        assert!(
            status.contains("Unable to mount root fs") && log.contains("Unable to mount root fs"),
            "{status}"
        );
        assert!(!status.contains("direct-map") && !status.contains("iommu=off"), "{status}");
    }

    #[test]
    fn no_reboot_ends_at_a_reset_and_says_why_that_is_a_failure() {
        for (init, reason) in [("/bin/reboot -- -f", "has reset"), ("/bin/false", "has panicked")] {
            let mut tenant =
                Launch::for_disks().cmdline(&format!("rdinit={init}")).flag("--no-reboot").spawn();
            let (code, errors) = (tenant.wait(), tenant.errors());
            assert!(code == Some(1) && errors.contains(reason), "{init}: {code:?} {errors}");
        }
    }

    #[test]
    fn a_reboot_loop_waits_ever_longer() {
        let launch = Launch::for_disks().cmdline("rdinit=/bin/false");
        let tenant = launch.spawn_in_background();
        let events = launch.attend("events");
        for delay in [1000, 2000, 4000] {
            events.expect(&format!(r#""delay_ms":{delay},"#));
        }
        assert!(tenant.errors().contains("keeps rebooting"));
        let status = Status::of(launch.name());
        assert!(status.count("boots") >= 5 && status.count("crashes") >= 5, "{status:?}");
    }
}
