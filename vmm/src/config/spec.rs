//! Every key of a tenant. To add a key, add one entry here.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use ringfence_backend::vfio::{Allowed, Backend};
use ringfence_policies::{Limits, Policy};

use super::balloon::BalloonSpec;
use super::key::{Count, Flag, Holder, Key, Places, Typed, tenant_spec};
use super::placement::{Affinity, Numa};
use super::values::{self, parsed, read_with};
use super::{
    CpuSpec, DeviceSpec, DiskSpec, EngineFlags, EngineName, HostConfig, KeyValues, Labels,
    MemorySpec,
};
use crate::process::TenantName;

tenant_spec! {
    keys {
        /// What other commands call this tenant [default: the file's name, or tenant-<process id>]
        name: Option<TenantName>, NAME = "--name", RUN | SERVE | FILE | USAGE, parsed;
        /// What runs the guest: embedded, or cloud-hypervisor, which gets every flag that is not listed here [default: embedded, unless the tenant needs the other]
        engine: Option<EngineName>, ENGINE = "--engine", RUN | FILE | USAGE, values::engine;

        /// A vmlinux with a PVH entry point, a bzImage, or a multiboot ELF file
        kernel: Option<PathBuf>, KERNEL = "--kernel", RUN | FILE | VMM, Typed::path;
        /// The kernel's initramfs
        initramfs: Option<PathBuf>, INITRAMFS = "--initramfs", RUN | FILE | VMM, Typed::path;
        /// The kernel's command line
        cmdline: Option<String>, CMDLINE = "--cmdline", RUN | FILE | VMM, parsed;
        /// Firmware that boots the guest's own kernel from its disk, on cloud-hypervisor
        firmware: Option<PathBuf>, FIRMWARE = "--firmware", RUN | FILE | VMM, Typed::path;
        /// [boot=]<vCPUs> [default: boot=1]
        cpus: Option<CpuSpec>, CPUS = "--cpus", RUN | FILE | VMM, values::keyed("boot");
        /// The host's CPUs that the vCPUs run on: one for each, as in 4-7, or sets, as in [0@[4,5],1@[6,7]]
        affinity: Affinity, AFFINITY = "--affinity", RUN | FILE, Affinity::parse;
        /// Keep RAM and threads on one NUMA node: auto for that of the first device, or a node's number [default: off]
        numa: Option<Numa>, NUMA = "--numa", RUN | FILE, Numa::parse;
        /// [size=]<bytes>[,shared=on][,hugepages=on][,hugepage_size=<bytes>][,prefault=on][,thp=off][,mergeable=on] [default: size=512M]
        memory: Option<MemorySpec>, MEMORY = "--memory", RUN | FILE | VMM, values::keyed("size");
        /// Memory for the host to have back: [size=]<bytes>[,free_page_reporting=on][,deflate_on_oom=on][,unpinned=on]
        balloon: Option<BalloonSpec>, BALLOON = "--balloon", RUN | SERVE | FILE | VMM, values::keyed("size");
        /// tty, pty, null, off, file=<path> or socket=<path>. `ringfence logs` has its end in any mode but off [default: null]
        serial: Option<KeyValues>, SERIAL = "--serial", RUN | FILE | VMM, values::mode;
        /// The virtio console; the embedded engine has none, and takes only off or null
        console: Option<KeyValues>, CONSOLE = "--console", RUN | VMM, values::mode;
        /// [path=]<raw image>[,readonly=on][,direct=on], or vhost_user=on,socket=<path>
        disks: Vec<DiskSpec>, DISK = "--disk", RUN | FILE | VMM, values::keyed("path");
        /// A host device: [path=]<sysfs path, PCI address or interface>[,managed=on], or any VF of a NIC: pf=<NIC>[,mac=<address>][,vlan=<id>][,max_tx_rate=<Mbit/s>][,trust=on][,spoofchk=off]; then [,iommu=off][,id=<name>][,pci_device_id=<slot>]
        devices: Vec<DeviceSpec>, DEVICE = "--device", RUN | SERVE | FILE | VMM, DeviceSpec::parse;
        /// A virtio NIC on a tap of the host, on cloud-hypervisor: [tap=]<name>[,mac=<address>][,ip=<host's address>,mask=<mask>], and that program's other keys
        net: Vec<KeyValues>, NET = "--net", RUN | FILE | VMM, values::passed_on("tap");
        /// A socket between the host and the guest, on cloud-hypervisor: [cid=]<guest's id>,socket=<path>
        vsock: Option<KeyValues>, VSOCK = "--vsock", RUN | FILE | VMM, values::passed_on("cid");

        /// One of `ringfence policy list`, then any ,key=value [default: the host's, or bounce]
        policy: Option<Policy>, POLICY = "--policy", RUN | SERVE | FILE, parsed;
        /// Trap the registers of NICs with a profile under every policy, so that the tenant can switch to software. The embedded engine needs no notice
        may_trap: bool, MAY_TRAP = "--may-trap", RUN | SERVE | FILE, values::switch;
        /// The kernel's interface to the IOMMU: type1, iommufd, or auto for iommufd where it can be opened [default: the host's, or auto]
        host_iommu: Option<Backend>, HOST_IOMMU = "--host-iommu", RUN | SERVE | FILE | USAGE, read_with(values::host_iommu);
        /// Run without seccomp and Landlock
        no_sandbox: bool, NO_SANDBOX = "--no-sandbox", RUN | SERVE, values::switch;
        /// Start as root, and run as a user of this tenant's own, which gets only its devices and files
        own_user: bool, OWN_USER = "--own-user", RUN | SERVE, values::switch;
        /// A label for picking tenants: key=value
        labels: Labels, LABEL = "--label", RUN | SERVE | FILE | USAGE, parsed;

        /// How long the guest has to power off after SIGTERM. 0 cuts it off at once [default: 30s to react, and then 5min in all]
        stop_timeout: Option<Duration>, STOP_TIMEOUT = "--stop-timeout", RUN | SERVE | FILE | USAGE, read_with(values::stop_timeout);
        /// End the tenant when its guest resets or panics; with 1, unless the guest has given a code
        no_reboot: bool, NO_REBOOT = "--no-reboot", RUN | FILE, values::switch;
        /// Cut the guest off, and exit with 4, if it still runs after this time
        timeout: Option<Duration>, TIMEOUT = "--timeout", RUN | FILE | USAGE, read_with(values::run_timeout);
        /// Exit with 1 if the guest ends without a line ringfence-exit=N on its serial console. With one, the exit code is always N
        require_exit_code: bool, REQUIRE_EXIT_CODE = "--require-exit-code", RUN | FILE, values::switch;
        /// After a PCIe error, exit with 75 instead of 1, so that a supervisor knows to start the tenant again
        restartable: bool, RESTARTABLE = "--restartable", RUN | SERVE, values::switch;

        /// Offer cloud-hypervisor's REST API, on that engine: [path=]<socket> or fd=<descriptor>
        api_socket: Option<String>, API_SOCKET = "--api-socket", RUN | FILE | VMM, values::api_socket;
        /// The flags that cloud-hypervisor has and ringfence does not
        engine_flags: EngineFlags, ENGINE_FLAGS = "engine_flags", FILE, values::word;

        /// The most vCPUs that the guest will have; each gets a request queue [default: 8]
        vcpus: Option<u16>, VCPUS = "--vcpus", SERVE | USAGE, read_with(values::vcpus);
        /// The most RAM that the VMM may add later, which is then as fast as the rest
        hotplug_size: Option<u64>, HOTPLUG_SIZE = "--hotplug-size", SERVE | USAGE, read_with(values::memory_size);
        /// cloud-hypervisor's --api-socket, through which a stop presses the guest's power button [default: vmm.sock, beside the devices' sockets]
        vmm_api: Option<PathBuf>, VMM_API = "--vmm-api", SERVE, Typed::path;
    }
    rest {
        /// The limits of the tenant's file, tightened by the host's.
        pub limits: Limits,
        pub host: HostConfig,
        pub author: Author,
        /// The absolute path of the tenant's file.
        pub file: Option<PathBuf>,
        pub origins: Origins,
    }
}

