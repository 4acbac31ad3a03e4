//! A vCPU's state in KVM, saved and loaded.

use anyhow::{Context, ensure};
use kvm_bindings::nested::KvmNestedStateBuffer;
use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state,
    kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, VcpuFd};
use serde::{Deserialize, Serialize};

const TSC_DEADLINE: u32 = 0x6e0;

#[derive(Deserialize, Serialize)]
pub struct CpuState {
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    /// Each register's number and value.
    msrs: Vec<(u32, u64)>,
    /// `None` if this KVM runs no guests within guests.
    nested: Option<KvmNestedStateBuffer>,
    events: kvm_vcpu_events,
}

/// The model-specific registers to save. KVM's own list leaves the memory types out.
pub fn msr_numbers(kvm: &Kvm) -> anyhow::Result<Vec<u32>> {
    let memory_types = (0x200..0x210).chain([0x250, 0x258, 0x259, 0x2ff]).chain(0x268..0x270);
    let mut numbers =
        Vec::from_iter(kvm.get_msr_index_list()?.as_slice().iter().copied().chain(memory_types));
    // KVM turns the deadline into a timer by the counter's value, so that has to be set first.
    numbers.sort_by_key(|number| *number == TSC_DEADLINE);
    Ok(numbers)
}

fn one_msr(index: u32, data: u64) -> anyhow::Result<Msrs> {
    Ok(Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }])?)
}

/// `None` for a register that this vCPU lacks.
fn read_msr(vcpu: &VcpuFd, number: u32) -> anyhow::Result<Option<u64>> {
    let mut entry = one_msr(number, 0)?;
    Ok((vcpu.get_msrs(&mut entry)? == 1).then(|| entry.as_slice()[0].data))
}

impl CpuState {
    /// Reading the first state delivers waiting events, and so changes the others.
    pub fn of(vcpu: &VcpuFd, msr_numbers: &[u32]) -> anyhow::Result<Self> {
        let (mp_state, mut nested) = (vcpu.get_mp_state()?, KvmNestedStateBuffer::empty());
        let msr = |number: &u32| {
            read_msr(vcpu, *number).map(|it| it.map(|value| (*number, value))).transpose()
        };
        Ok(Self {
            mp_state,
            cpuid: vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?.as_slice().into(),
            tsc_khz: vcpu.get_tsc_khz()?,
            regs: vcpu.get_regs()?,
            sregs: vcpu.get_sregs()?,
            xsave: vcpu.get_xsave()?,
            xcrs: vcpu.get_xcrs()?,
            debug_regs: vcpu.get_debug_regs()?,
            lapic: vcpu.get_lapic()?,
            msrs: msr_numbers.iter().filter_map(msr).collect::<Result<_, _>>()?,
            nested: vcpu.nested_state(&mut nested).is_ok().then_some(nested),
            events: vcpu.get_vcpu_events()?,
        })
    }

    /// The system registers come before the APIC, whose base they hold, and the APIC before its timer.
    #[allow(unsafe_code)]
    pub fn load_into(&self, vcpu: &VcpuFd) -> anyhow::Result<()> {
        vcpu.set_cpuid2(&CpuId::from_entries(&self.cpuid)?)?;
        if vcpu.get_tsc_khz()? != self.tsc_khz {
            let rate = self.tsc_khz;
            vcpu.set_tsc_khz(rate).with_context(|| {
                format!("this CPU cannot give the guest its clock of {rate} kHz")
            })?;
        }
        vcpu.set_mp_state(self.mp_state)?;
        vcpu.set_regs(&self.regs)?;
        vcpu.set_sregs(&self.sregs)?;
        // SAFETY: KVM reads more than this structure only if the process has asked for AMX's registers.
        unsafe { vcpu.set_xsave(&self.xsave) }?;
        vcpu.set_xcrs(&self.xcrs)?;
        vcpu.set_debug_regs(&self.debug_regs)?;
        vcpu.set_lapic(&self.lapic)?;
        for &(number, value) in &self.msrs {
            let is_set = vcpu.set_msrs(&one_msr(number, value)?)? == 1;
            // KVM lists some that can only be read, and another host may lack one that the guest never used.
            ensure!(
                is_set || read_msr(vcpu, number)?.unwrap_or(0) == value,
                "this CPU cannot give the register {number:#x} its value"
            );
        }
        if let Some(nested) = &self.nested {
            ensure!(nested.size as usize <= size_of_val(nested), "its nested state is too long");
            vcpu.set_nested_state(nested)?;
        }
        Ok(vcpu.set_vcpu_events(&self.events)?)
    }
}
