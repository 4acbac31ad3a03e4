//! Tenant files, through `run --check`.

use std::fs;

use serde_json::Value;

use crate::fleet::Fleet;

const EXAMPLE: &str = include_str!("../../../ci/packaging/host/example.toml");

fn fleet_with(text: impl AsRef<[u8]>) -> Fleet {
    let fleet = Fleet::new();
    fs::write(fleet.path("t1.toml"), text).unwrap();
    fleet
}

fn tenant(text: impl AsRef<[u8]>, flags: &str) -> Value {
    let fleet = fleet_with(text);
    let (code, tenant) = fleet.json(&format!("run --config t1.toml --check{flags}"));
    assert_eq!(code, 0, "{tenant}");
    serde_json::from_str(&tenant.to_string().replace(fleet.path("").to_str().unwrap(), "FOLDER/"))
        .unwrap()
}

#[test]
fn version_1_is_read_whole_and_flags_come_first() {
    let read = tenant(include_str!("version-1.toml"), "");
    assert_eq!(read, serde_json::from_str::<Value>(include_str!("version-1.json")).unwrap());
    let read = tenant(EXAMPLE, " --cpus boot=3 --label tier=db --label a=b");
    assert_eq!(
        [&read["name"], &read["cpus"], &read["memory"], &read["labels"]["tier"]],
        ["t1", "boot=3", "size=512M", "db"]
    );
}

#[test]
fn however_it_is_typed_or_saved_it_is_the_same_tenant() {
    let plain = EXAMPLE
        .replace("# policy", "policy")
        .replace("persistent,max_pinned=256M", "single-use,max_pinned=1G");
    let expected = tenant(&plain, "");
    for (from, to) in [
        ("\n", "\r\n"),
        ("# A", "\u{feff}# A"),
        ("memory = \"512M\"", "Memory = '512m'"),
        ("\"512M\"", "'SIZE = 512 MiB'"),
        ("single-use,max_pinned=1G", "Single_Use, Max-Pinned=1 GiB"),
        ("[\"0000:03:00.0\"]", "'03:00.0'"),
        ("0000:03:00.0", "path=/sys/bus/pci/devices/0000:03:00.0,iommu=ON"),
        ("\"512M\"", "'0.5Gi'"),
        ("cpus = 2", "CPUS = 'boot=2'"),
        ("[labels]", "[Labels]"),
    ] {
        assert_eq!(tenant(plain.replace(from, to), ""), expected, "{to}");
    }
    let utf16: Vec<_> =
        format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(tenant(utf16, ""), expected);
}

#[test]
fn a_stop_timeout_is_read_in_any_spelling_and_is_still_a_good_label() {
    let with = |line: &str| tenant(EXAMPLE.replace("cpus = 2", line), "");
    for line in ["stop_timeout = 120", "Stop-Timeout = '2 MIN'", "stop_timeout = '120s'"] {
        assert_eq!(with(line)["stop_timeout"], "2min", "{line}");
    }
    assert_eq!(tenant(format!("{EXAMPLE}stop_timeout = '5min'"), "")["stop_timeout"], "5min");
    let labelled = tenant(EXAMPLE.replace("tier", "stop_timeout"), "");
    assert_eq!(labelled["labels"]["stop_timeout"], "web");
}

#[test]
fn a_balloon_is_read_in_any_spelling_and_is_still_a_good_label() {
    let with = |line: &str| tenant(EXAMPLE.replace("cpus = 2", line), "")["balloon"].take();
    let plain = with("balloon = 'size=128M,free_page_reporting=on'");
    assert_eq!(plain, "size=128M,free_page_reporting=on");
    assert_eq!(with("Balloon = '128 MiB, Free-Page-Reporting = on'"), plain);
    assert_eq!(tenant(EXAMPLE.replace("tier", "balloon"), "")["labels"]["balloon"], "web");
}

