//! The stock parts that ringfence replaces: plain QEMU, with ordinary passthrough and Linux's own balloon.
//! Whatever a guest can do there, it has to be able to do as a tenant.

use std::fmt::Debug;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use ringfence_policies::options::Pair;
use serde_json::{Value, json};

use crate::{DEADLINE, Guest, Launch, MIB, host};

const MONITOR: &str = "/tmp/stock.sock";
const MACHINE: &str = "qemu-system-x86_64 -accel kvm -M q35 -cpu host -nodefaults -display none \
    -serial stdio -device pvpanic -action panic=none";

/// Runs a script with a guest on QEMU, and then with the tenant. Both have to end with the same result,
/// which this returns.
#[track_caller]
pub fn as_on_stock<T: PartialEq + Debug>(launch: &Launch, script: impl Fn(&Launch) -> T) -> T {
    let (expected, got) = (script(&launch.clone().on_stock()), script(launch));
    assert_eq!(got, expected, "the tenant's result, and that on QEMU");
    got
}

/// The value of a key in a flag's `key=value` pairs.
fn value_of<'a>(pairs: &'a str, key: &str) -> Option<&'a str> {
    pairs.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}

fn mib_of(pairs: &str) -> u64 {
    Pair { key: "size", value: value_of(pairs, "size").unwrap() }.size().unwrap() / MIB
}

/// A device has the same slot there as on the host.
fn qemus_words(flag: &str, value: &str) -> [String; 2] {
    let key = |key| value_of(value, key).unwrap_or("off");
    let (flag, value) = match flag {
        "--kernel" => ("-kernel", value.into()),
        "--initramfs" => ("-initrd", value.into()),
        "--cmdline" => ("-append", value.into()),
        "--memory" => ("-m", key("size").into()),
        "--cpus" => ("-smp", key("boot").into()),
        "--device" => {
            let slot = value.rsplit(':').next().unwrap();
            ("-device", format!("vfio-pci,sysfsdev={},addr={slot}", key("path")))
        }
        "--balloon" => {
            let (deflates, reports) = (key("deflate_on_oom"), key("free_page_reporting"));
            let keys = format!("deflate-on-oom={deflates},free-page-reporting={reports}");
            ("-device", format!("virtio-balloon,addr=1e,{keys}"))
        }
        "--disk" => ("-drive", format!("if=virtio,format=raw,file={}", key("path"))),
        _ => panic!("{flag} has no counterpart on QEMU"),
    };
    [flag.into(), value]
}

/// The command that boots the same machine.
pub(crate) fn command<'a>(flags: impl Iterator<Item = (&'a str, &'a str)>) -> Vec<String> {
    let only_ours = ["--engine", "--name", "--serial", "--policy", "--stop-timeout"];
    let mut flags = Vec::from_iter(flags.filter(|(flag, _)| !only_ours.contains(flag)));
    if !flags.iter().any(|(flag, _)| *flag == "--balloon") {
        flags.push(("--balloon", "size=0"));
    }
    let machine = format!("{MACHINE} -qmp unix:{MONITOR},server=on,wait=off");
    let words = flags.into_iter().flat_map(|(flag, value)| qemus_words(flag, value));
    machine.split_whitespace().map(String::from).chain(words).collect()
}

fn ask_qemu(command: &str, arguments: Value) -> Value {
    let monitor = UnixStream::connect(MONITOR).unwrap();
    monitor.set_read_timeout(Some(DEADLINE)).unwrap();
    let request = json!({ "execute": command, "arguments": arguments });
    writeln!(&monitor, "{} {request}", json!({ "execute": "qmp_capabilities" })).unwrap();
    let lines = BufReader::new(monitor).lines().map(|line| line.unwrap().parse::<Value>().unwrap());
    let mut replies = lines.filter(|it| it.get("return").or(it.get("error")).is_some());
    let reply = replies.nth(1).unwrap();
    reply.get("return").unwrap_or_else(|| panic!("{request}: {reply}")).clone()
}

impl Launch {
    /// QEMU's balloon has no size at its start.
    pub(crate) fn size_stock_balloon(&self, guest: &Guest) {
        let taken = self.value_of("--balloon").map_or(0, mib_of);
        if taken > 0 {
            guest.resize(mib_of(self.value_of("--memory").unwrap()) - taken);
        }
    }
}

impl Guest {
    /// Returns when the balloon has left it so much.
    #[track_caller]
    pub fn resize(&self, mib: u64) {
        if self.is_stock {
            ask_qemu("balloon", json!({ "value": mib * MIB }));
            let size = || ask_qemu("query-balloon", json!({}))["actual"].as_u64();
            crate::assert_becomes("the guest's size", Some(mib * MIB), size);
        } else {
            host::sh(&format!("ringfence resize {} {mib}M --timeout 170s", self.name));
        }
    }
}
