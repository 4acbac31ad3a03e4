//! The benchmark by the meter. `run.rs` has the lab's emulator count, `profile.rs` names the functions,
//! `work.rs` finds the events among them, `prices.rs` weighs those, and the rest report.

use std::fs;
use std::path::Path;

mod advice;
mod changes;
mod charts;
mod marking;
mod prices;
mod profile;
mod proof;
mod run;
mod summary;
mod symbols;
mod tables;
mod work;

pub use marking::counted;
pub use profile::Profiling;
pub use proof::prove;
pub use run::Run;

use crate::{read_json, write_json};

const DRIVERS: [&str; 4] = ["igb", "e1000e", "virtio_net", "nvme"];

fn profiles_in(folder: &Path) -> Vec<profile::Profile> {
    let files = DRIVERS.map(|driver| folder.join(format!("{driver}.json")));
    files.iter().filter(|file| file.exists()).map(|file| read_json(file)).collect()
}

pub fn report(into: &Path, base: Option<&Path>) {
    let profiles = profiles_in(into);
    let summaries = Vec::from_iter(profiles.iter().map(summary::Summary::of));
    let write = |name: &str, text: &str| fs::write(into.join(name), text).unwrap();
    write_json(&into.join("summary.json"), &summaries);
    write("summary.md", &tables::details(&summaries));
    write("functions.md", &tables::functions(&profiles));
    write("chart.svg", &charts::costs(&summaries[0]));
    charts::reuse(&summaries[0]).inspect(|plot| write("reuse.svg", plot));
    summaries.iter().for_each(|summary| print!("{}", tables::overview(summary)));
    let advice = advice::agreement(&profiles);
    write("advice.md", &advice);
    print!("{advice}");
    if let Some(base) = base {
        let changes = changes::between(&profiles_in(base), &profiles);
        write("changes.md", &changes);
        print!("{changes}");
    }
    let failures = Vec::from_iter(profiles.iter().flat_map(|it| &it.failures));
    assert!(failures.is_empty(), "these failed, and their guests ran nothing more: {failures:#?}");
}