#[test]
fn a_file_that_needs_cloud_hypervisor_gets_it_and_its_paths_start_from_its_folder() {
    let lines =
        "net = 'Tap0,MAC=02:00:00:00:00:01'\nvsock = '3,socket=v.sock'\napi_socket = 'api.sock'
        firmware = 'vmlinux'\ncpus = 2\naffinity = [1, 0]\nnuma = 'Auto'";
    let read = tenant(format!("version = 1\n{lines}"), "");
    for (key, value) in [
        ("engine", "cloud-hypervisor"),
        ("vsock", "cid=3,socket=FOLDER/v.sock"),
        ("api_socket", "path=FOLDER/api.sock"),
        ("firmware", "FOLDER/vmlinux"),
        ("affinity", "[0@[1],1@[0]]"),
        ("numa", "auto"),
    ] {
        assert_eq!(read[key], value);
    }
    assert_eq!(read["net"][0], "tap=Tap0,mac=02:00:00:00:00:01");

    let fleet = fleet_with(EXAMPLE);
    let (code, text) = fleet.run("run --config t1.toml --check --net tap0");
    assert!(code == 0 && text.contains("the engine is cloud-hypervisor, because"), "{text}");
    let (code, text) = fleet.run("run --config t1.toml --check --net tap0 --engine embedded");
    assert!(code == 1 && text.contains("the embedded engine has no --net"), "{text}");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (from, to, message) in [
        ("memory =", "memroy =", "line 12: unknown key \"memroy\" (did you mean \"memory\"?)"),
        ("version = 1", "", "line 1: start it with version = 1"),
        ("version = 1", "new = 1\nversion = 2", "line 3: version: this ringfence reads version 1"),
        ("# policy = \"persistent", "policy = \"bounse", "line 3: policy: unknown policy"),
        ("\"512M\"", "512M", "line 12: text needs quotes; write \"512M\""),
        (
            "\"512M\"",
            "2048",
            "line 12: memory: 2048 would be bytes; write its unit, as in \"2048M\"",
        ),
        ("\"0000:03:00.0\"", "0000:03:00.0", "line 4: text needs quotes; write \"0000:03:00.0\""),
        ("[\"0000:03:00.0\"]", "03:00.0", "line 4: text needs quotes; write \"03:00.0\""),
        ("cpus = 2", "cpus = 0", "line 11: cpus: boot=\"0\" is not valid"),
        ("cpus = 2", "cpus = 256", "line 11: --cpus: boot=\"256\" is not valid"),
        ("cpus = 2", "balloon = '1G'", "line 11: --balloon: a balloon of 1G would leave nothing"),
        (
            "cpus = 2",
            "engine = 'cloud-hypervisor'\nengine_flags = ['--disk', 'absent']\n#",
            "line 10 or 12: --disk: cannot open",
        ),
        ("cpus = 2", "cpus = 2\nCPUs = 3", "line 12: cpus is given twice"),
        ("\"vmlinux\"", "'absent'", "line 7: --kernel"),
        ("0000:03:00.0", "03:00", "line 4: devices: \"03:00\" is neither"),
        ("\"web\"", "\"\\u001b[2J\"", "line 17: label \"tier\""),
        ("tier =", "policy =", "line 17: policy would be a label"),
        ("cpus = 2", "name = '../x'", "line 11: name: use up to 64"),
    ] {
        let (code, text) =
            fleet_with(EXAMPLE.replace(from, to)).run("run --config t1.toml --check");
        assert!(code == 1 && text.contains(&format!("t1.toml: {message}")), "{to}: {text}");
    }
    let (_, text) = fleet_with("version =\u{a0}1").run("run --config t1.toml --check");
    assert!(text.contains("U+00A0"), "{text}");
    let (_, text) = fleet_with(b"version = 1\n# \xe9").run("run --config t1.toml --check");
    assert!(text.contains("line 2: it is not UTF-8"), "{text}");
}

#[test]
fn a_job_on_cloud_hypervisor_may_require_its_exit_code() {
    let flags = " --engine cloud-hypervisor --serial tty --require-exit-code";
    assert_eq!(tenant(EXAMPLE, flags)["engine"], "cloud-hypervisor");
}

#[test]
fn an_error_in_a_flag_that_replaces_a_key_names_no_line() {
    let (code, text) = fleet_with(EXAMPLE).run("run --config t1.toml --check --cpus 256");
    assert!(code == 1 && text.contains("--cpus") && !text.contains("line"), "{text}");
}

#[test]
fn every_key_of_a_file_is_a_flag_and_is_in_the_manual() {
    let (help, manual) =
        (Fleet::new().run("run --help").1, include_str!("../../../docs/running.md"));
    for key in tenant(EXAMPLE, "").as_object().unwrap().keys() {
        let flag = format!("--{}", key.trim_end_matches('s').replace('_', "-"));
        assert!(help.contains(&flag) || ["limits", "engine_flags"].contains(&&**key), "{key}");
        assert!(
            [format!("`{key}`"), format!("`[{key}]`")].iter().any(|it| manual.contains(it)),
            "{key}"
        );
    }
}
