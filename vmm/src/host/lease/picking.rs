//! Which of a NIC's virtual functions a tenant gets, and with which address.

use anyhow::{anyhow, ensure};

use super::address::is_leased_to;
use super::{Lease, Taker, Turn, check_is_not_leased, patience_for};
use crate::host::device::Device;
use crate::host::handover;
use crate::host::mac::Mac;
use crate::host::virtual_functions::{PhysicalFunction, VfSettings};

fn check_is_free(vf: &Device) -> anyhow::Result<()> {
    let address = &vf.address;
    check_is_not_leased(vf)?;
    ensure!(
        !vf.is_on_vfio(),
        "{address} is on vfio-pci for someone else; `ringfence device release {address}` frees it"
    );
    ensure!(vf.groupmates().is_empty(), "{address} shares its IOMMU group with other devices");
    handover::check_bind(vf, false).map_err(|error| anyhow!("{error:#}"))
}

pub fn take_function(
    turn: &Turn,
    Taker { place, awaits, .. }: Taker,
    pf: Device,
    wanted: &mut VfSettings,
) -> anyhow::Result<(Device, Lease)> {
    let pf = PhysicalFunction::new(pf)?;
    pf.prepare()?;
    let (name, settings) = (&pf.interface, pf.settings()?);
    // A launch's address depends on nothing that happens on the host. A later device takes the next one.
    let mut derived =
        (place.unwrap_or(0)..).map(|nth| pf.mac_for(&format!("{} {nth}", turn.tenant)));
    let is_fit = |mac: &Mac| place.is_some() || settings.values().all(|it| it.mac != *mac);
    let mac =
        Some(wanted.mac).filter(Mac::is_set).or_else(|| derived.find(is_fit)).unwrap_or_default();

    // Two VFs with one address would take each other's packets. So if one has it, only that one will do.
    let functions = pf.functions();
    let is_leaving = |number: u32| {
        functions
            .get(number as usize)
            .zip(awaits)
            .is_some_and(|(vf, name)| is_leased_to(&vf.address, name))
    };
    let twin = settings
        .iter()
        .find(|(number, it)| (it.mac, it.vlan) == (mac, wanted.vlan) && !is_leaving(**number));
    let candidates =
        (0..).zip(functions).filter(|(number, _)| twin.is_none_or(|it| it.0 == number));
    let mut obstacles = Vec::new();
    for (number, device) in candidates {
        if let Err(obstacle) = check_is_free(&device) {
            obstacles.push(obstacle);
            continue;
        }
        wanted.mac = mac;
        let earlier = settings.get(&number).copied();
        let lease = turn.begin(&device, earlier, awaits.map(|_| *wanted))?;
        let for_now = awaits.map_or(mac, |_| earlier.unwrap_or_default().mac);
        return pf.apply(number, &VfSettings { mac: for_now, ..*wanted }).map(|()| (device, lease));
    }
    let count = obstacles.len();
    let likeliest_to_end = obstacles.into_iter().max_by_key(patience_for);
    Err(likeliest_to_end.unwrap_or(anyhow!("it has none")).context(match twin {
        Some((number, _)) => format!("VF {number} of {name} has {mac} already"),
        None => format!("none of the {count} virtual functions of {name} is free, for example"),
    }))
}
