//! The API's calls that save, restore and migrate a VM. One with ringfence's functions goes in ringfence's
//! own format, because its guest has to park. Any other goes in cloud-hypervisor's.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::api::Api;
use super::http::Response;
use super::migration::{self, Layout};
use super::receiver::Receiver;
use super::{adapting, arrival, freezer, snapshot};
use crate::config::Author;
use crate::config::vm_json::items;
use crate::engines::vfio_user::Offers;
use crate::process::{Socket, descriptors};
use crate::tenant::Tenant;
use crate::tenant::moving::{self, Wish};
use crate::tenant::power::comes_true;
use crate::tenant::snapshot::stream::{MAGIC, Writer};
use crate::tenant::snapshot::{Caller, GUEST_FILE, Link, Saved, save_paused};

const PATIENCE: Duration = Duration::from_secs(20);
const GLANCE: Duration = Duration::from_millis(5);

fn socket_in(url: &Value) -> anyhow::Result<&Path> {
    let path = url.as_str().and_then(|url| url.strip_prefix("unix:")).map(Path::new);
    path.context("give a URL that starts with unix:, because a tenant has no network; ssh can forward such a socket")
}

/// Only ringfence's own mapping of the RAM, and not the devices, would wait for a page that comes late.
fn refuse_late_pages(mode: &Value) -> anyhow::Result<()> {
    let mode = mode.as_str().unwrap_or_default().to_lowercase();
    ensure!(
        !["postcopy", "ondemand"].contains(&&*mode),
        "{mode} cannot work with a protected device; leave that mode out"
    );
    Ok(())
}

/// A private file that appears whole or not at all.
fn write_whole<T>(
    path: &Path,
    write: impl FnOnce(&File) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let draft = path.with_extension("partial");
    let store = || {
        ensure!(!path.exists(), "it exists already");
        // A tenant that was killed has left it.
        let _ = fs::remove_file(&draft);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        let value = write(&file)?;
        file.sync_data().and_then(|()| fs::rename(&draft, path))?;
        File::open(crate::confine::sandbox::folder_of(path))?.sync_data()?;
        Ok(value)
    };
    store()
        .inspect_err(|_| _ = fs::remove_file(&draft))
        .with_context(|| format!("cannot make {}", path.display()))
}

/// The client has paused the VM. A guest parks only while it runs, so it runs once more for that.
pub fn save(api: &Api, tenant: &Tenant, body: &Value) -> anyhow::Result<Response> {
    let folder = snapshot::folder_in(&body["destination_url"])?;
    ensure!(
        api.upstream.is("Paused") && !api.life.holds_guest(),
        "pause the VM with vm.pause first"
    );
    ensure!(!folder.join(snapshot::CONFIG).exists(), "{} has a snapshot already", folder.display());
    tenant.engine.iommu().check_can_park()?;
    let write = |file: &File| {
        api.upstream.carry_out("vm.resume")?;
        comes_true(PATIENCE, || !api.life.is_still());
        let saved = save_paused(tenant, &mut Writer::new(BufWriter::new(file)));
        api.upstream.is("Running").then(|| api.upstream.carry_out("vm.pause")).transpose()?;
        saved
    };
    let manifest = write_whole(&folder.join(GUEST_FILE), write)?;
    let config = write_whole(&folder.join(snapshot::CONFIG), |file| {
        Ok(serde_json::to_writer(file, &manifest.clients_vm)?)
    });
    config.inspect_err(|_| _ = fs::remove_file(folder.join(GUEST_FILE))).map(|()| Response::done())
}

/// Unlike cloud-hypervisor, this answers only at the end, so that the client learns of a refusal.
pub fn send(tenant: &Arc<Tenant>, body: &Value, answer: impl FnOnce(anyhow::Result<Response>)) {
    let checked =
        refuse_late_pages(&body["memory_mode"]).and_then(|()| socket_in(&body["destination_url"]));
    let path = match checked {
        Ok(path) => path,
        Err(error) => return answer(Err(error)),
    };
    let connect =
        || UnixStream::connect(path).with_context(|| format!("cannot reach {}", path.display()));
    moving::send_for_client(tenant, connect, body["local"] == true, &Wish::default(), |result| {
        answer(result.map(|_| Response::done()).map_err(|error| anyhow::anyhow!("{error:#}")))
    });
}

/// Gives each device of the VM the path of the one in its place in `devices`.
fn replace_devices(vm: &mut Value, devices: &Value) -> anyhow::Result<()> {
    let saved =
        vm.get_mut("devices").and_then(Value::as_array_mut).map_or(&mut [][..], Vec::as_mut_slice);
    ensure!(
        devices.is_null() || items(devices).len() == saved.len(),
        "give one of devices for each of the VM's {}",
        saved.len()
    );
    for (saved, new) in saved.iter_mut().filter_map(Value::as_object_mut).zip(items(devices)) {
        saved.insert("path".into(), new["path"].clone());
    }
    Ok(())
}