/// Who has described the machine.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Author {
    #[default]
    Operator,
    /// A program that takes ringfence for cloud-hypervisor, such as libvirt or a pod's shim.
    FleetEngine { runs_a_pod: bool },
    /// A client of `--api-socket`, in `vm.create`.
    ApiClient,
    /// A VMM that has the machine already. Its devices and its balloon are its own, so they stay in `engine_flags`.
    Vmm,
}

/// The lines of the tenant file that keys came from.
#[derive(Clone, Default)]
pub struct Origins {
    /// The file's path as the operator typed it.
    pub(super) path: PathBuf,
    pub(super) lines: Vec<(Flag, usize)>,
}

impl Origins {
    /// A list has two lines if `engine_flags` adds to it.
    fn lines_of(&self, flag: Flag) -> impl Iterator<Item = usize> {
        self.lines.iter().filter(move |(known, _)| *known == flag).map(|(_, line)| *line)
    }

    /// Adds the file and the line to an error that has a [`Flag`] as its context.
    pub fn locate(&self, error: anyhow::Error) -> anyhow::Error {
        let lines = error.downcast_ref().into_iter().flat_map(|flag| self.lines_of(*flag));
        match &*Vec::from_iter(lines.map(|line| line.to_string())).join(" or ") {
            "" => error,
            lines => error.context(format!("{}: line {lines}", self.path.display())),
        }
    }
}

