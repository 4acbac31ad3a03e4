//! Where on the host a tenant runs: `numa` and `affinity`.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use ringfence_policies::options::{self, Pair};
use serde_json::Value;

use super::key::{Count, Holder, Show, Typed};
use super::{Author, TenantSpec};
use crate::host::numa::{self, Cpus};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numa {
    Off,
    /// The node of the first device that has one.
    Auto,
    Node(u32),
}

impl Numa {
    pub(super) fn parse(typed: Typed) -> anyhow::Result<Self> {
        let pair = Pair { key: typed.key, value: typed.text()? };
        let named = pair.choice(&[("auto", Self::Auto), ("off", Self::Off), ("false", Self::Off)]);
        let read = named.or(pair.number(0..=1023).map(Self::Node));
        Ok(read.map_err(|_| pair.invalid("auto, off, or a node's number"))?)
    }
}

impl Show for Numa {
    fn show(&self) -> String {
        match self {
            Self::Off => "off".into(),
            Self::Auto => "auto".into(),
            Self::Node(node) => node.to_string(),
        }
    }
}

/// The host's CPUs for some vCPUs. An entry that names no vCPU is for the one at its place in the list.
#[derive(Clone, Debug, Default)]
pub struct Affinity(Vec<(Option<u32>, Cpus)>);

/// The host's CPUs by vCPU.
pub type Pinning = BTreeMap<u32, Cpus>;

impl Affinity {
    /// Reads `4,6-8`, which has a CPU for each vCPU, or cloud-hypervisor's `[0@[4,5],1@[6-7]]`.
    fn read(text: &str) -> anyhow::Result<Self> {
        fn within_brackets(text: &str) -> &str {
            let text = text.trim();
            text.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(text)
        }
        let entries = |part: &str| match part.split_once('@') {
            Some((vcpu, cpus)) => {
                let cpus = numa::cpu_list(within_brackets(cpus))?.into_iter().collect();
                Some(vec![(Some(vcpu.trim().parse().ok()?), cpus)])
            }
            None => {
                Some(numa::cpu_list(part)?.into_iter().map(|cpu| (None, [cpu].into())).collect())
            }
        };
        let all: Option<Vec<_>> =
            options::split(within_brackets(text))?.into_iter().map(entries).collect();
        let wanted = "a host CPU for each vCPU, such as 4-7, or sets such as [0@[4,5],1@[6,7]]";
        Ok(Self(all.ok_or(Pair { key: "affinity", value: text }.invalid(wanted))?.concat()))
    }

    pub(super) fn parse(typed: Typed) -> anyhow::Result<Self> {
        Self::read(typed.text()?)
    }

    fn pinning(&self) -> Pinning {
        (0..)
            .zip(&self.0)
            .map(|(place, (vcpu, cpus))| (vcpu.unwrap_or(place), cpus.clone()))
            .collect()
    }
}

/// In cloud-hypervisor's spelling.
impl Show for Affinity {
    fn show(&self) -> String {
        let entry = |(vcpu, cpus)| format!("{vcpu}@{:?}", Vec::from_iter(cpus)).replace(' ', "");
        format!("[{}]", Vec::from_iter(self.pinning().into_iter().map(entry)).join(","))
    }
}

impl Holder for Affinity {
    type Item = Self;
    const COUNT: Count = Count::List;

    fn add(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    fn is_set(&self) -> bool {
        !self.0.is_empty()
    }

    fn to_json(&self) -> Value {
        self.is_set().then(|| self.show()).into()
    }
}

impl TenantSpec {
    /// Reads `affinity`, or the key of that name in `cpus`.
    pub(super) fn pinning(&self) -> anyhow::Result<Pinning> {
        let cpus = self.cpus.clone().unwrap_or_default();
        let in_cpus = cpus.written.text("affinity").filter(|_| self.author == Author::Operator);
        ensure!(in_cpus.is_none() || !self.affinity.is_set(), "--cpus has affinity= too; keep one");
        let affinity = in_cpus.map_or(Ok(self.affinity.clone()), Affinity::read)?;
        let (pinning, count, vcpus) =
            (affinity.pinning(), affinity.0.len(), cpus.max.max(cpus.boot));
        let is_by_place = affinity.0.iter().any(|(vcpu, _)| vcpu.is_none());
        ensure!(
            !is_by_place || (cpus.boot..=vcpus).contains(&(count as u32)),
            "it names {count} CPUs for {} vCPUs; give one for each",
            cpus.boot
        );
        ensure!(pinning.len() == count, "it names a vCPU twice; keep one");
        let last = pinning.keys().last().filter(|last| **last >= vcpus);
        ensure!(last.is_none(), "it names a vCPU that the guest lacks; the last is {}", vcpus - 1);
        Ok(pinning)
    }

    /// `--cpus` as cloud-hypervisor gets it.
    pub fn cpus_with_affinity(&self) -> Option<super::KeyValues> {
        let written = self.cpus.clone().map(|cpus| cpus.written);
        match self.affinity.is_set() {
            true => Some(written.unwrap_or_default().with_list("affinity", self.affinity.show())),
            false => written,
        }
    }

    /// Keeps this process, and all that it starts, on the node that `numa` names.
    pub fn move_to_node(&self) -> anyhow::Result<()> {
        let node = match self.numa {
            Some(Numa::Node(node)) => Some(node),
            Some(Numa::Auto) => self.devices.iter().find_map(|it| numa::node_of(it.on_host())),
            Some(Numa::Off) | None => None,
        };
        node.map_or(Ok(()), numa::move_to).context(super::flag::NUMA)
    }
}

#[test]
fn an_affinity_is_read_in_each_form_and_has_to_fit_the_vcpus() {
    let pin = |words: &[&str]| {
        let mut spec = TenantSpec {
            engine_flags: ["--cpus", "2"].into_iter().collect(),
            ..Default::default()
        };
        spec.adopt_engine_flags()?;
        words.iter().try_for_each(|word| Affinity::read(word).map(|it| spec.affinity.add(it)))?;
        spec.pinning().map(|_| spec.cpus_with_affinity().unwrap().to_string())
    };
    for words in [&["4-5"][..], &["4", "5"], &["[4, 5]"], &["[1@[5],0@[4]]"], &["0@4", "1@5"]] {
        assert_eq!(pin(words).unwrap(), "boot=2,affinity=[0@[4],1@[5]]");
    }
    for (word, cause) in
        [("4", "1 CPUs for 2"), ("0@1,0@2", "twice"), ("2@[1]", "the last is 1"), ("x", "4-7")]
    {
        assert!(pin(&[word]).unwrap_err().to_string().contains(cause), "{word}");
    }
}
