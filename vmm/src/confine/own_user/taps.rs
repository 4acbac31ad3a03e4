//! The taps of `--net`. A tenant's user can neither make one nor give it an address, so root does both.

use std::path::Path;
use std::process::Command;

use anyhow::Context;

use super::run_tool;
use crate::config::KeyValues;

fn ip(words: &[&str]) -> anyhow::Result<()> {
    run_tool(Command::new("ip").args(words)).map(drop)
}

/// Returns the name of the tap that cloud-hypervisor will open, if it opens one.
pub fn name_of(net: &KeyValues) -> anyhow::Result<Option<&str>> {
    if net.has("fd") || net.is_on("vhost_user") {
        return Ok(None);
    }
    let name = net.text("tap").filter(|name| !name.is_empty() && !name.contains(['%', '/']));
    name.map(Some).context("a tenant with a user of its own cannot make a tap; name one with tap=")
}

/// Makes a tap that only this user can open. One that exists stays as its maker has left it.
pub fn make(net: &KeyValues, user: u32) -> anyhow::Result<()> {
    let is_missing = |name: &&str| !Path::new("/sys/class/net").join(name).exists();
    let Some(name) = name_of(net)?.filter(is_missing) else { return Ok(()) };
    // cloud-hypervisor counts each direction as a queue.
    let has_many = net.text("num_queues").and_then(|it| it.parse::<u32>().ok()) > Some(2);
    let add = ["tuntap", "add", "dev", name, "mode", "tap", "vnet_hdr", "user", &user.to_string()];
    ip(&[&add[..], if has_many { &["multi_queue"] } else { &[] }].concat())?;
    let set_up = || {
        if let Some((address, mask)) = net.text("ip").zip(net.text("mask")) {
            ip(&["address", "add", "local", &format!("{address}/{mask}"), "dev", name])?;
        }
        for (key, word) in [("host_mac", "address"), ("mtu", "mtu")] {
            net.text(key).map_or(Ok(()), |value| ip(&["link", "set", "dev", name, word, value]))?;
        }
        ip(&["link", "set", "dev", name, "up"])
    };
    // The next launch would take a half-made tap for a finished one.
    set_up().inspect_err(|_| _ = ip(&["link", "delete", "dev", name]))
}
