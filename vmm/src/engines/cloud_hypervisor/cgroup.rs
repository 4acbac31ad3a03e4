//! A fleet engine moves the process that it started into the VM's cgroup, and knows nothing of ours.
//! The sandbox forbids a move, so a small process stays outside it until the VM boots, and makes one.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use procfs::{FromRead, ProcessCGroup, ProcessCGroups};

pub struct Follower(Child);

impl Follower {
    /// Call it in the child of the process that becomes cloud-hypervisor, before the sandbox closes.
    pub fn start() -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        command.arg0("ringfence").args(["follow-cgroup", &parent_id().to_string()]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().map(Self)
    }

    /// Returns when we have moved. That process logs why we have not.
    pub fn follow(mut self) {
        let _ = self.0.stdin.take().map(|mut pipe| pipe.write_all(b"\n"));
        let _ = self.0.wait();
    }
}

/// The folders of the cgroups that only the first list has.
fn missing(
    ProcessCGroups(theirs): ProcessCGroups,
    ProcessCGroups(ours): ProcessCGroups,
) -> Vec<PathBuf> {
    let folder = |cgroup: &ProcessCGroup| {
        let controllers = cgroup.controllers.join(",");
        let tree = match controllers.trim_start_matches("name=") {
            "" if theirs.len() > 1 => "unified",
            controllers => controllers,
        };
        Path::new("/sys/fs/cgroup").join(tree).join(cgroup.pathname.trim_start_matches('/'))
    };
    let is_ours = |it: &ProcessCGroup| {
        ours.iter().any(|own| (own.hierarchy, &own.pathname) == (it.hierarchy, &it.pathname))
    };
    theirs.iter().filter(|it| !is_ours(it)).map(folder).collect()
}

/// `ringfence follow-cgroup`: at a byte on its input, it moves its parent to where the leader is.
pub fn move_parent_when_told(leader: u32) -> anyhow::Result<()> {
    let parent = parent_id();
    if io::stdin().read(&mut [0])? == 0 {
        return Ok(());
    }
    let list = |pid: u32| ProcessCGroups::from_file(format!("/proc/{pid}/cgroup"));
    // A tree that is not mounted has no limits to follow.
    for folder in missing(list(leader)?, list(parent)?).into_iter().filter(|it| it.exists()) {
        fs::write(folder.join("cgroup.procs"), parent.to_string())
            .with_context(|| format!("cannot follow cloud-hypervisor into {}", folder.display()))?;
    }
    Ok(())
}

#[test]
fn each_tree_in_which_the_leader_has_moved_is_followed() {
    let list = |text: &str| ProcessCGroups::from_read(text.as_bytes()).unwrap();
    let folders = |theirs, ours| {
        Vec::from_iter(missing(list(theirs), list(ours)).iter().map(|it| it.display().to_string()))
    };
    assert_eq!(folders("0::/machine/a:b\n", "0::/\n"), ["/sys/fs/cgroup/machine/a:b"]);
    assert_eq!(
        folders("3:cpu,cpuacct:/a\n2:pids:/\n1:name=systemd:/a\n0::/a\n", "2:pids:/\n"),
        ["cpu,cpuacct", "systemd", "unified"].map(|tree| format!("/sys/fs/cgroup/{tree}/a"))
    );
}
