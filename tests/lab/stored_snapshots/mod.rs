//! A snapshot of each version of the format, which every later release has to restore. Never replace one.

use std::fs;

use ringfence_lab::Launch;

#[test]
fn version_1_goes_on_where_it_was() {
    let folder = "/tmp/version-1";
    fs::create_dir(folder).unwrap();
    fs::write(format!("{folder}/guest"), include_bytes!("1/guest")).unwrap();
    fs::write(format!("{folder}/tenant.toml"), include_bytes!("1/tenant.toml")).unwrap();
    let tenant = Launch::restoring(folder).spawn();
    let before = tenant.expect("PASS: it goes on");
    assert!(!before.contains("started") && !before.contains("FAIL"), "{before}");
}
