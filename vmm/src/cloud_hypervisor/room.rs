//! cloud-hypervisor gives its guest an error when an image cannot grow, and the guest loses data.
//! So the guest is paused before that, and goes on once there is room.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::api::Api;

const PAUSE: Duration = Duration::from_millis(20);
const PAUSE_WITHOUT_DISKS: Duration = Duration::from_millis(200);

fn watch(api: &Api) {
    let mut paused_by_us = false;
    loop {
        thread::sleep(if api.files.has_disks() { PAUSE } else { PAUSE_WITHOUT_DISKS });
        if api.files.check_room() {
            // Asked each time, because a client may boot the guest anew.
            let runs = api.upstream.info().is_ok_and(|info| info["state"] == "Running");
            paused_by_us |= runs && api.upstream.does("vm.pause");
        } else if std::mem::take(&mut paused_by_us) {
            api.upstream.does("vm.resume");
        }
    }
}

/// Watches until the process ends.
pub fn start_watching(api: Arc<Api>) -> io::Result<()> {
    thread::Builder::new().name("room".into()).spawn(move || watch(&api)).map(drop)
}