/// How a tenant's devices are opened, whenever they are added.
#[derive(Clone, Copy, Default)]
pub struct Assignment {
    pub may_trap: bool,
    pub host_iommu: Backend,
    pub allowed: Allowed,
}

/// A flag, and the file that it names for the guest to start from.
pub type BootFile = (Flag, PathBuf);

pub fn keys_in(places: Places) -> impl Iterator<Item = &'static Key> {
    KEYS.iter().filter(move |key| key.places.contains(places))
}

/// Putting a spec together from its sources.
impl TenantSpec {
    /// Takes from the tenant file whatever the flags have left open.
    pub fn fill_in(&mut self, mut from_file: Self) {
        let replaced = Vec::from_iter(KEYS.iter().filter(|key| (key.is_set)(self)));
        from_file.origins.lines.retain(|(flag, _)| replaced.iter().all(|key| key.flag != *flag));
        KEYS.iter().for_each(|key| (key.fill_in)(self, &mut from_file));
        (self.limits, self.file, self.origins) =
            (from_file.limits, from_file.file, from_file.origins);
    }

    /// Takes from a snapshot's tenant file whatever the flags have left open. A device that takes the
    /// place of a saved one gets its slot, its id and its address.
    pub fn fill_in_saved(&mut self, saved: Self) -> anyhow::Result<()> {
        use flag::*;
        let fixed = [
            ENGINE,
            FIRMWARE,
            CPUS,
            MEMORY,
            BALLOON,
            CMDLINE,
            NET,
            VSOCK,
            POLICY,
            API_SOCKET,
            ENGINE_FLAGS,
        ];
        if let Some(key) = KEYS.iter().find(|key| fixed.contains(&key.flag) && (key.is_set)(self)) {
            anyhow::bail!("{} cannot change when a guest is restored; leave it out", key.flag);
        }
        self.devices.iter_mut().zip(&saved.devices).for_each(|(new, old)| new.succeed(old));
        self.disks.iter_mut().zip(&saved.disks).try_for_each(|(new, old)| new.succeed(old))?;
        self.fill_in(Self { file: None, ..saved });
        Ok(())
    }

    /// Gives a key these values, unless it has one.
    pub fn add_unless_set(&mut self, flag: Flag, words: &[String]) -> anyhow::Result<()> {
        let Some(key) = KEYS.iter().find(|key| key.flag == flag && !(key.is_set)(self)) else {
            return Ok(());
        };
        words.iter().try_for_each(|word| key.add(self, word.as_ref(), "".as_ref())).context(flag)
    }

    /// Applies the defaults and the limits of host.toml.
    pub fn add_host(&mut self, host: HostConfig) {
        self.may_trap |= host.may_trap;
        self.host_iommu =
            self.host_iommu.or(Some(host.host_iommu).filter(|it| *it != Backend::default()));
        self.limits = host.limits.and(&self.limits);
        self.host = host;
    }

