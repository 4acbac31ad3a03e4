//! The NICs whose registers are all trapped, so that their descriptors can be checked.

use std::collections::BTreeMap;

use super::pages::Pages;
use super::{Lender, Nic};
use crate::iommu::groups::{Group, Member};

/// Each NIC by its endpoint's id. This is empty under every policy but `software`.
#[derive(Default)]
pub struct Nics(BTreeMap<u32, Nic>);

impl Nics {
    pub fn add(&mut self, group: &Group, Member { endpoint, place, .. }: &Member) {
        let Some(trapped) = &endpoint.trapped else { return };
        let shadows =
            Pages::new(group.container.limits()).shadow_area() + *place as u64 * Nic::SHADOW_SPAN;
        self.0.insert(endpoint.id, Nic::new(&endpoint.name, trapped.trap.clone(), shadows));
    }

    pub fn remove(&mut self, endpoint: u32) {
        self.0.remove(&endpoint);
    }

    pub fn get_mut(&mut self, endpoint: u32) -> Option<&mut Nic> {
        self.0.get_mut(&endpoint)
    }

    pub fn stopped_queues(&self, endpoint: u32) -> Vec<String> {
        self.0.get(&endpoint).map_or(Vec::new(), Nic::stopped_queues)
    }

    pub fn for_each_of(&mut self, members: &[Member], mut work: impl FnMut(&mut Nic)) {
        for member in members {
            self.get_mut(member.endpoint.id).into_iter().for_each(&mut work);
        }
    }

    pub fn stop(&mut self, members: &[Member], lender: &mut Lender) {
        self.for_each_of(members, |nic| nic.stop(lender));
    }
}
