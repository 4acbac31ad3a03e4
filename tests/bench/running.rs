//! A contender's guest. It is stopped between its trials, so that it takes no time from the others.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use ringfence_lab::{CMDLINE, Guest, Process, host, wait_until};
use rustix::process::Signal;

use crate::contender::{Contender, Driver, Vmm};
use crate::counts::{self, Counts};
use crate::measure::Plan;
use crate::record::{Launched, Trial};
use crate::{pace, workload};

pub const MEMORY_MIB: u32 = 320;

pub struct Running<'a> {
    plan: &'a Plan,
    contender: &'static Contender,
    slot: usize,
    guest: Guest,
    address: Ipv4Addr,
    kvm_folder: PathBuf,
    /// Those that only traffic changes, and that are too slow to read before each trial too.
    traffic_counts: Counts,
}

fn command(plan: &Plan, contender: &Contender, name: &str, device: &str, mib: u32) -> Command {
    let (vcpus, driver) = (plan.vcpus, contender.driver);
    let strict = u8::from(driver == Driver::StockStrict);
    let cmdline = format!("{CMDLINE} ipv6.disable=1 iommu.strict={strict}");
    let iommu = if driver == Driver::None { "off" } else { "on" };
    let machine = format!(
        "--cpus boot={vcpus} --memory size={mib}M --serial tty --device path={},iommu={iommu}",
        host::sysfs(device)
    );
    let (program, flags) = match contender.vmm {
        Vmm::Ringfence(policy) => {
            ("ringfence".into(), format!("run --name {name} --policy {policy} {machine}"))
        }
        Vmm::CloudHypervisor => {
            (std::env::var("CLOUD_HYPERVISOR").unwrap(), format!("--console off {machine}"))
        }
        Vmm::Qemu => (
            "qemu-system-x86_64".into(),
            format!(
                "-accel kvm -M q35 -cpu host -smp {vcpus} -m {mib}M -nodefaults -display none \
                -serial stdio -device virtio-iommu-pci -device vfio-pci,host={device}"
            ),
        ),
    };
    let [kernel, initramfs, append] = match contender.vmm {
        Vmm::Qemu => ["-kernel", "-initrd", "-append"],
        _ => ["--kernel", "--initramfs", "--cmdline"],
    };
    let mut command = Command::new("taskset");
    command.args(["-c", &plan.guest_cpus(), &program]).args(flags.split_whitespace());
    command.args([kernel, &plan.kernel, initramfs, &plan.initramfs, append, &cmdline]);
    command
}

impl<'a> Running<'a> {
    /// `slot` picks its device and its address.
    pub fn launch(
        plan: &'a Plan,
        contender: &'static Contender,
        slot: usize,
        memory_mib: u32,
    ) -> (Self, Launched) {
        let (name, device) = (format!("bench{slot}"), &plan.devices[slot]);
        let address = Ipv4Addr::from(u32::from(plan.first_address) + slot as u32);
        let start = Instant::now();
        let guest = Guest::new(
            &name,
            Process::spawn(&mut command(plan, contender, &name, device, memory_mib)),
        );
        let iommu_module = match contender.driver {
            Driver::None => "",
            Driver::Frontend => "ringfence",
            Driver::StockLazy | Driver::StockStrict => "virtio_iommu",
        };
        if let Some(cpu) = plan.spare_cpu().filter(|_| contender.polls()) {
            let tasks = format!("/proc/{}/task", guest.process.id());
            let find = format!("grep -lsx poller {tasks}/*/comm | cut -d / -f 5");
            wait_until("the poller has started", || !host::sh(&find).is_empty());
            host::sh(&format!("taskset -cp {cpu} $({find})"));
        }
        guest.log_in(&format!("{iommu_module} {}", plan.driver));
        guest.sh(&format!("guest-net-up eth0 {address} {}", plan.peer));
        let seconds_to_first_packet = start.elapsed().as_secs_f64();
        guest.sh(&format!("guest-serve {address} {}", plan.workloads.join(" ")));

        let kvm_folder = counts::kvm_folder(guest.process.id());
        let traffic_counts = Counts::default();
        let running = Self { plan, contender, slot, guest, address, kvm_folder, traffic_counts };
        running.assert_protection();
        for irq in fs::read_dir(format!("{}/msi_irqs", host::sysfs(device))).unwrap() {
            let irq = PathBuf::from("/proc/irq").join(irq.unwrap().file_name());
            // A vector that the guest has not enabled has no such file.
            let _ = fs::write(irq.join("smp_affinity_list"), plan.guest_cpus());
        }
        running.guest.process.signal(Signal::STOP);
        (
            running,
            Launched { contender: contender.name.into(), memory_mib, seconds_to_first_packet },
        )
    }

    /// A contender that ran without its protection would look fast.
    fn assert_protection(&self) {
        let domain = || self.guest.sh("cat /sys/class/net/eth0/device/iommu_group/type");
        match self.contender.driver {
            Driver::None => {}
            Driver::StockLazy => assert_eq!(domain(), "DMA-FQ"),
            Driver::StockStrict => assert_eq!(domain(), "DMA"),
            Driver::Frontend => {
                let status = self.guest.status();
                assert_eq!(status.text("policy_in_force"), status.text("requested_policy"));
            }
        }
    }

    fn read_traffic_counts(&mut self) -> Counts {
        let packets = "cd /sys/class/net/eth0/*ics; read r <rx_packets; read t <tx_packets";
        let packets = self.guest.number(&format!("{packets}; echo $((r+t))"));
        let mut now = Counts([("packets".into(), packets)].into());
        if let Vmm::Ringfence(_) = self.contender.vmm {
            now.add_tenant(&self.guest.status());
        }
        let earlier = std::mem::replace(&mut self.traffic_counts, now);
        self.traffic_counts.since(&earlier)
    }

    pub fn trial(&mut self, workload: &str, round: u32) -> Trial {
        let pid = self.guest.process.id();
        self.guest.process.signal(Signal::CONT);
        // Its overdue timers run before it answers.
        self.guest.sh(":");
        let before = Counts::of_process(pid, &self.kvm_folder);
        let (result, pace) = pace::during(self.plan.host_cpus[0], || {
            workload::run(self.plan.peer, workload, self.address, self.plan.seconds)
        });
        let mut counts = Counts::of_process(pid, &self.kvm_folder).since(&before);
        if result.is_ok() {
            counts.0.extend(self.read_traffic_counts().0);
        }
        self.guest.process.signal(Signal::STOP);
        Trial {
            contender: self.contender.name.into(),
            workload: workload.into(),
            round,
            failure: result.as_ref().err().cloned(),
            speed: result.unwrap_or_default(),
            pace,
            counts,
            pinned_bytes: host::pinned_bytes(pid.into()),
        }
    }

    /// For after a failed trial, which the guest may not have survived.
    pub fn relaunch(self) -> Self {
        let Self { plan, contender, slot, guest, .. } = self;
        drop(guest);
        Self::launch(plan, contender, slot, MEMORY_MIB).0
    }

    pub fn end(self) {
        self.guest.process.signal(Signal::CONT);
        self.guest.assert_no_kernel_warning();
    }
}
