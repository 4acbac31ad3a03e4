//! Which engine a tenant gets if it names none.

use super::key::Holder;
use super::{EngineName, KeyValues, TenantSpec, flag};

/// The names below are cloud-hypervisor's, and the embedded engine lacks them. A name that neither
/// engine has is a typing mistake, for which the embedded engine has the better message.
const FLAGS: &str = "debug-console event-monitor fs fw-cfg-config generic-vhost-user host-data igvm \
    ivshmem landlock landlock-rules log-file log-format memory-zone no-shutdown numa pci-segment \
    platform pmem pvmemcontrol pvpanic rate-limit-group rng rtc seccomp tpm user-device vdpa watchdog";
const CPU_KEYS: &str = "topology kvm_hyperv max_phys_bits features nested core_scheduling profile";
const MEMORY_KEYS: &str = "hotplug_method hotplug_size hotplugged_size reserve";
const DISK_KEYS: &str = "num_queues queue_size queue_affinity bw_size bw_one_time_burst bw_refill_time \
    ops_size ops_one_time_burst ops_refill_time rate_limit_group pci_segment backing_files sparse \
    lock_granularity";

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

fn key_among(names: &str, written: &KeyValues) -> Option<String> {
    written.pairs().find(|pair| is_among(names, pair.key)).map(|pair| format!("{}=", pair.key))
}

impl TenantSpec {
    /// A whole key that only cloud-hypervisor has.
    pub fn key_of_cloud_hypervisor(&self) -> Option<super::Flag> {
        let keys = [
            (flag::FIRMWARE, self.firmware.is_set()),
            (flag::NET, self.net.is_set()),
            (flag::VSOCK, self.vsock.is_set()),
            (flag::API_SOCKET, self.api_socket.is_set()),
        ];
        keys.into_iter().find_map(|(flag, is_set)| is_set.then_some(flag))
    }

    /// The first setting that only cloud-hypervisor has.
    fn need_for_cloud_hypervisor(&self) -> Option<String> {
        let mut adopted = self.clone();
        // A mistake is reported once the engine is known.
        let _ = adopted.adopt_engine_flags();
        let Self { cpus, memory, disks, console, engine_flags, .. } = &adopted;
        let of_disk = |written: &KeyValues| {
            let format = written.text("image_type").filter(|it| !it.eq_ignore_ascii_case("raw"));
            format.map(|it| format!("image_type={it}")).or(key_among(DISK_KEYS, written))
        };
        let needs = [
            adopted.key_of_cloud_hypervisor().map(|flag| flag.to_string()),
            engine_flags
                .names()
                .find(|it| is_among(FLAGS, it.trim_start_matches('-')))
                .map(Into::into),
            cpus.as_ref().and_then(|cpus| key_among(CPU_KEYS, &cpus.written)),
            cpus.as_ref().filter(|cpus| cpus.max > cpus.boot).map(|_| "max=".into()),
            memory.as_ref().and_then(|memory| key_among(MEMORY_KEYS, &memory.written)),
            disks.iter().find_map(|disk| of_disk(&disk.written)),
            console
                .as_ref()
                .filter(|it| !it.has("off") && !it.has("null"))
                .map(|_| flag::CONSOLE.to_string()),
        ];
        needs.into_iter().flatten().next()
    }

    /// Gives a tenant without an `engine` cloud-hypervisor, if it needs that, and says so.
    pub fn choose_engine(&mut self) {
        if let Some(need) =
            self.engine.is_none().then(|| self.need_for_cloud_hypervisor()).flatten()
        {
            log::warn!("the engine is cloud-hypervisor, because the embedded one has no {need}");
            self.engine = Some(EngineName::CloudHypervisor);
        }
    }
}

#[test]
fn only_what_the_embedded_engine_lacks_is_a_need() {
    for (flags, need) in [
        ("--kernel k --cpus 2 --disk d,image_type=raw --console off", None),
        ("--memory hugepage=on --polcy bounce", None),
        ("--net tap0", Some("--net")),
        ("--fs socket=s", Some("--fs")),
        ("--cpus 1,max=2", Some("max=")),
        ("--memory 1G,hotplug_size=1G", Some("hotplug_size=")),
        ("--disk d,image_type=qcow2", Some("image_type=qcow2")),
    ] {
        let spec = TenantSpec { engine_flags: flags.split(' ').collect(), ..Default::default() };
        assert_eq!(spec.need_for_cloud_hypervisor().as_deref(), need, "{flags}");
    }
}
