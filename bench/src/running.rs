//! A contender's guest, with the servers of its workloads.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use ringfence_lab::{CMDLINE, Guest, Process, REPORTING, Status, host, wait_until};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::contender::{Contender, Driver, Vmm};
use crate::plan::Plan;
use crate::workload::{self, FILES, Kind, Length, Speed, Workload};

pub const MEMORY_MIB: u32 = 320;
/// The guest's second GiB becomes one page.
const MEMORY_FOR_A_GIGANTIC_PAGE_MIB: u32 = 2304;
const MEMORY_FOR_BIG_RINGS_MIB: u32 = 640;
/// A disk is the guest's only PCI device of this class.
const DISK: &str = "$(dirname $(grep -l 0x010802 /sys/bus/pci/devices/*/class))";
const AWAIT_DISK: &str = "until [ -e /dev/nvme0n1 ]; do sleep 0.1; done";

#[derive(Deserialize, Serialize)]
pub struct Launched {
    pub contender: String,
    pub memory_mib: u32,
    /// Until the guest has loaded the device's driver.
    pub seconds_to_driver: f64,
    pub seconds_to_first_packet: f64,
}

pub struct Running<'a> {
    pub plan: &'a Plan,
    pub contender: &'static Contender,
    pub guest: Guest,
    pub device: &'a str,
    /// That one, and for forwarding the next.
    devices: &'a [String],
    address: Ipv4Addr,
}

fn command(
    plan: &Plan,
    who: &Contender,
    name: &str,
    devices: &[String],
    mib: u32,
    more: &str,
) -> Command {
    let (vcpus, strict) = (plan.vcpus, u8::from(who.driver == Driver::StockStrict));
    let cmdline = format!("{CMDLINE} nokaslr ipv6.disable=1 iommu.strict={strict} {more}");
    let iommu = if who.driver == Driver::None { "off" } else { "on" };
    let each =
        |flag: &dyn Fn(&str) -> String| Vec::from_iter(devices.iter().map(|it| flag(it))).join(" ");
    let assigned = each(&|device| format!("path={},iommu={iommu}", host::sysfs(device)));
    let machine =
        format!("--cpus boot={vcpus} --memory size={mib}M --serial tty --device {assigned}");
    let (program, flags) = match who.vmm {
        Vmm::Ringfence { engine, policy } => (
            plan.ringfence.clone(),
            format!("run --name {name} --engine {engine} --policy {policy} {machine}"),
        ),
        Vmm::CloudHypervisor => {
            (std::env::var("CLOUD_HYPERVISOR").unwrap(), format!("--console off {machine}"))
        }
        Vmm::Qemu => (
            "qemu-system-x86_64".into(),
            format!(
                "-accel kvm -M q35 -cpu host -smp {vcpus} -m {mib}M -nodefaults -display none \
                -name debug-threads=on -serial stdio -device virtio-iommu-pci {}",
                each(&|device| format!("-device vfio-pci,host={device}"))
            ),
        ),
    };
    let [kernel, initramfs, append] = match who.vmm {
        Vmm::Qemu => ["-kernel", "-initrd", "-append"],
        _ => ["--kernel", "--initramfs", "--cmdline"],
    };
    let mut command = Command::new("taskset");
    command.args(["-c", &plan.guest_cpus(), &program]).args(flags.split_whitespace());
    if who.reports {
        command.args(["--balloon", REPORTING]);
    }
    command.args([kernel, &plan.kernel, initramfs, &plan.initramfs, append, &cmdline]);
    command
}

impl<'a> Running<'a> {
    /// `slot` picks its device and its address.
    pub fn launch(
        plan: &'a Plan,
        contender: &'static Contender,
        slot: usize,
        workloads: &[&Workload],
        memory_mib: u32,
    ) -> (Self, Launched) {
        let (name, device) = (format!("bench{slot}"), &*plan.devices[slot]);
        let address = Ipv4Addr::from(u32::from(plan.first_address) + slot as u32);
        let has = |kind| workloads.iter().any(|it| it.kind == kind);
        let devices = &plan.devices[slot..=slot + usize::from(has(Kind::Forwarding))];
        let (memory_mib, pages) = match workloads.iter().any(|it| it.needs_a_gigantic_page()) {
            true => (MEMORY_FOR_A_GIGANTIC_PAGE_MIB, "hugepagesz=1G hugepages=1"),
            false if has(Kind::BigRings) => (MEMORY_FOR_BIG_RINGS_MIB, ""),
            false => (memory_mib, ""),
        };
        let (mut command, start) =
            (command(plan, contender, &name, devices, memory_mib, pages), Instant::now());
        let guest = Guest::new(&name, Process::spawn(&mut command));
        let running = Self { plan, contender, guest, device, devices, address };
        if let Some(cpu) = plan.spare_cpu().filter(|_| contender.polls()) {
            wait_until("the poller has started", || !running.threads("poller").is_empty());
            host::sh(&format!("taskset -cp {cpu} {}", running.threads("poller")));
        }
        let iommu_module = match contender.driver {
            Driver::None => "",
            Driver::Frontend => "ringfence",
            Driver::StockLazy | Driver::StockStrict => "virtio_iommu",
        };
        running.guest.log_in(&format!("{iommu_module} {}", plan.driver));
        let seconds_to_driver = start.elapsed().as_secs_f64();
        running.guest.sh(&match plan.has_disks() {
            true => AWAIT_DISK.into(),
            false => format!("guest-net-up eth0 {address} {}", plan.peer),
        });
        let launched = Launched {
            contender: contender.name.into(),
            memory_mib,
            seconds_to_driver,
            seconds_to_first_packet: start.elapsed().as_secs_f64(),
        };
        running.assert_protection();
        running.serve(workloads);
        running.gather_interrupts();
        (running, launched)
    }