    /// Moves the flags that ringfence has too out of `engine_flags`, so that none avoids the checks.
    pub fn adopt_engine_flags(&mut self) -> anyhow::Result<()> {
        let is_vmms_own = [flag::DEVICE, flag::BALLOON].map(|it| (self.author, it));
        for key in keys_in(Places::VMM).filter(|it| !is_vmms_own.contains(&(Author::Vmm, it.flag)))
        {
            let Some(words) = self.engine_flags.take(key.flag.0) else { continue };
            // If the command line has given values too, no line can be blamed.
            let is_all_from_file =
                !(key.is_set)(self) || self.origins.lines_of(key.flag).count() > 0;
            let line =
                self.origins.lines_of(flag::ENGINE_FLAGS).next().filter(|_| is_all_from_file);
            let mut add = || {
                let is_list = key.count == Count::List;
                ensure!(
                    is_list || !(key.is_set)(self),
                    "{} is also set elsewhere; keep one",
                    key.flag
                );
                ensure!(
                    words.len() == 1 || is_list && !words.is_empty(),
                    "give {} one value",
                    key.flag
                );
                words.iter().try_for_each(|word| key.add(self, word, "".as_ref()).context(key.flag))
            };
            add().context(flag::ENGINE_FLAGS)?;
            self.origins.lines.extend(line.map(|line| (key.flag, line)));
        }
        Ok(())
    }

    /// The same tenant without its machine, for a client that brings another.
    pub(super) fn without_machine(&self, author: Author) -> Self {
        let mut spec = Self { author, origins: Origins::default(), ..self.clone() };
        let of_machine = keys_in(Places::VMM).filter(|key| key.flag != flag::API_SOCKET);
        of_machine.for_each(|key| (key.clear)(&mut spec));
        Self { engine_flags: EngineFlags::default(), ..spec }
    }
}

/// What follows from the keys.
impl TenantSpec {
    pub fn tenant_name(&self) -> TenantName {
        self.name.clone().unwrap_or(TenantName::of_process(std::process::id()))
    }

    pub fn engine_name(&self) -> EngineName {
        self.engine.unwrap_or_default()
    }

    pub fn is_standing_in(&self) -> bool {
        matches!(self.author, Author::FleetEngine { .. })
    }

    /// False if a guest comes only when a client or another VMM brings one.
    pub fn boots_a_guest(&self) -> bool {
        self.kernel.is_some() || self.firmware.is_some() || self.engine_flags.has("--igvm")
    }

    /// Whether nobody but ringfence makes, stops or inspects the VM. Only then can a command move it.
    pub fn is_only_client(&self) -> bool {
        self.boots_a_guest() && !self.is_standing_in() && self.api_socket.is_none()
    }

    /// The values that only cloud-hypervisor reads, each with its flag.
    pub fn passed_values(&self) -> impl Iterator<Item = (&str, &KeyValues)> {
        let net = self.net.iter().map(|net| (flag::NET.0, net));
        net.chain(self.vsock.iter().map(|vsock| (flag::VSOCK.0, vsock)))
            .chain(self.engine_flags.all_values())
    }

    pub fn vsock_socket(&self) -> Option<&Path> {
        self.vsock.as_ref()?.text("socket").map(Path::new)
    }

    pub fn assignment(&self) -> Assignment {
        let host_iommu = self.host_iommu.unwrap_or_default();
        Assignment { may_trap: self.may_trap, host_iommu, allowed: self.host.allowed }
    }

    pub fn boot_files(&self) -> Vec<BootFile> {
        let all = [
            (flag::KERNEL, &self.kernel),
            (flag::INITRAMFS, &self.initramfs),
            (flag::FIRMWARE, &self.firmware),
        ];
        all.into_iter().filter_map(|(flag, path)| Some((flag, path.clone()?))).collect()
    }

    /// The files that a console's log must not overwrite.
    pub fn own_files(&self) -> Vec<PathBuf> {
        let boot_files = self.boot_files().into_iter().map(|(_, path)| path);
        let disks = self.disks.iter().filter_map(|disk| disk.path.clone());
        boot_files.chain(disks).chain(self.file.clone()).collect()
    }
}
