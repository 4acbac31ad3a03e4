//! ACPI tables for a hardware-reduced platform.

use std::ops::Range;

use acpi_tables::Aml;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::mcfg::MCFG;
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::viot::{PciDevice, PciRange, VIOT, VirtIoPciIommu};
use acpi_tables::xsdt::XSDT;
use ringfence_backend::ram::GuestRam;
use vm_memory::{Bytes, GuestAddress};

use super::devices::RESET_COMMAND;
use super::{dsdt, layout};
use crate::config::slots::PciAddress;

const OEM: [u8; 6] = *b"RINGFN";
const TABLE: [u8; 8] = *b"RINGFENC";
const RSDP_ROOM: usize = 64;

pub struct Platform {
    pub vcpus: u8,
    pub serial: bool,
    pub pci_high: Range<u64>,
    pub iommu: Option<PciAddress>,
    /// The functions behind the IOMMU.
    pub endpoints: Vec<PciAddress>,
}

pub fn write_tables(ram: &GuestRam, platform: &Platform) -> anyhow::Result<()> {
    let mut bytes = vec![0; RSDP_ROOM];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
    dsdt.append_slice(&dsdt::definitions(platform));
    let dsdt = place(&dsdt);
    let mut mcfg = MCFG::new(OEM, TABLE, 1);
    mcfg.add_ecam(layout::ECAM.start, 0, 0, 0);

    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt)));
    xsdt.add_entry(place(&madt(platform.vcpus)));
    xsdt.add_entry(place(&mcfg));
    if let Some(iommu) = platform.iommu {
        xsdt.add_entry(place(&viot(iommu, &platform.endpoints)));
    }
    let mut rsdp = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    Ok(ram.write_slice(&bytes, GuestAddress(layout::ACPI))?)
}

fn fadt(dsdt: u64) -> impl Aml {
    const NO_VGA: u16 = 1 << 2;
    const NO_CMOS_CLOCK: u16 = 1 << 5;

    let port = |port| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port);
    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    (fadt.reset_reg, fadt.reset_value) = (port(layout::RESET_PORT), RESET_COMMAND);
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.finalize()
}

fn madt(vcpus: u8) -> MADT {
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    for id in 0..vcpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

fn viot(iommu: PciAddress, endpoints: &[PciAddress]) -> VIOT {
    let device = |address: PciAddress| PciDevice::new(0, 0, address.slot(), address.function());
    let mut viot = VIOT::new(OEM, TABLE, 1);
    let iommu = viot.add_virtio_pci_iommu(VirtIoPciIommu::new(device(iommu)));
    for &endpoint in endpoints {
        viot.add_pci_range(PciRange::new(device(endpoint), device(endpoint), &iommu));
    }
    viot
}
