//! The fuzzers' targets. Each has a folder of its name in `corpus`.

use arbitrary::{Arbitrary, Unstructured};
use ringfence::fuzz;
use ringfence_policies::nic::PROFILES;
use ringfence_rig::{model, rings, tenant, transport};

pub type Target = Box<dyn Fn(&[u8]) + Send + Sync>;

fn decode<'a, T: Arbitrary<'a> + Default>(bytes: &'a [u8]) -> T {
    T::arbitrary_take_rest(Unstructured::new(bytes)).unwrap_or_default()
}

fn virtqueue(bytes: &[u8]) {
    let (extension, steps): (_, Vec<_>) = decode(bytes);
    transport::check(extension, &steps);
}

fn extension(bytes: &[u8]) {
    let (policy, steps): (_, Vec<_>) = decode(bytes);
    tenant::check(policy, &steps);
}

pub fn targets() -> Vec<(&'static str, Target)> {
    let mut targets: Vec<(_, Target)> = vec![
        ("virtqueue", Box::new(virtqueue)),
        ("requests", Box::new(|bytes| model::check(&decode::<Vec<_>>(bytes)))),
        ("extension", Box::new(extension)),
        ("pci", Box::new(fuzz::pci)),
        ("disk", Box::new(fuzz::disk)),
        ("kernel-log", Box::new(fuzz::kernel_log)),
        ("control-api", Box::new(fuzz::control_api)),
        ("fleet-api", Box::new(fuzz::fleet_api)),
        ("snapshot", Box::new(fuzz::snapshot)),
        ("tenant-file", Box::new(fuzz::tenant_file)),
    ];
    for profile in PROFILES {
        targets.push((
            profile.name,
            Box::new(|bytes| rings::check(profile, &decode::<Vec<_>>(bytes))),
        ));
    }
    targets
}

#[test]
fn the_corpus_passes() {
    for (name, target) in targets() {
        let folder = format!("{}/corpus/{name}", env!("CARGO_MANIFEST_DIR"));
        let files: Vec<_> =
            std::fs::read_dir(&folder).expect(&folder).map(|it| it.unwrap().path()).collect();
        assert!(!files.is_empty(), "{folder}");
        for file in files {
            println!("{}", file.display());
            target(&std::fs::read(file).unwrap());
        }
    }
}
