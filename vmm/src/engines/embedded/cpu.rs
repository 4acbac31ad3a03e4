//! The state that a vCPU starts in.

use std::io;

use anyhow::ensure;
use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2,
    kvm_msr_entry, kvm_regs, kvm_segment,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use ringfence_backend::ram::GuestRam;
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress};

use super::boot::Entry;
use super::layout;

const TOPOLOGY_LEAVES: [u32; 2] = [0x0b, 0x1f];
const ADDRESS_SIZES_LEAF: u32 = 0x8000_0008;

/// The host's CPU, as one package of `count` cores.
pub struct CpuModel {
    supported: CpuId,
    tsc_deadline: bool,
    count: u32,
}

/// The leaf, subleaf and register of each word of CPUID whose bits announce instructions.
const FEATURE_WORDS: [(u32, u32, usize); 10] = [
    (1, 0, 2),
    (1, 0, 3),
    (7, 0, 1),
    (7, 0, 2),
    (7, 0, 3),
    (7, 1, 0),
    (0xd, 0, 0),
    (0xd, 1, 0),
    (0x8000_0001, 0, 2),
    (0x8000_0001, 0, 3),
];

/// What a guest may have come to rely on in its CPU.
#[derive(Deserialize, Serialize)]
pub struct Features {
    vendor: String,
    address_bits: u32,
    words: Vec<((u32, u32, usize), u32)>,
}

impl Features {
    /// Refuses a CPU that lacks any of these.
    pub fn check_are_in(&self, host: &Self) -> anyhow::Result<()> {
        ensure!(
            self.vendor == host.vendor,
            "the guest has run on {}, and this CPU is {}",
            self.vendor,
            host.vendor
        );
        // The machine's PCI window lies at the top of the address space.
        ensure!(
            self.address_bits == host.address_bits,
            "the guest has run with {} address bits, and this CPU has {}",
            self.address_bits,
            host.address_bits
        );
        for (place @ (leaf, index, register), wanted) in &self.words {
            let missing =
                wanted & !host.words.iter().find(|it| it.0 == *place).map_or(0, |it| it.1);
            ensure!(
                missing == 0,
                "this CPU lacks features that the guest has: the bits {missing:#x} in register {register} of CPUID {leaf:#x}.{index}"
            );
        }
        Ok(())
    }
}

/// KVM lists AMX's instructions even if it will not save their registers for this process.
fn hide_unusable_amx(leaves: &mut [kvm_cpuid_entry2]) {
    const TILE_DATA: u32 = 1 << 18;
    if leaves
        .iter()
        .any(|leaf| (leaf.function, leaf.index) == (0xd, 0) && leaf.eax & TILE_DATA != 0)
    {
        return;
    }
    for leaf in leaves {
        match (leaf.function, leaf.index) {
            // BF16, TILE and INT8; and then FP16 and COMPLEX.
            (7, 0) => leaf.edx &= !(1 << 22 | 1 << 24 | 1 << 25),
            (7, 1) => (leaf.eax, leaf.edx) = (leaf.eax & !(1 << 21), leaf.edx & !(1 << 8)),
            _ => {}
        }
    }
}

impl CpuModel {
    pub fn new(kvm: &Kvm, count: u8) -> io::Result<Self> {
        Ok(Self {
            supported: kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?,
            tsc_deadline: kvm.check_extension(Cap::TscDeadlineTimer),
            count: count.into(),
        })
    }

    pub fn address_bits(&self) -> u32 {
        let mut leaves = self.supported.as_slice().iter();
        let sizes = leaves.find(|leaf| leaf.function == ADDRESS_SIZES_LEAF);
        sizes.map_or(36, |leaf| leaf.eax & 0xff)
    }

