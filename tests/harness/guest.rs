//! A Linux guest, driven through a shell on its serial port.

use crate::{Process, Status};

/// Runs each line that it is sent, and frames its output. The quotes keep an echo from matching.
const SERVER: &str = r#"stty -echo; dmesg -n 1; echo '@''ready'; while read -r line; do eval "$line" </dev/null; echo "@""status $?@"; done"#;

/// Linux reads at most 256 bytes for each interrupt of a serial port, and cloud-hypervisor raises none
/// for the rest. So a longer command goes in pieces.
const LONGEST_LINE: usize = 250;

pub struct Guest {
    pub name: String,
    pub process: Process,
    /// It runs on plain QEMU, and is no tenant.
    pub is_stock: bool,
}

impl Guest {
    pub fn new(name: &str, process: Process) -> Self {
        Self { name: name.into(), process, is_stock: false }
    }

    /// Waits for a boot, and loads these modules in order. On QEMU, Linux's balloon stands for the frontend.
    pub fn log_in(&self, modules: &str) {
        self.process.expect("lab guest ready");
        self.process.expect("# ");
        self.process.send(SERVER);
        self.process.expect("@ready\n");
        if !modules.is_empty() {
            let frontend = if self.is_stock { "virtio_balloon" } else { "ringfence" };
            self.sh(&format!("modprobe -a {}", modules.replace("ringfence", frontend)));
        }
    }

