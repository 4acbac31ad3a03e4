//! A fake cloud-hypervisor, for tests. It takes that program's command line, answers its REST API,
//! writes its events, and is a vfio-user client. It has no vCPU: `vm.rs` acts out the guest.
//!
//! `FAKE_VERSION` sets the major version that it claims and behaves like.

mod vm;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, ensure};
use ringfence_policies::options;
use serde_json::{Map, Value, json};

use vm::Vmm;

type Flags = BTreeMap<String, Vec<String>>;

fn flags(version: u32) -> anyhow::Result<Flags> {
    let (mut flags, mut last) = (Flags::new(), String::new());
    for word in std::env::args().skip(1) {
        let mut value = Some(&*word);
        if word.starts_with('-') {
            let (flag, joined) =
                word.split_once('=').map_or((&*word, None), |it| (it.0, Some(it.1)));
            ensure!(
                version >= 53 || !flags.contains_key(flag),
                "{flag} cannot be used multiple times"
            );
            (last, value) = (flag.into(), joined);
        }
        flags.entry(last.clone()).or_default().extend(value.map(Into::into));
    }
    ensure!(
        version >= 53 || !flags.contains_key("--no-shutdown"),
        "unexpected argument --no-shutdown"
    );
    Ok(flags)
}

/// A value of a flag, as the API spells it.
fn object(text: &str) -> Value {
    let entry = |pair: options::Pair| {
        let value = pair.toggle().map(Value::from).or(pair.size().map(Value::from));
        (pair.key.into(), value.unwrap_or(pair.value.into()))
    };
    options::pairs(text).unwrap().into_iter().map(entry).collect::<Map<_, _>>().into()
}

fn config_of(flags: &Flags) -> Option<Value> {
    let all = |flag: &str| flags.get(flag).into_iter().flatten();
    let objects = |flag| all(flag).map(|text| object(text)).collect::<Value>();
    Some(json!({
        "payload": { "kernel": all("--kernel").next()?, "cmdline": all("--cmdline").next() },
        "memory": objects("--memory")[0],
        "serial": { "mode": if all("--serial").any(|mode| mode == "tty") { "Tty" } else { "Null" } },
        "disks": objects("--disk"),
        "user_devices": objects("--user-device"),
    }))
}

/// Answers one request. ringfence opens a connection for each.
fn answer(vmm: &mut Vmm, mut client: UnixStream) -> anyhow::Result<()> {
    let (mut reader, mut head) = (BufReader::new(&client), String::new());
    while reader.read_line(&mut head)? > 2 {}
    let action = head.split(' ').nth(1).and_then(|path| path.strip_prefix("/api/v1/"));
    let lower = head.to_lowercase();
    let length = lower.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let body = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    let (code, body) = match vmm.act(action.context("no route")?, body) {
        Ok(Value::Null) => (204, String::new()),
        Ok(body) => (200, body.to_string()),
        Err(error) => (500, json!([error.to_string()]).to_string()),
    };
    Ok(write!(client, "HTTP/1.1 {code} \r\nContent-Length: {}\r\n\r\n{body}", body.len())?)
}

fn main() -> anyhow::Result<()> {
    let version = std::env::var("FAKE_VERSION").map_or(Ok(53), |text| text.parse())?;
    let flags = flags(version)?;
    if flags.contains_key("--version") {
        println!("cloud-hypervisor v{version}.0");
        return Ok(());
    }
    let listener = UnixListener::bind(&flags["--api-socket"][0])?;
    let monitor = object(&flags["--event-monitor"][0])["path"].take();
    let monitor = File::options().write(true).open(monitor.as_str().context("no monitor")?)?;
    let mut vmm = Vmm::new(monitor, version, flags.contains_key("--no-shutdown"));
    if let Some(config) = config_of(&flags) {
        vmm.act("vm.create", config)?;
        vmm.act("vm.boot", Value::Null)?;
    }
    while !vmm.has_ended {
        // A client that has gone is no reason to end.
        let _ = answer(&mut vmm, listener.accept()?.0);
    }
    Ok(())
}
