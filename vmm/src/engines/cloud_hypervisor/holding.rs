//! Pausing the guest while its life holds it, and while an image cannot grow: cloud-hypervisor
//! would give the guest an error, and the guest would lose data.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use super::api::Api;

const PAUSE: Duration = Duration::from_millis(20);
const PAUSE_WITHOUT_DISKS: Duration = Duration::from_millis(200);

fn watch(api: &Api) {
    let (mut paused_by_us, mut is_half_paused) = (false, false);
    loop {
        thread::sleep(if api.files.has_disks() { PAUSE } else { PAUSE_WITHOUT_DISKS });
        if api.is_freezing.load(Ordering::SeqCst) {
            api.files.check_room(api.life.is_stopping());
            continue;
        }
        // After a pause that has failed, the vCPUs stop all the same. Only a whole pause can be ended.
        if api.files.check_room(api.life.is_stopping()) || api.life.holds_guest() || is_half_paused
        {
            // Asked again and again, because a client may boot the guest anew.
            let is_running = !api.life.is_still() && api.upstream.is("Running");
            is_half_paused = is_running && !api.upstream.does("vm.pause");
            paused_by_us |= is_running;
        } else if std::mem::take(&mut paused_by_us) && api.upstream.is("Paused") {
            api.upstream.does("vm.resume");
        }
    }
}

/// Watches until the process ends.
pub fn start(api: Arc<Api>) -> io::Result<()> {
    thread::Builder::new().name("holding".into()).spawn(move || watch(&api)).map(drop)
}