    fn cpuid(&self, id: u32) -> Vec<kvm_cpuid_entry2> {
        let core_bits = self.count.next_power_of_two().ilog2();
        let mut leaves = self.supported.as_slice().to_vec();
        leaves.retain(|leaf| !TOPOLOGY_LEAVES.contains(&leaf.function));
        hide_unusable_amx(&mut leaves);
        for leaf in &mut leaves {
            match leaf.function {
                1 => {
                    leaf.ebx = leaf.ebx & 0xffff | self.count << 16 | id << 24;
                    // The top bit announces a hypervisor; edx's, that the count above is valid.
                    leaf.ecx |= 1 << 31 | u32::from(self.tsc_deadline) << 24;
                    leaf.edx |= 1 << 28;
                }
                // Caches: the cores share the third level only.
                4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                    let sharers = if leaf.eax >> 5 & 7 == 3 { (1 << core_bits) - 1 } else { 0 };
                    let cores = if leaf.function == 4 { self.count.min(64) - 1 } else { 0 };
                    leaf.eax = leaf.eax & 0x3fff | sharers << 14 | cores << 26;
                }
                ADDRESS_SIZES_LEAF => leaf.ecx = core_bits << 12 | (self.count - 1),
                0x8000_001e => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
                _ => {}
            }
        }
        for function in TOPOLOGY_LEAVES {
            // Threads, cores, and the end of the list.
            let levels = [(0, 1, 0x100), (core_bits, self.count, 0x201), (0, 0, 2)];
            leaves.extend((0..).zip(levels).map(|(index, (eax, ebx, ecx))| kvm_cpuid_entry2 {
                function,
                index,
                flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                eax,
                ebx,
                ecx,
                edx: id,
                ..Default::default()
            }));
        }
        leaves
    }

    pub fn features(&self) -> Features {
        let leaves = self.cpuid(0);
        let word = |(function, index, register): (u32, u32, usize)| {
            let leaf = leaves.iter().find(|it| (it.function, it.index) == (function, index));
            leaf.map_or(0, |it| [it.eax, it.ebx, it.ecx, it.edx][register])
        };
        let vendor = [1, 3, 2].map(|register| word((0, 0, register)).to_le_bytes());
        Features {
            vendor: String::from_utf8_lossy(vendor.as_flattened()).into(),
            address_bits: self.address_bits(),
            words: FEATURE_WORDS.map(|place| (place, word(place))).into(),
        }
    }

    /// Does what firmware would.
    pub fn configure(&self, vcpu: &VcpuFd, id: u8) -> anyhow::Result<()> {
        const MTRR_DEFAULT: u32 = 0x2ff;
        const ENABLED_WRITE_BACK: u64 = 0x806;
        const MISC_ENABLE: u32 = 0x1a0;
        const FAST_STRINGS: u64 = 1;

        vcpu.set_cpuid2(&CpuId::from_entries(&self.cpuid(id.into()))?)?;
        let entry = |index, data| kvm_msr_entry { index, data, ..Default::default() };
        let mut misc = Msrs::from_entries(&[entry(MISC_ENABLE, 0)])?;
        vcpu.get_msrs(&mut misc)?;
        let misc = entry(MISC_ENABLE, misc.as_slice()[0].data | FAST_STRINGS);
        vcpu.set_msrs(&Msrs::from_entries(&[entry(MTRR_DEFAULT, ENABLED_WRITE_BACK), misc])?)?;
        Ok(())
    }
}

/// Puts the first vCPU in flat 32-bit protected mode, where every boot protocol here starts.
pub fn enter(vcpu: &VcpuFd, ram: &GuestRam, entry: &Entry) -> anyhow::Result<()> {
    // Linux's 32-bit protocol wants code at selector 0x10 and data at 0x18.
    const GDT: [u64; 4] = [0, 0, 0x00cf_9b00_0000_ffff, 0x00cf_9300_0000_ffff];
    const PROTECTED_MODE: u64 = 0x11;

    ram.write_obj(GDT, GuestAddress(layout::GDT))?;
    let flat = |selector, type_| kvm_segment {
        limit: u32::MAX,
        selector,
        type_,
        present: 1,
        db: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let mut system = vcpu.get_sregs()?;
    (system.gdt.base, system.gdt.limit) = (layout::GDT, size_of_val(&GDT) as u16 - 1);
    system.cs = flat(0x10, 0xb);
    [system.ds, system.es, system.fs, system.gs, system.ss] = [flat(0x18, 3); 5];
    system.cr0 = PROTECTED_MODE;
    vcpu.set_sregs(&system)?;
    let Entry { eip, eax, ebx, esi } = *entry;
    let registers =
        kvm_regs { rip: eip, rax: eax, rbx: ebx, rsi: esi, rflags: 2, ..Default::default() };
    Ok(vcpu.set_regs(&registers)?)
}

#[test]
fn amx_is_announced_only_with_its_registers() {
    let has_tiles = |saved_state| {
        let leaf =
            |function, eax, edx| kvm_cpuid_entry2 { function, eax, edx, ..Default::default() };
        let mut leaves = [leaf(7, 0, !0), leaf(0xd, saved_state, 0)];
        hide_unusable_amx(&mut leaves);
        leaves[0].edx & 1 << 24 != 0
    };
    assert_eq!([0x602e7, 0x2e7].map(has_tiles), [true, false]);
}

#[test]
fn a_guest_goes_only_to_a_cpu_with_all_its_features() {
    let cpu = |vendor: &str, bits| Features {
        vendor: vendor.into(),
        address_bits: 46,
        words: vec![((7, 0, 1), bits)],
    };
    assert!(cpu("a", 0b101).check_are_in(&cpu("a", 0b111)).is_ok());
    assert!(
        cpu("a", 0b111).check_are_in(&cpu("a", 0b101)).unwrap_err().to_string().contains("0x2")
    );
    assert!(cpu("a", 0).check_are_in(&cpu("b", 0)).is_err());
}
