//! The host takes a device back from a running tenant.

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Launch, Status, wait_until};

/// The script has to end by itself: nothing could kill it.
fn assert_gives_way(launch: &Launch, script: &str) {
    let mut tenant = launch.spawn_in_background();
    let events = launch.attend("events");
    events.expect("booted");
    let mut command =
        ringfence_lab::Process::spawn(std::process::Command::new("sh").args(["-ec", script]));
    events.expect("device-recalled");
    assert_eq!([tenant.wait(), command.wait()], [Some(1), Some(0)]);
    assert!(tenant.errors().contains("the host takes"), "{}", tenant.errors());
}

#[test]
fn an_unbind_stops_the_tenant_and_says_so() {
    let driver = "/sys/bus/pci/drivers/vfio-pci";
    let launch = Launch::for_disks().set("--stop-timeout", "1s").device(EDU);
    assert_gives_way(&launch, &format!("echo {EDU} >{driver}/unbind; echo {EDU} >{driver}/bind"));
}

mod long {
    use super::*;

    #[test]
    fn virtual_functions_can_go_although_the_guest_has_an_hour_to_stop_and_never_does() {
        let _made = host::make_virtual_function();
        let launch = Launch::for_disks().set("--stop-timeout", "60min").device(host::IGB_VF);
        assert_gives_way(&launch, &format!("echo 0 >{}/sriov_numvfs", host::sysfs(host::IGB)));
    }

    #[test]
    fn a_guest_that_obeys_powers_off_first() {
        let launch = Launch::for_disks().cmdline("obey_button=1").device(EDU);
        let mut guest = launch.boot("ringfence");
        wait_until("it runs", || Status::of(launch.name()).text("policy_in_force").is_some());
        drop(host::unbind(EDU));
        assert!(guest.process.wait() == Some(1) && guest.process.output().contains("Power down"));
    }
}
