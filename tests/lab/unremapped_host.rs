//! A host without interrupt remapping.

use ringfence_lab::Launch;
use ringfence_lab::host::{self, EDU};

use crate::bad_input::assert_refused;
use crate::preparing::check;

#[test]
fn it_is_refused_even_if_vfio_would_allow_it() {
    let (launch, words) =
        (Launch::new("persistent").device(EDU), ["interrupt remapping", "intremap"]);
    assert_refused(&launch, &[], words);
    assert!(check(&host::ringfence("host check").1, "interrupt remapping").starts_with("failed"));
    let waiver = "/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts";
    let _waived = host::change(&format!("echo 1 >{waiver}"), &format!("echo 0 >{waiver}"));
    assert_refused(&launch, &[], words);
}
