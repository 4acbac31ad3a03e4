//! A host with enough CPUs for a device that has 1,024 MSI-X vectors.

mod long {
    use ringfence_lab::host::{self, WIDE};
    use ringfence_lab::{Launch, wait_until};

    const SECOND: &str = "0000:00:0d.0";

    /// A serial device, whose driver takes a vector for each queue of so many ports.
    fn the_last_vector_fires(engine: &str, device: &str, ports: u32) {
        let (last_port, last_vector) = (ports - 1, 2 * ports + 1);
        let launch = Launch::new("direct-map").set("--engine", engine).vcpus(6).device(device);
        // The units' limit.
        let guest = launch.boot_under(&["prlimit", "--nofile=65536"], "ringfence");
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
    fn a_shortage_of_vectors_shows_in_status_and_the_guest_goes_on() {
        let switch = |state| format!("echo {state} | tee /sys/devices/system/cpu/cpu[3-6]/online");
        let _fewer_cpus = host::change(&switch(0), &switch(1));
        let other = std::env::var_os("CLOUD_HYPERVISOR").map(|_| "cloud-hypervisor");
        for engine in ["embedded"].into_iter().chain(other) {
            let launch = Launch::new("direct-map").set("--engine", engine).vcpus(6).device(SECOND);
            let guest = launch.boot_under(&["prlimit", "--nofile=65536"], "ringfence");
            wait_until("status says so", || guest.status().count("devices/0/missing_vectors") > 0);
            assert!(guest.operate("status").contains("the host has no more"));
            assert_ne!(host::sh(&format!("grep -c 'vfio-msix.*{SECOND}' /proc/interrupts")), "0");
            guest.power_off();
        }
    }

    #[test]
    fn on_the_embedded_engine() {
        the_last_vector_fires("embedded", WIDE, 510);
    }

    /// Its device has 1,024 vectors too, but that program routes only 1,024 for a whole VM.
    #[test]
    fn on_cloud_hypervisor() {
        the_last_vector_fires("cloud-hypervisor", SECOND, 490);
    }
}
