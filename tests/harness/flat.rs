//! Bare-metal tests, as a `unittests.cfg` lists them.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

pub struct FlatTest {
    pub name: String,
    pub file: String,
    keys: BTreeMap<String, String>,
}

impl FlatTest {
    pub fn all_in(folder: &str) -> Vec<Self> {
        let text = fs::read_to_string(format!("{folder}/unittests.cfg")).unwrap();
        let sections = text.split("\n[").skip(1).map(|section| {
            let (name, body) = section.split_once(']').unwrap();
            let lines = body.lines().filter(|line| !line.starts_with('#'));
            let pairs = lines.filter_map(|line| line.split_once('='));
            let keys: BTreeMap<String, String> =
                pairs.map(|(key, value)| (key.trim().into(), value.trim().into())).collect();
            Self { name: name.into(), file: format!("{folder}/{}", keys["file"]), keys }
        });
        sections.collect()
    }

    /// Empty if the test has no such key.
    pub fn key(&self, key: &str) -> &str {
        self.keys.get(key).map_or("", |value| value.trim_matches(['"', '\'']))
    }

    pub fn in_group(&self, group: &str) -> bool {
        self.key("groups").split_whitespace().any(|own| own == group)
    }

    pub fn vcpus(&self) -> u32 {
        match self.key("smp") {
            "" => 1,
            "$MAX_SMP" => 2,
            count => count.parse().unwrap(),
        }
    }

    pub fn on_ringfence(&self, memory: &str) -> Command {
        let mut command = Command::new("ringfence");
        command.args(["run", "--serial", "tty", "--kernel", &self.file]);
        command.args(["--cpus", &format!("boot={}", self.vcpus())]);
        command.args(["--memory", &format!("size={memory}"), "--cmdline", self.key("test_args")]);
        command
    }
}
