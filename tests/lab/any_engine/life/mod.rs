//! What a guest does between its boot and its end.

use ringfence_lab::Launch;

pub mod kexec;
mod reconfiguring;
mod sleeping;

fn launch(policy: &str) -> Launch {
    Launch::new(policy).set("--initramfs", "/lab/life.cpio")
}
