//! A whole life on the embedded engine: launch, attach, map, detach, unmap and the end.

use libc::{SYS_ioctl, SYS_pread64, SYS_pwrite64};
use ringfence_lab::host::{self, EDU_PAIR};
use ringfence_lab::{Call, FailingHost, FlatTest, Process, wait_until};

use crate::failing_calls::each_call;

/// The last call before the guest runs.
const KVM_SET_REGS: u64 = 0x4090_ae82;
const COMMAND_REGISTER: u64 = 7 << 40 | 4;

/// Once the guest runs, its own accesses to a device are left alone: it would only get lost.
fn all_but_the_guests() -> impl FnMut(&Call) -> bool {
    let mut guest_runs = false;
    move |&Call { number, arguments }| {
        guest_runs |= number == SYS_ioctl && arguments[1] == KVM_SET_REGS;
        let is_the_gate = arguments[2..4] == [1, COMMAND_REGISTER];
        !guest_runs || is_the_gate || ![SYS_pread64, SYS_pwrite64].contains(&number)
    }
}

#[test]
fn it_is_protected_or_ends_with_a_reason_and_leaves_nothing() {
    let tests = FlatTest::all_in("/lab/bare-metal");
    let test = tests.iter().find(|test| test.name == "failing_host").unwrap();
    let (failing, mut wrong) = (FailingHost::default(), Vec::new());
    each_call("a tenant's life", 100, |skipped| {
        failing.fail_after(skipped, all_but_the_guests());
        let flags = test.key("extra_params").split_whitespace();
        let mut tenant = failing.run(|| Process::spawn(test.on_ringfence("32M").args(flags)));
        let (code, failed) = (tenant.wait(), failing.recover());
        let (output, errors) = (tenant.output(), tenant.errors());
        // The guest's success is 1 too, and 127 is the dynamic loader's failure.
        let is_explained = output.contains("SUMMARY") || errors.contains("ringfence: ");
        if !matches!(code, Some(1 | 127)) || !is_explained || output.contains("FAIL") {
            wrong.push(format!("call {skipped}, {failed:x?}: {code:?}\n{output}{errors}"));
        }
        assert!(failed.is_some() || output.contains("DMA lands"), "{output}{errors}");
        drop(tenant);
        for device in EDU_PAIR {
            wait_until("the device is free", || !host::is_in_use(device));
            assert!(!host::is_bus_master(device), "{failed:x?}");
        }
        failed.is_some()
    });
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert_eq!(host::pinned_kib(), 0);
}
