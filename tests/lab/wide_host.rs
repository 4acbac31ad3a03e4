//! A host with enough CPUs for a device that has 1,024 MSI-X vectors.

mod long {
    use ringfence_lab::host::{self, WIDE};
    use ringfence_lab::{Guest, Launch, wait_until};

    /// Of the transmit queue of the last port.
    const LAST_VECTOR: u32 = 1021;

    fn the_last_vector_fires(engine: &str) {
        let launch = Launch::new("direct-map").set("--engine", engine).vcpus(6).device(WIDE);
        // The units' limit.
        let guest = Guest::new(launch.name(), launch.spawn_under(&["prlimit", "--nofile=65536"]));
        guest.log_in("ringfence");
        let folder = guest.sysfs(WIDE);
        let count = format!(
            "awk '/{} +{LAST_VECTOR}-edge/ {{ print $2 + $3 + $4 + $5 + $6 + $7 }}' /proc/interrupts",
            &folder[folder.len() - 12..]
        );
        guest.sh("until [ -e /dev/vport*p509 ]; do sleep 0.1; done");
        let before = guest.number(&count);
        wait_until("the vector fires", || {
            guest.number(&format!("echo text 2>/dev/null >$(ls /dev/vport*p509); {count}")) > before
        });
        let on_host = host::sh(&format!("grep -c 'vfio-msix.*{WIDE}' /proc/interrupts"));
        assert!(on_host.parse::<u32>().unwrap() > LAST_VECTOR, "{on_host}");
        guest.power_off();
    }

    #[test]
    fn on_the_embedded_engine() {
        the_last_vector_fires("embedded");
    }

    #[test]
    fn on_cloud_hypervisor() {
        host::external("CLOUD_HYPERVISOR").inspect(|_| the_last_vector_fires("cloud-hypervisor"));
    }
}
