//! Switches that pin all RAM, and that start and end traps, on the embedded engine.

use std::time::Duration;

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Edu, FailingHost, Guest, Launch, assert_becomes};

use crate::failing_calls::each_call;

struct Tenant {
    guest: Guest,
    at_rest: [u64; 3],
}

const AT_REST: &str = "single-use";

impl Tenant {
    fn launch(failing: &FailingHost) -> Self {
        let launch = Launch::new(AT_REST).set("--memory", "size=256M").device(EDU);
        let guest = Guest::new(launch.name(), failing.run(|| launch.spawn()));
        guest.log_in("ringfence edu");
        let at_rest = host::holdings(guest.process.id().into());
        Self { guest, at_rest }
    }

    /// Status may name a policy only if real DMA obeys it.
    fn assert_status_is_true(&self) {
        let Some(policy) = self.guest.status().text("policy_in_force").map(String::from) else {
            assert!(!host::is_bus_master(EDU));
            self.guest.unload_frontend();
            self.guest.sh("modprobe ringfence");
            return;
        };
        let edu = Edu::of(&self.guest, EDU);
        assert_eq!(
            edu.reaches_a_buffer_and_beyond(edu.alloc(2)),
            [true, policy == "direct-map"],
            "{policy}"
        );
    }
}

#[test]
fn status_stays_true_and_nothing_leaks() {
    let failing = FailingHost::default();
    let mut tenant = Tenant::launch(&failing);
    for (from, to) in [("direct-map", "software"), ("software", "direct-map")] {
        each_call(&format!("a switch to {to}"), 5, |skipped| {
            tenant.guest.switch_to(from);
            failing.fail_after(skipped, |_| true);
            let (code, report) = host::ringfence(&format!("policy set {} {to}", tenant.guest.name));
            let failed = failing.recover();
            println!("call {skipped}, {failed:x?}: {report}");
            assert!(code == 0 || failed.is_some());
            if let Some(code) = tenant.guest.process.wait_for(Duration::from_millis(500)) {
                assert!(
                    code == 1 && tenant.guest.process.errors().contains("Cannot allocate memory")
                );
                tenant = Tenant::launch(&failing);
                return true;
            }
            tenant.assert_status_is_true();
            tenant.guest.switch_to(AT_REST);
            let pid = tenant.guest.process.id().into();
            assert_becomes("what it holds", tenant.at_rest, || host::holdings(pid));
            failed.is_some()
        });
    }
    tenant.guest.power_off();
}