/// `vm` is the guest's VM as a client would create it.
fn take_in(
    api: &Api,
    offers: &mut Offers,
    mut saved: Saved,
    mut vm: Value,
    runs: bool,
) -> anyhow::Result<Response> {
    ensure!(
        offers.is_empty() && !api.upstream.has_guest(),
        "a VM is already created; delete it first"
    );
    let mut layout = adapting::layout_of(&saved)?;
    adapting::move_paths(&mut vm, &layout.folder, &api.folder);
    // The rules of another host name folders that this one lacks.
    let rules = vm.get_mut("landlock_rules").and_then(Value::as_array_mut);
    rules.into_iter().for_each(|all| {
        all.retain(|it| it["path"].as_str().is_some_and(|it| Path::new(it).exists()))
    });
    let mut spec = api.spec_of(&vm, Author::ApiClient)?;
    freezer::check(&spec).and_then(|()| saved.prepare(&mut spec))?;
    let checked = spec.check()?;
    saved.check_machine(&checked)?;
    (*offers, layout.vm_config) = api.prepare_vm(&checked, vm, Some(&mut saved))?;
    api.publish(offers);
    let taken = api.tenant().and_then(|tenant| {
        saved.check_devices(&offers.shared.iommu).and_then(|()| saved.check_disks(&checked))?;
        arrival::take_in(
            api,
            &mut Receiver::connect(&api.upstream, &api.folder)?,
            &tenant,
            saved,
            &layout,
            runs,
        )
    });
    taken.inspect_err(|_| offers.clear()).map(|()| Response::done())
}

fn clients_vm(saved: &Saved) -> anyhow::Result<Value> {
    saved
        .manifest
        .clients_vm
        .clone()
        .context("its tenant had no API socket; give it to `ringfence run`")
}

/// Whether a `vm.restore` names a snapshot in ringfence's format.
pub fn is_ours(body: &Value) -> bool {
    snapshot::folder_in(&body["source_url"]).is_ok_and(|folder| folder.join(GUEST_FILE).exists())
}

/// As for cloud-hypervisor, the client may have changed the paths in the snapshot's configuration.
pub fn restore(api: &Api, offers: &mut Offers, body: &Value) -> anyhow::Result<Response> {
    refuse_late_pages(&body["memory_restore_mode"])?;
    let saved = Saved::open(snapshot::folder_in(&body["source_url"])?)?;
    let mut vm = clients_vm(&saved).and_then(|_| snapshot::read_config(&body["source_url"]))?;
    replace_devices(&mut vm, &body["devices"])?;
    take_in(api, offers, saved, vm, body["resume"] == true)
}

/// Checks the configuration in a stream of cloud-hypervisor's own, and passes the rest on as it is.
fn relay(
    api: &Api,
    mut link: Link,
    mut head: [u8; migration::HEAD_SIZE],
) -> anyhow::Result<Response> {
    let mut receiver = Receiver::connect(&api.upstream, &api.folder)?;
    loop {
        let (command, length) = migration::split_head(head);
        let is_expected =
            [migration::START, migration::MEMORY_FILE, migration::CONFIG].contains(&command);
        ensure!(
            is_expected && length < 1 << 24,
            "it is no migration of ringfence or of cloud-hypervisor"
        );
        let mut body = migration::read_body(&mut link, length)?;
        if command == migration::CONFIG {
            let mut layout: Layout = serde_json::from_slice(&body)?;
            api.adopt_foreign(&mut layout.vm_config, true)?;
            body = serde_json::to_vec(&layout)?;
            head = migration::head(command, body.len());
        }
        receiver.peer.write_all(&head)?;
        let sent = descriptors::send(&receiver.peer, &body, &link.take_files())?;
        receiver.peer.write_all(&body[sent..])?;
        if command == migration::CONFIG {
            break;
        }
        receiver.peer.read_exact(&mut head).and_then(|()| link.write_all(&head))?;
        link.read_exact(&mut head)?;
    }
    // cloud-hypervisor's answer says how it went.
    thread::scope(|scope| {
        let (mut back, peer) = (link.clone(), &receiver.peer);
        thread::Builder::new().spawn_scoped(scope, move || {
            io::copy(&mut { peer }, &mut back).map(|_| back.stop_sending())
        })?;
        let _ = io::copy(&mut link, &mut { peer });
        peer.shutdown(std::net::Shutdown::Write)
    })?;
    receiver.answer()
}

pub fn receive(api: &Api, offers: &mut Offers, body: &Value) -> anyhow::Result<Response> {
    refuse_late_pages(&body["memory_mode"])?;
    ensure!(
        offers.is_empty() && !api.upstream.has_guest(),
        "a VM is already created; delete it first"
    );
    let (path, is_wanted) =
        (PathBuf::from(socket_in(&body["receiver_url"])?), api.tenant()?.is_not_stopping());
    let socket = Socket::bind(path.clone())
        .with_context(|| format!("cannot listen on {}", path.display()))?;
    socket.listener.set_nonblocking(true)?;
    let connection = loop {
        match socket.listener.accept() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && is_wanted() => {
                thread::sleep(GLANCE)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                bail!("the tenant is stopping")
            }
            accepted => break accepted?.0,
        }
    };
    drop(socket);
    let (caller, mut head) = (Caller::new(connection)?, [0; migration::HEAD_SIZE]);
    caller.link.wait_only_while(is_wanted);
    caller.link.clone().read_exact(&mut head).context("the source has sent nothing")?;
    if !head.starts_with(&MAGIC) {
        return relay(api, caller.link, head);
    }
    let mut take = || {
        let mut saved = Saved::receive(&caller, head.into())?;
        let mut vm = clients_vm(&saved)?;
        saved.take_handover().and_then(|_| replace_devices(&mut vm, &body["devices"]))?;
        take_in(api, offers, saved, vm, true)
    };
    take().inspect_err(|error| caller.refuse(error))
}
