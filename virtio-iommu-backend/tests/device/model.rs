//! Random requests against a model of the specification. After each one, the status must be the
//! model's, and every device must reach exactly what the model says.

use std::collections::BTreeMap;

use proptest::prelude::*;
use ringfence_backend::iommu::wire::{self, S_INVAL, S_NOENT, S_NOMEM, S_OK, S_RANGE};
use zerocopy::IntoBytes;

use crate::driver::{Driver, ENDPOINTS, PAGE, REGION};
use crate::fake_host::MSI_HOLE;

/// Addresses are pages from here. The last few lie in the host's hole.
const BASE: u64 = MSI_HOLE - USABLE * PAGE;
const USABLE: u64 = 28;
const PAGES: u64 = 32;
const RAM_PAGES: u64 = REGION / PAGE * 2;
const MAX_MAPPINGS: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Op {
    Map { first: u64, pages: u64, phys: u64, flags: u32 },
    Unmap { first: u64, pages: u64 },
}

#[derive(Clone, Debug)]
enum Request {
    Attach(u32, u32),
    Detach(u32, u32),
    Single(u32, Op),
    Batch(u32, Vec<Op>),
    Reset,
}

fn op() -> impl Strategy<Value = Op> {
    let map = (0..PAGES, 1..4u64, RAM_PAGES - 24..RAM_PAGES, 0..4u32);
    prop_oneof![
        3 => map.prop_map(|(first, pages, phys, flags)| Op::Map { first, pages, phys, flags }),
        2 => (0..PAGES, 1..12u64).prop_map(|(first, pages)| Op::Unmap { first, pages }),
    ]
}

fn request() -> impl Strategy<Value = Request> {
    let (domain, endpoint) = (0..3u32, prop::sample::select(vec![ENDPOINTS[0], ENDPOINTS[1], 7]));
    prop_oneof![
        6 => (domain.clone(), endpoint.clone()).prop_map(|(d, e)| Request::Attach(d, e)),
        2 => (domain.clone(), endpoint).prop_map(|(d, e)| Request::Detach(d, e)),
        30 => (domain.clone(), op()).prop_map(|(d, op)| Request::Single(d, op)),
        10 => (domain, prop::collection::vec(op(), 1..6)).prop_map(|(d, ops)| Request::Batch(d, ops)),
        1 => Just(Request::Reset),
    ]
}

#[derive(Clone, Copy)]
struct Mapping {
    first: u64,
    end: u64,
    phys: u64,
    flags: u32,
}

#[derive(Default)]
struct Model {
    attached: BTreeMap<u32, u32>,
    domains: BTreeMap<u32, Vec<Mapping>>,
}

impl Model {
    fn apply(&mut self, domain: u32, op: Op) -> u8 {
        let Some(mappings) = self.domains.get_mut(&domain) else { return S_NOENT };
        let (Op::Map { first, pages, .. } | Op::Unmap { first, pages }) = op;
        let end = first + pages;
        let touched = |other: &Mapping| other.first < end && first < other.end;
        let split = |other: &Mapping| touched(other) && (other.first < first || end < other.end);
        match op {
            Op::Map { phys, .. } if end > USABLE || phys + pages > RAM_PAGES => return S_RANGE,
            Op::Map { .. } if mappings.iter().any(touched) => return S_INVAL,
            Op::Map { .. } if mappings.len() == MAX_MAPPINGS => return S_NOMEM,
            Op::Map { phys, flags, .. } => mappings.push(Mapping { first, end, phys, flags }),
            Op::Unmap { .. } if mappings.iter().any(split) => return S_RANGE,
            Op::Unmap { .. } => mappings.retain(|other| !touched(other)),
        }
        S_OK
    }

