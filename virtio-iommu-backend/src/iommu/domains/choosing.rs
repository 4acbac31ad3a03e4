//! `maps=auto`: a domain's doorbells are trapped only while that saves exits.

use std::sync::Arc;

use ringfence_policies::nic::Role;
use ringfence_policies::{DoorbellChoice, Trapping};

use super::Domains;
use crate::guest_warn;
use crate::iommu::groups::Group;
use crate::iommu::map_queue::queued_access;
use crate::iommu::mappings::Mapping;
use crate::iommu::wire::{MAP_F_READ, MAP_F_WRITE};
use crate::trapped::TrappedDevice;

/// The guest's counts are read once in so many exits.
const EXITS_PER_LOOK: u32 = 64;

pub struct Choosing {
    device: Arc<TrappedDevice>,
    /// What the policy traps, which holds again when the domain's queues go.
    basis: Option<Trapping>,
    choice: DoorbellChoice,
    exits: u32,
}

impl Choosing {
    pub fn traps_nothing(&self) -> bool {
        self.choice.trapping().is_none()
    }
}

impl Domains {
    /// The group's device, if the load may decide its traps. Several devices would each want their own.
    pub(super) fn chooser_in<'a>(&self, group: &'a Group) -> Option<&'a Arc<TrappedDevice>> {
        let [member] = &group.members[..] else { return None };
        let device = member.endpoint.trapped.as_ref()?;
        (self.may_choose && device.can_change_traps() && device.trap.profile.orders_maps)
            .then_some(device)
    }

    pub(super) fn chooser_of(&self, id: u32) -> Option<&Arc<TrappedDevice>> {
        let is_within =
            |group: &&Group| group.members.iter().any(|member| member.domain == Some(id));
        let [group] = Vec::from_iter(self.groups.iter().filter(is_within))[..] else { return None };
        self.chooser_in(group)
    }

    /// For a driver that follows its queues' `access`.
    pub(super) fn start_choosing(&mut self, id: u32) {
        let Some(device) = self.chooser_of(id).cloned() else { return };
        let basis = device.trapping();
        let Ok(domain) = self.translating(id) else { return };
        if domain.queued.choosing.is_none() {
            let choice = DoorbellChoice::new(basis, device.trap.profile);
            domain.queued.choosing = Some(Choosing { device, basis, choice, exits: 0 });
            self.follow_choice(id);
        }
    }

    pub(super) fn stop_choosing(&mut self, id: u32) {
        let choosing = self.domains.get_mut(&id).and_then(|domain| domain.queued.choosing.take());
        if let Some(Choosing { device, basis, .. }) = choosing {
            set_trapping(&device, basis);
        }
    }

    /// What the policy has this domain's device trap, if the domain chooses for itself.
    pub(super) fn basis_of_choice(&self, id: u32) -> Option<Option<Trapping>> {
        Some(self.domains.get(&id)?.queued.choosing.as_ref()?.basis)
    }

    /// An exit for the doorbell of such a queue, or else for a request.
    pub fn count_exit(&mut self, id: u32, doorbell: Option<Role>) {
        let Some(queued) = self.domains.get_mut(&id).map(|it| &mut it.queued) else { return };
        let Some(Choosing { choice, exits, .. }) = &mut queued.choosing else { return };
        doorbell.into_iter().for_each(|role| choice.count_doorbell(role));
        *exits = (*exits + 1) % EXITS_PER_LOOK;
        if *exits == 0 {
            let wanted = queued.queues.iter_mut().map(|queue| queue.take_wanted(&self.ram));
            let [read, written] = wanted.fold([0; 2], |sum, it| [sum[0] + it[0], sum[1] + it[1]]);
            choice.judge(read, written);
            self.follow_choice(id);
        }
    }

    /// No doorbell is let go while a map may wait for it, and none may wait before it is trapped.
    fn follow_choice(&mut self, id: u32) {
        let Some(choosing) = self.domains.get(&id).and_then(|it| it.queued.choosing.as_ref())
        else {
            return;
        };
        let (device, wanted) = (choosing.device.clone(), choosing.choice.trapping());
        if device.trapping() == wanted {
            return;
        }
        self.allow(id, queued_access(device.trapping()) & queued_access(wanted));
        self.apply_queued(id);
        // A withheld doorbell is rung only by a later one that traps.
        if self.translating(id).is_ok_and(|domain| domain.queued.unpinned.is_empty()) {
            set_trapping(&device, wanted);
        }
        self.allow(id, queued_access(device.trapping()));
    }

    /// A map that was queued just as its doorbell was let go may have failed, and needs it back.
    pub(super) fn trap_for_unpinned(&self, id: u32) {
        let Some(queued) = self.domains.get(&id).map(|domain| &domain.queued) else { return };
        let Some(Choosing { device, .. }) = &queued.choosing else { return };
        let untrapped = !queued_access(device.trapping());
        let is_stranded = |Mapping { access, .. }: &Mapping| {
            access.read && untrapped & MAP_F_READ != 0
                || access.write && untrapped & MAP_F_WRITE != 0
        };
        if queued.unpinned.iter().any(is_stranded) {
            set_trapping(device, Some(Trapping::Doorbells));
        }
    }

    fn allow(&self, id: u32, access: u32) {
        let queues = self.domains.get(&id).into_iter().flat_map(|domain| &domain.queued.queues);
        queues.for_each(|queue| queue.allow(&self.ram, access));
    }
}

fn set_trapping(device: &TrappedDevice, wanted: Option<Trapping>) {
    if device.trapping() != wanted
        && let Err(error) = device.set_trapping(wanted)
    {
        guest_warn!("a device's doorbells stay as they are: {error}");
    }
}
