//! Starting cloud-hypervisor, and adding a device and RAM to its running guest.

use libc::{SYS_mmap, SYS_pread64, SYS_pwrite64, SYS_statx};
use ringfence_lab::host::{self, EDU, SECOND_EDU};
use ringfence_lab::{Edu, FailingHost, Guest, MIB, Process, assert_becomes, wait_until};
use serde_json::json;

use crate::external::fleet::{self, SOCKET, remote, try_remote};
use crate::failing_calls::each_call;

fn boot(failing: &FailingHost, policy: &str) -> Guest {
    let mut command = fleet::stand_in();
    let process = failing.run(|| Process::spawn(command.args(["--api-socket", SOCKET])));
    let guest = fleet::reach(process);
    let vm = json!({
        "payload": fleet::payload(&format!("ringfence.policy={policy} memhp_default_state=online")),
        "memory": { "size": 256 * MIB, "hotplug_size": 2048 * MIB },
        "serial": { "mode": "Tty" },
        "console": { "mode": "Off" },
        "devices": [{ "path": host::sysfs(EDU) }],
    });
    std::fs::write("/tmp/vm.json", vm.to_string()).unwrap();
    remote("create /tmp/vm.json");
    remote("boot");
    guest.log_in("ringfence edu");
    guest
}

fn assert_is_protected(guest: &Guest, device: &str) {
    let edu = Edu::of(guest, device);
    assert_eq!(edu.reaches_a_buffer_and_beyond(edu.alloc(2)), [true, false]);
}

fn shut_down(mut guest: Guest) {
    guest.assert_no_kernel_warning();
    remote("shutdown-vmm");
    assert_eq!(guest.process.wait(), Some(0));
    fleet::assert_all_is_released(EDU);
}

#[test]
fn a_start_works_or_ends_both_processes_with_a_reason() {
    let mut command = fleet::stand_in();
    command.args(["--api-socket", SOCKET]);
    let failing = FailingHost::default();
    each_call("a start", 50, |skipped| {
        failing.fail_after(skipped, |_| true);
        let mut process = failing.run(|| Process::spawn(&mut command));
        wait_until("it answers or ends", || {
            process.has_ended() || try_remote("ping").status.success()
        });
        let failed = failing.recover();
        if process.has_ended() {
            // 127 is the dynamic loader's failure.
            let (code, errors) = (process.wait(), process.errors());
            let is_explained = errors.contains("ringfence: ") || code == Some(127);
            assert!(failed.is_some() && is_explained, "{failed:x?}: {code:?} {errors}");
        }
        assert!(!process.errors().contains("panicked"), "{failed:x?}: {}", process.errors());
        drop(process);
        fleet::assert_all_is_released(EDU);
        failed.is_some()
    });
}

#[test]
fn a_device_is_protected_or_given_back() {
    let failing = FailingHost::default();
    let guest = boot(&failing, "software");
    let (pid, add) = (
        guest.status().count("pid"),
        format!("add-device path={},id=new", host::sysfs(SECOND_EDU)),
    );
    // A removed device's socket stays open until the next call to add one, even a refused call.
    let holdings = || {
        assert!(!try_remote("add-device path=/absent").status.success());
        host::holdings(pid)
    };
    let before = holdings();
    each_call("a device's hot-add", 50, |skipped| {
        failing.fail_after(skipped, |_| true);
        let (answer, failed) = (try_remote(&add), failing.recover());
        println!("call {skipped}, {failed:x?}: {answer:?}");
        assert!(answer.status.success() || failed.is_some());
        if answer.status.success() {
            // The VMM took a lost access to config space as a device's answer, and may have set it up wrong.
            let is_lost = failed.is_some_and(|it| [SYS_pread64, SYS_pwrite64].contains(&it.number));
            match is_lost {
                true => assert!(guest.process.errors().contains("Cannot allocate memory")),
                false => assert_is_protected(&guest, SECOND_EDU),
            }
            remote("remove-device new");
        }
        wait_until("the host has the device back", || !host::is_in_use(SECOND_EDU));
        assert!(!host::is_bus_master(SECOND_EDU));
        assert_eq!(guest.status().0["devices"].as_array().unwrap().len(), 1);
        assert_becomes("its descriptors and threads", [before[0], before[1]], || {
            let [descriptors, threads, _] = holdings();
            [descriptors, threads]
        });
        failed.is_some()
    });
    assert_is_protected(&guest, EDU);
    shut_down(guest);
}

#[test]
fn added_ram_reaches_the_iommu_through_another_connection() {
    let failing = FailingHost::default();
    let guest = boot(&failing, "persistent");
    each_call("RAM's hot-add", 3, |skipped| {
        let size = (3 + skipped as u64) * 128 * MIB;
        failing.fail_after(skipped, |call| [SYS_mmap, SYS_statx].contains(&call.number));
        remote(&format!("resize --memory {size}"));
        let failed = failing.recover();
        assert_eq!(guest.status().count("memory_bytes"), size, "{failed:x?}");
        assert_is_protected(&guest, EDU);
        failed.is_some()
    });
    shut_down(guest);
}
