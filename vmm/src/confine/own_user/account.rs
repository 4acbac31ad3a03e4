//! Tenants' users. Each stays when its tenant ends, so that no other gets what is left of its access.

use std::ffi::CString;
use std::path::Path;
use std::process::Command;
use std::{io, thread};

use anyhow::{Context, ensure};
use nix::unistd::{Gid, Group, Uid, User, getgrouplist, setgroups, setresgid, setresuid};
use rustix::fs::Access;
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::run_tool;
use crate::process::{TenantName, stable_hash};

/// The first group of every such user. It gives access to nothing but /dev/kvm and the reader of faults.
const GROUP: &str = "ringfence-tenants";
const LONGEST_NAME: usize = 31;

pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The user's groups, including those that the operator has put it in.
    groups: Vec<Gid>,
}

fn is_tenants_group(gid: u32) -> bool {
    Group::from_name(GROUP).ok().flatten().is_some_and(|group| group.gid.as_raw() == gid)
}

pub fn is_tenants_user(uid: u32) -> bool {
    User::from_uid(uid.into())
        .ok()
        .flatten()
        .is_some_and(|user| is_tenants_group(user.gid.as_raw()))
}

/// Also the exporter's user, which faces the network, and the one that tenants of earlier units run as.
pub fn is_distrusted(uid: u32) -> bool {
    is_tenants_user(uid)
        || User::from_uid(uid.into())
            .ok()
            .flatten()
            .is_some_and(|user| ["ringfence", "ringfence-exporter"].contains(&&*user.name))
}

/// The tenants' users in a group. `None` stands for all of them.
pub fn tenants_in(gid: u32) -> Vec<Option<u32>> {
    let names = Group::from_gid(gid.into()).ok().flatten().map_or(Vec::new(), |group| group.mem);
    let users = names
        .iter()
        .filter_map(|name| User::from_name(name).ok().flatten())
        .map(|user| user.uid.as_raw());
    users
        .filter(|uid| is_tenants_user(*uid))
        .map(Some)
        .chain(is_tenants_group(gid).then_some(None))
        .collect()
}

/// `None` until its first start.
pub fn user_of(tenant: &TenantName) -> Option<u32> {
    User::from_name(&user_name(&tenant.to_string())).ok().flatten().map(|user| user.uid.as_raw())
}

/// A tenant's name that does not fit in a user's is replaced by its hash.
fn user_name(tenant: &str) -> String {
    let plain = format!("rf-{tenant}");
    if plain.len() <= LONGEST_NAME && !plain.contains('.') {
        plain
    } else {
        format!("rf_{:016x}", stable_hash(tenant))
    }
}

impl Account {
    /// Finds the tenant's user, or makes it.
    pub fn of(tenant: &TenantName) -> anyhow::Result<Self> {
        let (name, description) =
            (user_name(&tenant.to_string()), format!("ringfence tenant {tenant}"));
        if User::from_name(&name)?.is_none() {
            let lines = [format!("g {GROUP} -"), format!("u {name} -:{GROUP} \"{description}\"")];
            run_tool(Command::new("systemd-sysusers").arg("--inline").args(lines))?;
        }
        let user =
            User::from_name(&name)?.with_context(|| format!("the user {name} was not made"))?;
        let is_its_own =
            user.gecos.as_bytes() == description.as_bytes() && is_tenants_group(user.gid.as_raw());
        ensure!(
            is_its_own && !user.uid.is_root(),
            "the user {name} is somebody else's; give the tenant another name"
        );
        let groups = getgrouplist(&CString::new(&*name)?, user.gid)?;
        Ok(Self { name, uid: user.uid.as_raw(), gid: user.gid.as_raw(), groups })
    }

    /// A thread becomes the user and asks, so that groups, ACLs and a file server all have their say.
    pub fn may(&self, path: &Path, access: Access) -> io::Result<bool> {
        let ask = || {
            let (uid, gid) =
                (rustix::fs::Uid::from_raw(self.uid), rustix::fs::Gid::from_raw(self.gid));
            set_thread_groups(&Vec::from_iter(
                self.groups.iter().map(|it| rustix::fs::Gid::from_raw(it.as_raw())),
            ))?;
            set_thread_res_gid(gid, gid, gid)?;
            set_thread_res_uid(uid, uid, uid)?;
            Ok(rustix::fs::access(path, access).is_ok())
        };
        thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, ask)?.join().unwrap_or(Ok(false))
        })
    }

    /// Becomes this user. Leaving root drops all capabilities.
    pub fn become_it(&self) -> anyhow::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        let changed = setgroups(&self.groups)
            .and_then(|()| setresgid(gid, gid, gid))
            .and_then(|()| setresuid(uid, uid, uid));
        changed.with_context(|| format!("cannot become {}", self.name))
    }
}

#[test]
fn every_tenant_has_a_name_that_a_user_can_have() {
    assert_eq!(user_name("web-1"), "rf-web-1");
    let hashed = ["a.b", "a.c", &"x".repeat(29)].map(user_name);
    assert!(
        hashed.iter().all(|name| name.starts_with("rf_") && name.len() == 19)
            && hashed[0] != hashed[1]
    );
}
