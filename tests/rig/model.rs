//! A model of the specification. After each request, the status must be the
//! model's, and every device must reach exactly what the model says.

use std::collections::BTreeMap;

use arbitrary::{Arbitrary, Unstructured};
use ringfence_backend::iommu::wire::{self, S_INVAL, S_NOENT, S_NOMEM, S_OK, S_RANGE};

use crate::driver::{Driver, ENDPOINTS, PAGE, REGION};
use crate::fake_host::MSI_HOLE;

/// Addresses are pages from here. The last few lie in the host's hole.
const BASE: u64 = MSI_HOLE - USABLE * PAGE;
const USABLE: u64 = 28;
pub const PAGES: u64 = 32;
pub const RAM_PAGES: u64 = REGION / PAGE * 2;
const MAX_MAPPINGS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Map { first: u64, pages: u64, phys: u64, flags: u32 },
    Unmap { first: u64, pages: u64 },
}

#[derive(Clone, Debug)]
pub enum Request {
    Attach(u32, u32),
    Detach(u32, u32),
    Single(u32, Op),
    Batch(u32, Vec<Op>),
    Reset,
}

impl Arbitrary<'_> for Op {
    fn arbitrary(input: &mut Unstructured) -> arbitrary::Result<Self> {
        let (first, pages) = (input.int_in_range(0..=PAGES - 1)?, input.int_in_range(1..=11)?);
        // All in the second region, so that a mapping is one of the host's.
        let phys = input.int_in_range(RAM_PAGES - 24..=RAM_PAGES)?;
        Ok(match input.int_in_range(0..=5)? {
            flags @ 0..4 => Self::Map { first, pages, phys, flags },
            _ => Self::Unmap { first, pages },
        })
    }
}

impl Arbitrary<'_> for Request {
    fn arbitrary(input: &mut Unstructured) -> arbitrary::Result<Self> {
        let (domain, endpoint) =
            (input.int_in_range(0..=2)?, *input.choose(&[ENDPOINTS[0], ENDPOINTS[1], 7])?);
        Ok(match input.int_in_range(0..=4)? {
            0 => Self::Attach(domain, endpoint),
            1 => Self::Detach(domain, endpoint),
            2 => Self::Single(domain, input.arbitrary()?),
            3 => Self::Batch(domain, input.arbitrary_iter()?.take(100).collect::<Result<_, _>>()?),
            _ => Self::Reset,
        })
    }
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
    driver.hello(!0, 0)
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
            let (status, done) =
                driver.batch(domain, &Vec::from_iter(ops.iter().copied().map(encode)));
            return (status, done as u8);
        }
        Request::Reset => restart(driver),
    };
    (status, 0)
}

pub fn check(requests: &[Request]) {
    let (driver, mut model) = (Driver::with("single-use", MAX_MAPPINGS as u32), Model::default());
    restart(&driver);
    for request in requests {
        assert_eq!(send(&driver, request), model.serve(request), "{request:?}");
        let mut pinned = 0;
        for (endpoint, host) in ENDPOINTS.into_iter().zip(&driver.hosts) {
            for page in 0..PAGES {
                let wanted = model.lookup(endpoint, page);
                let wanted = wanted.and_then(|(phys, flags)| driver.expected(phys * PAGE, flags));
                assert_eq!(host.translate(BASE + page * PAGE), wanted);
                pinned += if wanted.is_some() { PAGE } else { 0 };
            }
        }
        assert_eq!(driver.hosts[0].bytes() + driver.hosts[1].bytes(), pinned);
        assert_eq!(driver.iommu.status().pinned_bytes, pinned);
    }
}
