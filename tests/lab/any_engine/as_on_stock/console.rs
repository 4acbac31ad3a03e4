//! What a guest prints, and what it boots.

use ringfence_lab::{Launch, host, wait_until};

#[test]
fn a_guest_is_not_judged_by_its_text_and_boots_a_replaced_initramfs() {
    host::sh("cp /lab/disk-root.cpio /tmp/replaced.cpio");
    let launch = Launch::for_disks().set("--initramfs", "/tmp/replaced.cpio");
    let guest = launch.boot("");
    guest.sh("echo '[   12.345678] Kernel panic - not syncing: of last week'; cat /proc/version");
    guest.sh(r"printf '\033]0;title'; for n in $(seq 20); do echo line $n; done");
    let logs = || guest.operate("logs");
    wait_until("the log has the lines after the title", || logs().contains("line 2\nline 3"));
    assert_eq!(guest.status().text("guest_state"), Some("running"));

    guest.operate("pause");
    let (code, answer) = host::ringfence(&format!("wait {} --timeout 100ms", guest.name));
    assert!(code == 4 && answer.to_string().contains("is paused"), "{answer}");
    guest.operate("resume");

    host::sh(
        "cd /tmp; echo new >marker; echo marker | cpio --quiet -o -H newc | cat - replaced.cpio >next.cpio
        mv next.cpio replaced.cpio",
    );
    guest.process.send("reboot -f");
    guest.log_in("");
    assert_eq!(guest.sh("cat /marker"), "new");
    guest.sh("echo '[   12.345678] Kernel panic - not syncing: of last week'; cat /proc/version");
    assert_eq!(guest.status().count("crashes"), 0);
    guest.power_off();
}

mod long {
    use super::*;

    #[test]
    fn a_reboot_by_the_operator_takes_a_replaced_kernel_and_outlasts_a_broken_one() {
        host::sh("cp /boot/vmlinux /tmp/kernel");
        let launch = Launch::for_disks().set("--kernel", "/tmp/kernel").cmdline("obey_button=1");
        let guest = launch.boot("");
        let loader = || guest.sh("cat /sys/kernel/boot_params/data | md5sum");
        let reboot_with = |file: &str| {
            host::sh(&format!("cp {file} /tmp/next; mv /tmp/next /tmp/kernel"));
            host::ringfence(&format!("reboot {}", guest.name))
        };
        let first = loader();
        // cloud-hypervisor judges a kernel itself.
        if launch.is_embedded() {
            let (code, answer) = reboot_with("/etc/passwd");
            assert!(code != 0 && answer.to_string().contains("is not a kernel"), "{answer}");
            guest.process.send("reboot -f");
            guest.log_in("");
            assert_eq!(loader(), first);
            assert!(guest.process.errors().contains("earlier kernel"));
        }
        assert_eq!(reboot_with("/boot/bzImage").0, 0);
        guest.log_in("");
        assert_ne!(loader(), first);
        guest.power_off();
    }
}