    /// The VMM, and any that it has started.
    pub fn processes(&self) -> Vec<u32> {
        let pid = self.guest.process.id();
        let children = host::sh(&format!("cat /proc/{pid}/task/*/children 2>/dev/null || true"));
        [pid].into_iter().chain(children.split_whitespace().map(|it| it.parse().unwrap())).collect()
    }

    /// The ids of those whose names match.
    pub fn threads(&self, pattern: &str) -> String {
        let names = self.processes().into_iter().map(|pid| format!("/proc/{pid}/task/*/comm"));
        let names = Vec::from_iter(names).join(" ");
        host::sh(&format!("grep -lsxE '{pattern}' {names} | cut -d / -f 5"))
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.processes().into_iter().map(|pid| host::pinned_bytes(pid.into())).sum()
    }

    /// In both directions, as the NIC's driver counts them.
    pub fn packets(&self) -> Option<u64> {
        let sum =
            "cd /sys/class/net/eth0/*ics; read r <rx_packets; read t <tx_packets; echo $((r+t))";
        (!self.plan.has_disks()).then(|| self.guest.number(sum))
    }

    pub fn status(&self) -> Option<Status> {
        self.contender.policy().map(|_| self.guest.status())
    }

    /// A contender that ran without its protection would look fast.
    fn assert_protection(&self) {
        let device = match &*self.plan.driver {
            "nvme" => DISK,
            "virtio_net" => "/sys/class/net/eth0/device/..",
            _ => "/sys/class/net/eth0/device",
        };
        let domain = || self.guest.sh(&format!("cat {device}/iommu_group/type"));
        match self.contender.driver {
            Driver::None => {}
            Driver::StockLazy => assert_eq!(domain(), "DMA-FQ"),
            Driver::StockStrict => assert_eq!(domain(), "DMA"),
            Driver::Frontend => {
                let status = self.guest.status();
                assert_eq!(status.text("policy_in_force"), status.text("requested_policy"));
                assert_eq!(status.0["balloon"]["reporting"] == true, self.contender.reports);
            }
        }
    }

    fn gather_interrupts(&self) {
        let irqs_of = |device: &String| fs::read_dir(format!("{}/msi_irqs", host::sysfs(device)));
        for irq in self.devices.iter().flat_map(|device| irqs_of(device).unwrap()) {
            let irq = PathBuf::from("/proc/irq").join(irq.unwrap().file_name());
            // A vector that the guest has not enabled has no such file.
            let _ = fs::write(irq.join("smp_affinity_list"), self.plan.guest_cpus());
        }
    }

    fn serve(&self, workloads: &[&Workload]) {
        let names = Vec::from_iter(workloads.iter().map(|it| it.name)).join(" ");
        self.guest.sh(&format!("guest-serve {} {} {names}", self.address, self.plan.peer));
        if workloads.iter().any(|it| it.kind == Kind::DiskInUserSpace) {
            self.guest.load_vfio();
        }
    }

    /// What must not fall into a measurement of the workload.
    pub fn prepare_for(&self, workload: &Workload) {
        let driver = match workload.kind {
            Kind::Disk => "nvme",
            Kind::DiskInUserSpace => "vfio-pci",
            Kind::FileSet => {
                let all = Length::Count(FILES);
                workload::from_peer(self.plan.peer, "every-file", self.address, all)
                    .unwrap_or_else(|error| panic!("cannot fetch the file set: {error}"));
                return;
            }
            _ => return,
        };
        let folder = self.guest.sh(&format!("echo {DISK}"));
        if !self.guest.sh(&format!("readlink {folder}/driver")).ends_with(driver) {
            self.guest.bind_in_guest(&folder, driver);
            if workload.kind == Kind::Disk {
                self.guest.sh(AWAIT_DISK);
                self.gather_interrupts();
            }
        }
    }

    pub fn load(&self, workload: &Workload, length: Length) -> Result<Speed, String> {
        let name = workload.name;
        let command = match (workload.kind, length) {
            (Kind::Disk | Kind::DiskInUserSpace, _) => {
                format!("bench disk {name} {DISK} --{length}")
            }
            (Kind::Exits, Length::Count(count)) => {
                format!("echo {name} {count} >/sys/module/ballast/parameters/exits && echo 1")
            }
            _ => return workload::from_peer(self.plan.peer, name, self.address, length),
        };
        Speed::parse(&self.guest.try_sh(&format!("{command} 2>&1")).1)
    }
}

impl Drop for Running<'_> {
    /// The next guest needs its device, which a second process may hold for a moment longer.
    fn drop(&mut self) {
        if !self.guest.process.has_ended() {
            self.guest.process.signal(Signal::KILL);
        }
        wait_until("the device is free", || !self.devices.iter().any(|it| host::is_in_use(it)));
    }
}
