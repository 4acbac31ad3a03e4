//! The devices that the guest cannot discover by itself, in AML.

use std::ops::Range;

use acpi_tables::Aml;
use acpi_tables::aml::{
    AddressSpace, AddressSpaceCacheable, Device, EISAName, IO, Interrupt, Memory32Fixed, Method,
    Name, Notify, Package, PackageBuilder, Path, ResourceTemplate,
};

use super::acpi::Platform;
use super::devices::SLEEP_TYPE_OFF;
use super::layout;

pub fn definitions(platform: &Platform) -> Vec<u8> {
    let mut aml = Vec::new();
    pci_root(&platform.pci_high, &mut aml);

    // Linux uses ECAM only if firmware has reserved it.
    let (start, end) = (layout::ECAM.start as u32, layout::ECAM.end as u32);
    let ecam = Memory32Fixed::new(true, start, end - start);
    device("_SB_.ECAM", "PNP0C02", vec![&ecam], &[], &mut aml);

    if platform.serial {
        let base = layout::SERIAL_PORTS.start as u16;
        let ports = IO::new(base, base, 1, 8);
        let interrupt = Interrupt::new(true, true, false, false, layout::SERIAL_IRQ);
        device("_SB_.COM1", "PNP0501", vec![&ports, &interrupt], &[], &mut aml);
    }
    power_button(&mut aml);
    pvpanic(&mut aml);
    for id in 0..platform.vcpus {
        let (kind, number) = (Name::new("_HID".into(), &"ACPI0007"), Name::new("_UID".into(), &id));
        let path = format!("_SB_.C{id:03X}");
        Device::new(path.as_str().into(), vec![&kind, &number]).to_aml_bytes(&mut aml);
    }
    Name::new("_S5_".into(), &Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut aml);
    aml
}

fn device(path: &str, id: &str, resources: Vec<&dyn Aml>, more: &[&dyn Aml], aml: &mut Vec<u8>) {
    let id = Name::new("_HID".into(), &EISAName::new(id));
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
    Device::new(path.into(), [&[&id as &dyn Aml, &resources], more].concat()).to_aml_bytes(aml);
}

fn power_button(aml: &mut Vec<u8>) {
    const PRESSED: u8 = 0x80;

    let kind = Name::new("_HID".into(), &EISAName::new("PNP0C0C"));
    Device::new("_SB_.PWRB".into(), vec![&kind]).to_aml_bytes(aml);

    let kind = Name::new("_HID".into(), &"ACPI0013");
    let interrupt = Interrupt::new(true, true, false, false, layout::POWER_BUTTON_IRQ);
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(vec![&interrupt]));
    let button = Path::new("\\_SB_.PWRB");
    let press = Notify::new(&button, &PRESSED);
    let on_event = Method::new("_EVT".into(), 1, false, vec![&press]);
    Device::new("_SB_.GED0".into(), vec![&kind, &resources, &on_event]).to_aml_bytes(aml);
}

fn pvpanic(aml: &mut Vec<u8>) {
    let (kind, port) = (Name::new("_HID".into(), &"QEMU0001"), layout::PVPANIC_PORT as u16);
    let resources =
        Name::new("_CRS".into(), &ResourceTemplate::new(vec![&IO::new(port, port, 1, 1)]));
    Device::new("_SB_.PANC".into(), vec![&kind, &resources]).to_aml_bytes(aml);
}

fn pci_root(high: &Range<u64>, aml: &mut Vec<u8>) {
    let window = |range: &Range<u64>| {
        let uncached = AddressSpaceCacheable::NotCacheable;
        AddressSpace::new_memory(uncached, true, range.start, range.end - 1, None)
    };
    let buses = AddressSpace::new_bus_number(0u16, 0);
    let (first_port, last_port) = (layout::PCI_PORTS.start, layout::PCI_PORTS.end - 1);
    let ports = AddressSpace::new_io(first_port as u16, last_port as u16, None);
    let low = window(&layout::PCI_LOW);
    let high = (!high.is_empty()).then(|| window(high));
    let mut resources: Vec<&dyn Aml> = vec![&buses, &ports, &low];
    resources.extend(high.as_ref().map(|window| window as &dyn Aml));

    let mut routes = PackageBuilder::new();
    for (slot, pin) in (1..32).flat_map(|slot| (0..4).map(move |pin| (slot, pin))) {
        let (any_function, line) = (u32::from(slot) << 16 | 0xffff, layout::intx_line(slot, pin));
        routes.add_element(&Package::new(vec![&any_function, &pin, &0u8, &line]));
    }
    let routes = Name::new("_PRT".into(), &routes);
    let compatible = Name::new("_CID".into(), &EISAName::new("PNP0A03"));
    device("_SB_.PCI0", "PNP0A08", resources, &[&compatible, &routes], aml);
}