    /// Whether the command succeeded, and its output.
    #[track_caller]
    pub fn try_sh(&self, command: &str) -> (bool, String) {
        if command.len() > LONGEST_LINE {
            self.sh("long_line=");
            for piece in Vec::from_iter(command.chars()).chunks(LONGEST_LINE / 5) {
                self.sh(&format!(
                    "long_line=$long_line'{}'",
                    String::from_iter(piece).replace('\'', r"'\''")
                ));
            }
            return self.try_sh(r#"eval "$long_line""#);
        }
        self.process.send(command);
        let output = self.process.expect("@status ");
        (self.process.expect("@\n") == "0", output.trim().into())
    }

    #[track_caller]
    pub fn sh(&self, command: &str) -> String {
        let (succeeded, output) = self.try_sh(command);
        assert!(succeeded, "{command}: {output}\n{}", self.try_sh("dmesg | tail -n 30").1);
        output
    }

    #[track_caller]
    pub fn number(&self, command: &str) -> u64 {
        let output = self.sh(command);
        output.parse().unwrap_or_else(|_| panic!("{command} printed {output:?}"))
    }

    pub fn status(&self) -> Status {
        Status::of(&self.name)
    }

    /// Returns the pause, in milliseconds.
    #[track_caller]
    pub fn switch_to(&self, policy: &str) -> u64 {
        let (code, reports) =
            crate::host::ringfence(&format!("policy set {} {policy} --timeout 150s", self.name));
        assert_eq!(code, 0, "{reports}\n{}", self.try_sh("dmesg | tail -n 30").1);
        let status = self.status();
        assert_eq!(
            status.text("policy_in_force"),
            reports[0]["to"].as_str(),
            "{}",
            status.0["reason"]
        );
        reports[0]["pause_ms"].as_u64().unwrap()
    }

    /// What a dry run says: `live`, `drain`, `restart`, or the reason for a refusal.
    pub fn forecast(&self, policy: &str) -> String {
        let line = format!("policy set {} {policy} --dry-run", self.name);
        let report = &crate::host::ringfence(&line).1[0];
        report["switch"].as_str().or(report["reason"].as_str()).unwrap().into()
    }

    /// The tenant's events so far, as lines of JSON.
    pub fn events(&self) -> String {
        let mut events = String::new();
        crate::wait_until("the command has printed them", || {
            events = crate::host::sh(&format!("timeout 2 ringfence events {} || true", self.name));
            !events.is_empty()
        });
        events
    }

    /// `ringfence VERB NAME`, which must succeed.
    #[track_caller]
    pub fn operate(&self, verb: &str) -> String {
        crate::host::sh(&format!("ringfence {verb} {}", self.name))
    }

    /// That resets the IOMMU.
    pub fn unload_frontend(&self) {
        self.sh(
            "(cd /sys/bus/virtio/drivers/ringfence && echo virtio* >unbind) && rmmod ringfence",
        );
    }

    /// Where the guest finds a device of the host, as a sysfs path.
    pub fn sysfs(&self, host_address: &str) -> String {
        if self.is_stock {
            return crate::host::sysfs(host_address);
        }
        let address = self.status().device(host_address)["guest_address"].clone();
        crate::host::sysfs(address.as_str().unwrap())
    }

    /// Gives a device of the host to this driver, whichever has it now.
    pub fn bind(&self, host_address: &str, driver: &str) {
        self.bind_in_guest(&self.sysfs(host_address), driver);
    }

    pub fn bind_in_guest(&self, folder: &str, driver: &str) {
        let steps = "a=${PWD##*/}; [ ! -e driver ] || echo $a >driver/unbind; \
            echo $d >driver_override; echo $a >/sys/bus/pci/drivers_probe";
        self.sh(&format!("(cd {folder}; d={driver}; {steps})"));
    }

    /// Needs the initramfs with drivers in user space. A guest has no interrupt remapping of its own.
    pub fn load_vfio(&self) {
        self.sh("modprobe vfio_iommu_type1 allow_unsafe_interrupts=1 && modprobe vfio_pci");
        self.sh(
            "p=/sys/module/iommufd/parameters; [ ! -e $p ] || echo 1 >$p/allow_unsafe_interrupts",
        );
    }

    /// By real DMA of an edu device, through each interface that the guest's kernel has.
    #[track_caller]
    pub fn assert_a_process_is_confined(&self, host_address: &str) {
        self.bind(host_address, "vfio-pci");
        let confined = serde_json::json!({
            "mapped": true, "neighbour": false, "physical": false, "read_only": false, "unmapped": false
        });
        for backend in ["type1", "iommufd"] {
            if backend == "type1" || self.try_sh("ls /dev/iommu").0 {
                let landed = self.sh(&format!("user-edu {} {backend}", self.sysfs(host_address)));
                assert_eq!(landed, confined.to_string(), "{backend}");
            }
        }
    }

    /// Whether the kernel's log has this text.
    pub fn has_logged(&self, text: &str) -> bool {
        self.try_sh(&format!("dmesg | grep -F \"{text}\"")).0
    }

    /// Suspends every device, and resumes it a second later.
    #[track_caller]
    pub fn nap(&self) {
        self.sh("echo 1 >/sys/module/suspend/parameters/pm_test_delay; cd /sys/power");
        self.sh("echo devices >pm_test && echo freeze >state && echo none >pm_test; cd /");
        self.sh("grep -qx 0 /sys/power/suspend_stats/fail && ! grep -qx 0 /sys/power/suspend_stats/success");
    }

    #[track_caller]
    pub fn assert_no_kernel_warning(&self) {
        let (found, text) = self.try_sh(
            "dmesg | grep -E -A 30 'WARNING:|BUG:|Oops|ACPI Error|DMA-API.*disabl|Disabling lock'",
        );
        assert!(!found, "the guest's kernel warned:\n{text}");
    }

    /// For a driver that is known to misuse the DMA API, which the debug kernel would report.
    pub fn excusing_dma_misuse(&self, steps: impl FnOnce()) {
        let file = "/sys/kernel/debug/dma-api/num_errors";
        let allow_reports =
            |count: u8| self.sh(&format!("[ ! -e {file} ] || echo {count} >{file}"));
        allow_reports(0);
        steps();
        allow_reports(1);
    }

    /// The tenant must end with status 0, and its kernel must not have warned.
    #[track_caller]
    pub fn power_off(mut self) {
        self.assert_no_kernel_warning();
        self.process.send("poweroff -f");
        assert_eq!(self.process.wait(), Some(0), "{}", self.process.errors());
    }
}
