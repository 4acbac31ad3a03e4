//! The memory that the host and the tenant's cgroups have left. Swap does not count: no pinned page goes there.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use procfs::{FromRead, ProcessCGroups};
use ringfence_backend::iommu::{Spare, SpareMemory};

use super::statistics::Statistics;

/// Where one version of cgroups has its figures.
struct Layout {
    /// The controller's name in a process's list of cgroups.
    controller: &'static str,
    root: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// In `memory.stat`: the page cache, which the kernel would drop.
    cache: [&'static str; 2],
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        controller: "",
        root: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Layout {
        controller: "memory",
        root: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

struct Cgroup {
    name: String,
    layout: &'static Layout,
    limits: Vec<Statistics>,
    usage: Statistics,
    details: Statistics,
}

impl Cgroup {
    fn open(root: &Path, layout: &'static Layout, name: &Path) -> io::Result<Self> {
        let open = |file: &str| Statistics::open(root.join(layout.root).join(name).join(file));
        Ok(Self {
            name: format!("/{}", name.display()),
            layout,
            limits: layout.limits.iter().map(|file| open(file)).collect::<Result<_, _>>()?,
            usage: open(layout.usage)?,
            details: open("memory.stat")?,
        })
    }

    fn spare(&mut self) -> io::Result<Spare> {
        let limits =
            self.limits.iter_mut().map(Statistics::number).collect::<Result<Vec<_>, _>>()?;
        let limit = limits.into_iter().flatten().min().unwrap_or(u64::MAX);
        let used =
            self.usage.number()?.unwrap_or(0).saturating_sub(self.details.sum(&self.layout.cache)?);
        Ok(Spare { bytes: limit.saturating_sub(used), of: format!("the cgroup {}", self.name) })
    }
}

struct Gauges {
    host: Statistics,
    membership: Statistics,
    /// What `membership` said when the cgroups were opened.
    listed: String,
    cgroups: Vec<Cgroup>,
}

impl Gauges {
    fn open(root: &Path) -> io::Result<Self> {
        let mut membership = Statistics::open(root.join("proc/self/cgroup"))?;
        let (listed, mut cgroups) = (membership.text()?, Vec::new());
        for cgroup in ProcessCGroups::from_read(listed.as_bytes()).map_err(io::Error::other)? {
            let is_listed = |layout: &&Layout| match layout.controller {
                "" => cgroup.hierarchy == 0,
                wanted => cgroup.controllers.iter().any(|controller| controller == wanted),
            };
            let Some(layout) = LAYOUTS.iter().find(is_listed) else { continue };
            for name in Path::new(cgroup.pathname.trim_start_matches('/')).ancestors() {
                match Cgroup::open(root, layout, name) {
                    // This cgroup has no account of memory.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    cgroup => cgroups.push(cgroup?),
                }
            }
        }
        Ok(Self { host: Statistics::open(root.join("proc/meminfo"))?, membership, listed, cgroups })
    }

    fn is_current(&mut self) -> bool {
        self.membership.text().is_ok_and(|text| text == self.listed)
    }

    fn least(&mut self) -> io::Result<Spare> {
        let host = Spare { bytes: self.host.sum(&["MemAvailable:"])? << 10, of: "the host".into() };
        self.cgroups.iter_mut().try_fold(host, |least, cgroup| {
            Ok(std::cmp::min_by_key(least, cgroup.spare()?, |it| it.bytes))
        })
    }
}

/// Call it before the sandbox closes.
pub fn gauge() -> SpareMemory {
    let root = Path::new("/");
    let opened = Mutex::new(Gauges::open(root).ok());
    Arc::new(move || {
        let mut opened = opened.lock();
        let current = opened.take_if(Gauges::is_current).map_or_else(|| Gauges::open(root), Ok);
        let current = current.map_err(|error| match error.kind() {
            ErrorKind::Unsupported => io::Error::other(
                "the tenant was moved to a cgroup that its sandbox cannot read; launch it in that one",
            ),
            _ => error,
        })?;
        opened.insert(current).least()
    })
}

#[test]
fn the_tightest_of_the_host_and_all_cgroups_above_counts() {
    let root = tempfile::tempdir().unwrap();
    let write = |file: &str, text: &str| {
        let path = root.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    };
    let least = || Gauges::open(root.path()).unwrap().least().map(|it| (it.bytes, it.of)).unwrap();
    write("proc/meminfo", "MemFree: 1 kB\nMemAvailable: 4 kB\n");
    write("proc/self/cgroup", "4:cpu,memory:/old\n0::/pods/one\n");
    assert_eq!(least(), (4096, "the host".into()));
    for (file, text) in
        [("max", "max"), ("high", "900"), ("current", "700"), ("stat", "file 500\nactive_file 100")]
    {
        write(&format!("sys/fs/cgroup/pods/memory.{file}"), text);
    }
    assert_eq!(least(), (300, "the cgroup /pods".into()));
    for (file, text) in [("limit_in_bytes", "90"), ("usage_in_bytes", "70"), ("stat", "")] {
        write(&format!("sys/fs/cgroup/memory/old/memory.{file}"), text);
    }
    assert_eq!(least(), (20, "the cgroup /old".into()));
}
