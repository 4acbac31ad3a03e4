//! Parking: the frontend stops the devices' drivers and then resets the IOMMU, as for hibernation.
//! A parked guest holds all that it needs to start again, on these devices or on others like them.

use std::ops::RangeInclusive;
use std::thread;
use std::time::{Duration, Instant};

use ringfence_policies::Guest;
use serde::{Deserialize, Serialize};

use super::groups::Member;
use super::service::Service;
use super::{Iommu, Refusal, wire};

const GLANCE: Duration = Duration::from_micros(250);
/// Mass storage, and the serial buses such as USB.
const CLASSES_WITH_DISKS: [u8; 2] = [0x01, 0x0c];

#[derive(Clone, Copy, Default)]
pub struct Park {
    pub is_wanted: bool,
    /// What the frontend has said since the host last changed its wish.
    state: Option<u8>,
    pub culprit: u8,
}

impl Park {
    pub fn note(&mut self, state: u8) {
        self.state = Some(state);
        // A frontend that has refused must not try again at its next interrupt.
        self.is_wanted &= state == wire::PARK_PARKED;
    }
}

/// What a guest relies on in one of its devices.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Likeness {
    pub host_address: String,
    guest_address: u32,
    model: String,
    resources: String,
    /// The guest's address of the first device in its IOMMU group.
    group: u32,
    /// The I/O addresses from which the guest has cut its own.
    usable: Vec<RangeInclusive<u64>>,
}

impl Likeness {
    /// Refuses devices that cannot take the places of the saved ones.
    pub fn check_all(saved: &[Self], present: &[Self]) -> Result<(), String> {
        if saved.len() != present.len() {
            return Err(format!(
                "the guest has {} devices, and would get {}",
                saved.len(),
                present.len()
            ));
        }
        saved.iter().try_for_each(|old| {
            let new = present.iter().find(|new| new.guest_address == old.guest_address);
            let new = new
                .ok_or(format!("no device has the guest's PCI slot {}", old.guest_address >> 3))?;
            let why = old.difference(new);
            why.map_or(Ok(()), |why| {
                Err(format!(
                    "{} cannot take the place of {}: {why}",
                    new.host_address, old.host_address
                ))
            })
        })
    }

    fn difference(&self, new: &Self) -> Option<String> {
        let is_usable = |old: &RangeInclusive<u64>| {
            new.usable.iter().any(|it| it.contains(old.start()) && it.contains(old.end()))
        };
        let lost = self.usable.iter().find(|range| !is_usable(range));
        match lost {
            _ if new.model != self.model => {
                Some(format!("it is a {}, not a {}", new.model, self.model))
            }
            _ if new.resources != self.resources => {
                Some(format!("it has {}, not {}", new.resources, self.resources))
            }
            _ if new.group != self.group => Some("the host groups the devices differently".into()),
            Some(range) => Some(format!(
                "its IOMMU cannot map all of {range:#x?}, which the guest may be using"
            )),
            None => None,
        }
    }
}

fn obstacle_in(Member { endpoint, driver, .. }: &Member) -> Option<String> {
    let why = match driver {
        _ if endpoint.hidden => "has iommu=off, so the frontend cannot park it".into(),
        _ if CLASSES_WITH_DISKS.contains(&endpoint.class) => {
            "controls disks, whose contents would not go with the guest".into()
        }
        Some(driver) if driver.serves_a_process() => format!(
            "is on {}, so a process of the guest has it; stop that, and unbind the device",
            driver.name
        ),
        Some(driver) if !driver.can_park => {
            format!("has the driver {}, which cannot park; unbind it in the guest", driver.name)
        }
        _ => return None,
    };
    Some(format!("{} {why}", endpoint.name))
}

fn name_of_culprit(service: &Service) -> String {
    let member = service.enforcement.domains.host.groups.at(service.park.culprit.into());
    member.map_or("the frontend".into(), |it| format!("the driver of {}", it.endpoint.name))
}

/// Returns whether there is anything to park.
fn check(service: &Service) -> Result<bool, Refusal> {
    let (session, groups) =
        (&service.enforcement.session, &service.enforcement.domains.host.groups);
    let is_parked =
        service.park.state == Some(wire::PARK_PARKED) || service.enforcement.is_asleep();
    match session.guest {
        _ if is_parked || service.park.is_wanted => {
            Err(Refusal::Unsupported("the guest is asleep"))
        }
        Guest::NoDriver if groups.is_empty() => Ok(false),
        Guest::NoDriver | Guest::Stock(_) => Err(Refusal::Unsupported(
            "only ringfence.ko can park the guest's devices; load it in the guest",
        )),
        _ if !session.can_park => Err(Refusal::Unsupported(
            "the guest's ringfence.ko cannot park; upgrade it, and give its kernel CONFIG_PM_SLEEP",
        )),
        _ if service.switches.target().is_some() => {
            Err(Refusal::Unsupported("a switch of policy is under way"))
        }
        _ => {
            groups.members().find_map(obstacle_in).map_or(Ok(true), |why| Err(Refusal::Unfit(why)))
        }
    }
}

