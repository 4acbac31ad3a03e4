//! The API's balloon, which is ringfence's own wherever a VM could have a device.

use anyhow::Context;
use ringfence_backend::iommu::Iommu;
use serde_json::{Value, json};

use super::http::Response;
use super::upstream::Upstream;
use super::vm_config::Shape;
use crate::balloon;
use crate::export::Exports;

/// The VM's shape. Its configuration keeps a balloon only if its memory cannot be shared with us.
pub fn take_balloon(vm: &mut Value) -> anyhow::Result<Shape> {
    let wanted = vm["balloon"].take();
    let mut shape = Shape::of(vm);
    if !shape.can_share_memory() {
        vm["balloon"] = wanted;
    } else if !wanted.is_null() {
        shape.sizing.balloon = Some(balloon::from_json(&wanted)?);
    }
    Ok(shape)
}

/// `vm.resize`, for a VM that has ringfence's IOMMU.
pub fn resize(mut wish: Value, exports: &Exports, upstream: &Upstream) -> anyhow::Result<Response> {
    let (iommu, ram) = (&exports.shared.iommu, wish["desired_ram"].as_u64());
    if let Some(bytes) = ram.filter(|_| exports.has_devices()) {
        exports.check_fit(bytes)?;
    }
    let (size, before) = (wish["desired_balloon"].take(), iommu.balloon());
    if !size.is_null() {
        let size = size.as_u64().context("desired_balloon must be a number of bytes")?;
        let present = Shape::of(&upstream.info()?["config"]).memory_bytes;
        iommu.set_balloon(size, ram.unwrap_or(present))?;
    }
    let response = upstream.call("PUT", "vm.resize", Some(wish));
    if !size.is_null() && !response.as_ref().is_ok_and(Response::is_success) {
        iommu.set_balloon(before.map_or(0, |it| it.wanted_bytes), u64::MAX)?;
    }
    response
}

/// Adds the balloon to the answer of `vm.info`.
pub fn show_balloon(info: &mut Value, iommu: &Iommu) {
    let Some(balloon) = iommu.status().balloon else { return };
    info["config"]["balloon"] = json!({
        "size": balloon.wanted_bytes,
        "free_page_reporting": balloon.free_page_reporting,
        "deflate_on_oom": balloon.deflate_on_oom,
    });
    if let Some(bytes) = info["memory_actual_size"].as_u64() {
        info["memory_actual_size"] = bytes.saturating_sub(balloon.held_bytes).into();
    }
}

#[test]
fn only_a_vm_that_can_have_no_device_keeps_the_stock_balloon() {
    for mergeable in [false, true] {
        let mut vm = json!({ "memory": { "mergeable": mergeable }, "balloon": { "size": 0 } });
        let is_ours = take_balloon(&mut vm).unwrap().sizing.balloon.is_some();
        assert_eq!((is_ours, vm["balloon"].is_null()), (!mergeable, !mergeable));
    }
}
