//! cloud-hypervisor's own client, on a tenant's control socket.

use ringfence_lab::host::{self, EDU};
use ringfence_lab::{Launch, wait_until};

#[test]
fn it_pings_inspects_and_shuts_down_a_tenant_of_either_engine() {
    for (engine, shutdown) in [("embedded", "shutdown"), ("cloud-hypervisor", "shutdown-vmm")] {
        let launch = Launch::new("persistent").set("--engine", engine).device(EDU);
        let mut tenant = launch.spawn();
        let remote = |command: &str| {
            format!(
                "/lab/external/ch-remote --api-socket /run/ringfence/{}.sock {command}",
                launch.name()
            )
        };
        wait_until("it runs", || host::sh(&remote("info 2>&1 || true")).contains("Running"));
        assert!(
            host::sh(&remote("ping")).contains("ringfence")
                && host::sh(&remote("info")).contains(EDU)
        );
        host::sh(&remote(shutdown));
        // Both calls cut the guest off.
        assert_eq!(tenant.wait(), Some(4), "{}", tenant.errors());
    }
}
