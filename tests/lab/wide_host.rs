//! A host with enough CPUs for a device that has 1,024 MSI-X vectors.

mod long {
    use ringfence_lab::host::{self, WIDE};
    use ringfence_lab::{Guest, Launch, wait_until};

    /// A serial device, whose driver takes a vector for each queue of so many ports.
    fn the_last_vector_fires(engine: &str, device: &str, ports: u32) {
        let (last_port, last_vector) = (ports - 1, 2 * ports + 1);
        let launch = Launch::new("direct-map").set("--engine", engine).vcpus(6).device(device);
        // The units' limit.
        let guest = Guest::new(launch.name(), launch.spawn_under(&["prlimit", "--nofile=65536"]));
        guest.log_in("ringfence");
        let folder = guest.sysfs(device);
        let count = format!(
            "awk '/{} +{last_vector}-edge/ {{ print $2 + $3 + $4 + $5 + $6 + $7 }}' /proc/interrupts",
            &folder[folder.len() - 12..]
        );
        guest.sh(&format!("until [ -e /dev/vport*p{last_port} ]; do sleep 0.1; done"));
        let before = guest.number(&count);
        wait_until("the vector fires", || {
            guest.number(&format!("echo text 2>/dev/null >$(ls /dev/vport*p{last_port}); {count}"))
                > before
        });
        let on_host = host::sh(&format!("grep -c 'vfio-msix.*{device}' /proc/interrupts"));
        assert!(on_host.parse::<u32>().unwrap() > last_vector, "{on_host}");
        guest.power_off();
    }

    #[test]
    fn on_the_embedded_engine() {
        the_last_vector_fires("embedded", WIDE, 510);
    }

    /// Its device has 1,024 vectors too, but that program routes only 1,024 for a whole VM.
    #[test]
    fn on_cloud_hypervisor() {
        host::external("CLOUD_HYPERVISOR")
            .inspect(|_| the_last_vector_fires("cloud-hypervisor", "0000:00:0d.0", 490));
    }
}