impl Iommu {
    pub fn likenesses(&self) -> Vec<Likeness> {
        let service = self.service.lock();
        let groups = service.enforcement.domains.host.groups.iter();
        let members = groups.flat_map(|group| group.members.iter().map(move |it| (group, it)));
        let describe = members.map(|(group, Member { endpoint, gate, .. })| Likeness {
            host_address: endpoint.name.clone(),
            guest_address: gate.guest_address(),
            model: endpoint.model.clone(),
            resources: endpoint.resources.clone(),
            group: group.members.iter().map(|it| it.gate.guest_address()).min().unwrap_or(0),
            usable: group.container.limits().usable.clone(),
        });
        describe.collect()
    }

    /// Returns the frontend's next word, or `None` once `gives_up` says so.
    fn await_word(&self, gives_up: impl Fn(&Park) -> bool) -> Option<u8> {
        loop {
            let park = self.service.lock().park;
            if park.state.is_some() || gives_up(&park) {
                return park.state;
            }
            thread::sleep(GLANCE);
        }
    }

    /// Refuses what [`Self::park`] would. Returns whether there is anything to park.
    pub fn check_can_park(&self) -> Result<bool, Refusal> {
        check(&self.service.lock())
    }

    /// Returns whether there was anything to park. After a failure, the guest's devices go on.
    pub fn park(&self, patience: Duration, is_wanted: impl Fn() -> bool) -> Result<bool, Refusal> {
        {
            let service = &mut *self.service.lock();
            if !check(service)? {
                return Ok(false);
            }
            service.park = Park { is_wanted: true, ..Park::default() };
            service.enforcement.session.config_interrupt.iter().for_each(|it| it.signal());
        }
        let start = Instant::now();
        // A reboot ends the wish.
        let word =
            self.await_word(|it| !it.is_wanted || !is_wanted() || start.elapsed() > patience);
        let service = &mut *self.service.lock();
        service.park.is_wanted &= word == Some(wire::PARK_PARKED);
        match word {
            Some(wire::PARK_PARKED) => Ok(true),
            Some(_) => Err(Refusal::Unfit(format!(
                "{} has failed to park; the guest's log says why",
                name_of_culprit(service)
            ))),
            None if start.elapsed() <= patience => {
                Err(Refusal::Unsupported("the guest has rebooted, or the work was called off"))
            }
            None => Err(Refusal::Unfit(format!(
                "the guest has not parked its devices within {patience:?}"
            ))),
        }
    }

    /// Call it while the vCPUs stand still. It stops the devices, whatever the guest has said of them.
    pub fn seal(&self) -> Result<(), Refusal> {
        let service = self.service.lock();
        if service.enforcement.session.guest != Guest::NoDriver {
            return Err(Refusal::Unsupported("the guest has started its IOMMU again"));
        }
        service.enforcement.domains.host.groups.members().for_each(|it| it.endpoint.gate.stop());
        Ok(())
    }

    /// Lets a parked guest start its devices. A guest that is restored finds that wish by itself.
    pub fn unpark(&self) {
        self.service.lock().park = Park::default();
    }

    /// Waits until the guest has started its devices again.
    pub fn await_wake(&self, patience: Duration) -> Result<(), Refusal> {
        let start = Instant::now();
        match self.await_word(|_| start.elapsed() > patience) {
            Some(wire::PARK_AWAKE) => Ok(()),
            Some(_) => Err(Refusal::Unfit(format!(
                "{} has not started again; the guest's log says why",
                name_of_culprit(&self.service.lock())
            ))),
            None => Err(Refusal::Unfit(format!(
                "the guest has not started its devices again within {patience:?}"
            ))),
        }
    }
}

#[test]
fn a_device_has_to_offer_all_that_the_saved_one_did() {
    let (host_address, model, resources) = ("a".into(), "8086:10ca".into(), "3 vectors".into());
    let saved = Likeness {
        host_address,
        guest_address: 128,
        model,
        resources,
        group: 128,
        usable: vec![0..=9, 20..=99],
    };
    let check = |new: Likeness| {
        Likeness::check_all(std::slice::from_ref(&saved), &[new]).err().unwrap_or_default()
    };
    assert_eq!(check(Likeness { usable: vec![0..=999], ..saved.clone() }), "");
    for (new, cause) in [
        (Likeness { usable: vec![0..=9, 20..=63], ..saved.clone() }, "cannot map all of"),
        (Likeness { model: "8086:10c9".into(), ..saved.clone() }, "not a 8086:10ca"),
        (Likeness { resources: "2 vectors".into(), ..saved.clone() }, "not 3 vectors"),
        (Likeness { guest_address: 136, ..saved.clone() }, "slot 16"),
    ] {
        assert!(check(new).contains(cause), "{cause}");
    }
}
