//! Random requests against a model of the specification.

use proptest::prelude::*;
use ringfence_rig::driver::ENDPOINTS;
use ringfence_rig::model::{Op, PAGES, RAM_PAGES, Request, check};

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

proptest! {
    #[test]
    fn the_device_does_what_the_model_does(requests in prop::collection::vec(request(), 1..150)) {
        check(&requests);
    }
}
