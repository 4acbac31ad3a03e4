//! The model: an instruction is a cycle, and events and copied bytes have the prices of `bench/prices.toml`.

use std::sync::LazyLock;

use serde::Deserialize;

use super::work::Work;

pub static PRICES: LazyLock<Prices> =
    LazyLock::new(|| toml::from_str(include_str!("../../prices.toml")).unwrap());

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Events {
    pub exit_to_kernel: f64,
    pub exit_to_ioeventfd: f64,
    pub port_exit_to_user_space: f64,
    pub mmio_exit_to_user_space: f64,
    pub iotlb_flush: f64,
    #[serde(default)]
    pub skip: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Byte {
    pub warm: f64,
    pub cold: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    pub amd: Events,
    pub intel: Events,
    pub instructions_within: Events,
    pub bytes_within: Events,
    pub byte: Byte,
}

/// In the order of [`Prices::costs`]. The first is the one meant where none is named.
pub const MODELS: [&str; 4] = ["AMD", "AMD, cold", "Intel", "Intel, cold"];

impl Events {
    fn list(&self) -> [f64; 6] {
        [
            self.exit_to_kernel,
            self.exit_to_ioeventfd,
            self.port_exit_to_user_space,
            self.mmio_exit_to_user_space,
            self.iotlb_flush,
            self.skip,
        ]
    }
}

impl Prices {
    /// In cycles. An event's price takes the place of the instructions and bytes that it includes.
    fn cost(&self, work: &Work, machine: &Events, byte: f64) -> f64 {
        let events = Events {
            exit_to_kernel: work.exits_to_kernel,
            exit_to_ioeventfd: work.exits_to_ioeventfd,
            port_exit_to_user_space: work.port_exits_to_user_space,
            mmio_exit_to_user_space: work.mmio_exits_to_user_space,
            iotlb_flush: work.flushes,
            skip: work.skips,
        };
        let total = |each: &Events| -> f64 {
            events.list().into_iter().zip(each.list()).map(|(count, each)| count * each).sum()
        };
        let instructions = work.instructions() - total(&self.instructions_within);
        let bytes = work.bytes - work.cold_bytes - total(&self.bytes_within);
        instructions + bytes * byte + work.cold_bytes * self.byte.cold + total(machine)
    }

    /// On a host with posted interrupts, a busy unprotected guest makes no exit, and costs only its own work.
    pub fn cost_of_guest_alone(&self, work: &Work) -> f64 {
        work.guest + work.guest_bytes * self.byte.warm
    }

    pub fn costs(&self, work: &Work) -> [f64; 4] {
        let Byte { warm, cold } = self.byte;
        [(&self.amd, warm), (&self.amd, cold), (&self.intel, warm), (&self.intel, cold)]
            .map(|(machine, byte)| self.cost(work, machine, byte))
    }
}

#[test]
fn an_exit_that_does_nothing_costs_its_price_and_no_more() {
    let host_kernel = PRICES.instructions_within.mmio_exit_to_user_space;
    let bytes = PRICES.bytes_within.mmio_exit_to_user_space;
    let exit = Work { host_kernel, bytes, mmio_exits_to_user_space: 1.0, ..Work::default() };
    assert_eq!(PRICES.costs(&exit), [26_835.0, 26_835.0, 11_165.0, 11_165.0]);
    let copy = Work { guest: 7.0, bytes: 1000.0, spinning: 99.0, ..Work::default() };
    let [warm, cold] = [PRICES.byte.warm, PRICES.byte.cold].map(|price| 7.0 + 1000.0 * price);
    assert_eq!(PRICES.costs(&copy), [warm, cold, warm, cold]);
    assert_eq!(PRICES.costs(&Work { cold_bytes: 1000.0, ..copy }), [cold; 4]);
}