    /// The status, and the operations done.
    fn serve(&mut self, request: &Request) -> (u8, u8) {
        match *request {
            Request::Attach(_, endpoint) | Request::Detach(_, endpoint)
                if !ENDPOINTS.contains(&endpoint) =>
            {
                return (S_NOENT, 0);
            }
            Request::Attach(domain, endpoint) => {
                self.attached.insert(endpoint, domain);
                self.domains.entry(domain).or_default();
            }
            Request::Detach(domain, endpoint) if self.attached.get(&endpoint) != Some(&domain) => {
                return (S_INVAL, 0);
            }
            Request::Detach(_, endpoint) => drop(self.attached.remove(&endpoint)),
            Request::Single(domain, op) => return (self.apply(domain, op), 0),
            Request::Batch(domain, ref ops) => {
                let mut results = ops.iter().map(|op| self.apply(domain, *op)).zip(0..);
                return results
                    .find(|(status, _)| *status != S_OK)
                    .unwrap_or((S_OK, ops.len() as u8));
            }
            Request::Reset => self.attached.clear(),
        }
        self.domains.retain(|id, _| self.attached.values().any(|domain| domain == id));
        (S_OK, 0)
    }

    fn lookup(&self, endpoint: u32, page: u64) -> Option<(u64, u32)> {
        let mut mappings = self.domains[self.attached.get(&endpoint)?].iter();
        let found = mappings.find(|mapping| (mapping.first..mapping.end).contains(&page))?;
        Some((found.phys + page - found.first, found.flags))
    }
}

fn encode(op: Op) -> wire::Op {
    let (r#type, first, pages, phys, flags) = match op {
        Op::Map { first, pages, phys, flags } => (wire::OP_MAP, first, pages, phys, flags),
        Op::Unmap { first, pages } => (wire::OP_UNMAP, first, pages, 0, 0),
    };
    let (address, phys) = (BASE + first * PAGE, phys * PAGE);
    wire::Op { r#type, access: flags as u8, reserved: 0, pages: pages as u32, address, phys }
}

fn restart(driver: &Driver) -> u8 {
    driver.start(true);
    let hello = wire::Hello { r#type: wire::T_HELLO.into(), version: 1, policies: !0, flags: 0 };
    let size = size_of::<wire::Policy>();
    driver.exchange(hello.as_bytes(), size + wire::TAIL_SIZE)[size]
}

fn send(driver: &Driver, request: &Request) -> (u8, u8) {
    let status = match *request {
        Request::Attach(domain, endpoint) => driver.attach(domain, endpoint),
        Request::Detach(domain, endpoint) => driver.detach(domain, endpoint),
        Request::Single(domain, Op::Map { first, pages, phys, flags }) => {
            driver.map(domain, BASE + first * PAGE, pages * PAGE, phys * PAGE, flags)
        }
        Request::Single(domain, Op::Unmap { first, pages }) => {
            driver.unmap(domain, BASE + first * PAGE, pages * PAGE)
        }
        Request::Batch(domain, ref ops) => {
            let (r#type, count) = (wire::T_BATCH.into(), ops.len() as u32);
            let head = wire::Batch { r#type, domain, count, reserved: 0 };
            let ops: Vec<_> = ops.iter().copied().map(encode).collect();
            let reply = driver.exchange(&[head.as_bytes(), ops.as_bytes()].concat(), 8);
            return (reply[4], reply[0]);
        }
        Request::Reset => restart(driver),
    };
    (status, 0)
}

proptest! {
    #[test]
    fn the_device_does_what_the_model_does(requests in prop::collection::vec(request(), 1..150)) {
        let (driver, mut model) = (Driver::with("single-use", MAX_MAPPINGS as u32), Model::default());
        restart(&driver);
        for request in &requests {
            prop_assert_eq!(send(&driver, request), model.serve(request), "{:?}", request);
            let mut pinned = 0;
            for (endpoint, host) in ENDPOINTS.into_iter().zip(&driver.hosts) {
                for page in 0..PAGES {
                    let wanted = model.lookup(endpoint, page);
                    let wanted = wanted.and_then(|(phys, flags)| driver.expected(phys * PAGE, flags));
                    prop_assert_eq!(host.translate(BASE + page * PAGE), wanted);
                    pinned += if wanted.is_some() { PAGE } else { 0 };
                }
            }
            prop_assert_eq!(driver.hosts[0].bytes() + driver.hosts[1].bytes(), pinned);
            prop_assert_eq!(driver.iommu.status().pinned_bytes, pinned);
        }
    }
}
