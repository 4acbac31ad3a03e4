//! The devices at fixed ports.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Context;

use super::bus::{Bus, BusDevice, Claim};

mod power;
mod power_button;
mod pvpanic;
mod serial;
mod test_devices;

pub use power::{RESET_COMMAND, SLEEP_TYPE_OFF, install_power, write_reset_control};
pub use power_button::PowerButton;
pub use pvpanic::install_pvpanic;
pub use serial::{SerialPort, UartState};
pub use test_devices::install_test_devices;

pub fn place(
    bus: &Arc<Bus>,
    range: Range<u64>,
    device: Arc<dyn BusDevice>,
) -> anyhow::Result<Claim> {
    bus.claim(range.clone(), device).with_context(|| format!("two devices want {range:#x?}"))
}
