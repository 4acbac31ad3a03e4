//! Adding a protected device to cloud-hypervisor's VM and removing one, for both of a tenant's sockets.

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::api::Api;
use super::http::Response;
use super::vm_config;
use crate::config::{Author, DeviceSpec, Shape};
use crate::engines::vfio_user::{Offer, Offers};

/// Returns cloud-hypervisor's answer.
pub fn add(api: &Api, offers: &mut Offers, device: DeviceSpec) -> anyhow::Result<Response> {
    let mut response = api.upstream.call("GET", "vm.info", None)?;
    if !response.is_success() {
        return Ok(response);
    }
    let mut info: Value = serde_json::from_slice(&response.body)?;
    info.get_mut("config").into_iter().for_each(vm_config::hide_kicker);
    let spec = api.spec_of(&info["config"], Author::Vmm)?;
    let (mut shape, present) = (Shape::of(&spec)?, vm_config::slots_by_id(&info));
    shape.check_takes_devices()?;
    shape.used_slots.extend(present.values());
    let is_still_there = |offer: &Offer| {
        offer
            .named_slot()
            .map_or(present.contains_key(&offer.id), |slot| shape.used_slots.contains(&slot))
    };
    offers.reap(is_still_there);
    if offers.is_empty() {
        *offers = api.fresh_offers(&spec.check()?)?;
    }

    let offered = offers.add(&[device], &shape)?;
    for (index, offer) in offered.iter().enumerate() {
        let (action, body) = (format!("vm.add-{}", offer.kind()), vm_config::function(offer));
        let added = api.upstream.call("PUT", &action, Some(body));
        if !added.as_ref().is_ok_and(Response::is_success) {
            offered[index..].iter().for_each(|refused| offers.take_back(refused));
            offers.reap(is_still_there);
            return added;
        }
        response = added?;
    }
    offers.shared.find_devices();
    Ok(response)
}

/// Asks the guest to let go of any device of the VM. Returns cloud-hypervisor's answer.
pub fn remove(api: &Api, offers: &mut Offers, id: &str) -> anyhow::Result<Response> {
    let is_iommu = offers.find(id).is_some_and(|offer| offer.device.is_none());
    ensure!(!is_iommu, "{id} belongs to the IOMMU, which stays for as long as the VM does");
    let response = api.upstream.call("PUT", "vm.remove-device", Some(json!({ "id": id })))?;
    if response.is_success() {
        offers.retire(id);
    }
    Ok(response)
}

/// Removes the assigned device with this id or this address on the host, and returns that address.
pub fn remove_by_name(api: &Api, offers: &mut Offers, name: &str) -> anyhow::Result<String> {
    let present = offers.shared.iommu.device_names();
    let named = offers.all().filter_map(|offer| Some((offer.id.clone(), offer.host_address()?)));
    let found = named
        .filter(|(_, address)| present.contains(address))
        .find(|(id, address)| name == id || name == address);
    let (id, address) =
        found.with_context(|| format!("it has no device {name}; `ringfence status` lists them"))?;
    // The guest may have been asked already, by a command that has given up waiting.
    if offers.find(&id).is_some_and(|offer| offer.host_address().as_ref() == Some(&address)) {
        remove(api, offers, &id)?.into_result()?;
    }
    Ok(address)
}
