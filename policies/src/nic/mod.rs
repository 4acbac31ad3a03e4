//! NIC profiles: all that ringfence knows of a NIC's registers and descriptors.
//! Each is one file. `profile.rs` says what it has to give.

mod e1000e;
mod edu;
mod igb;
mod igbvf;
mod profile;

pub use profile::*;

pub static PROFILES: &[&Profile] =
    &[&igb::PROFILE, &igbvf::PROFILE, &e1000e::PROFILE, &edu::PROFILE];

impl Profile {
    /// By PCI ids.
    pub fn find(vendor: u16, device: u16) -> Option<&'static Self> {
        PROFILES.iter().copied().find(|it| it.vendor == vendor && it.devices.contains(&device))
    }
}

#[test]
fn no_profile_leaves_a_queue_open_to_the_guest() {
    use crate::PAGE_SIZE;

    for profile in PROFILES {
        let page = |offset: u32| offset - offset % PAGE_SIZE as u32;
        for offset in profile.direct_pages.iter().flat_map(|page| *page..page + PAGE_SIZE as u32) {
            let register = (profile.register)(offset);
            assert!(matches!(register, Register::Plain | Register::Closed), "{offset:#x}");
        }
        for (offset, _) in profile.rearming {
            assert_eq!((profile.register)(*offset), Register::Plain, "{offset:#x}");
        }
        for queue in profile.queues {
            let registers = match queue.place {
                Place::Ring(ring) => {
                    vec![ring.base, ring.base + 4, ring.length, ring.head, ring.tail]
                }
                Place::Registers { first, doorbell } => (first..=doorbell).step_by(4).collect(),
            };
            for offset in registers {
                assert_eq!((profile.register)(offset), Register::Closed, "{offset:#x}");
                assert!(!profile.direct_pages.contains(&page(offset)), "{offset:#x}");
            }
            for enabler in queue.enablers.iter().flatten() {
                assert_eq!((profile.register)(enabler.register), Register::Setting, "{queue}");
            }
        }
    }
}
