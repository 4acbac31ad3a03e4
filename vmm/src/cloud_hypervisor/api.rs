//! cloud-hypervisor's REST API, with VFIO devices turned into protected ones.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::cgroup::Follower;
use super::disks::check_pmem_is_free;
use super::http::{Request, Response};
use super::landlock::Rules;
use super::resizing;
use super::snapshot::{self, StandIn};
use super::upstream::{ROOT, Upstream};
use super::vm_config::{self, Shape, items};
use super::vm_files::VmFiles;
use crate::export::{Exports, Locator, Offer, Shared};
use crate::flags::Assignment;
use crate::life::Life;
use crate::policy_choice::PolicyChoice;

/// cloud-hypervisor's own, in the tenant's folder.
pub const SOCKET: &str = "vmm.sock";
const CHANGE_FILES: [&str; 5] =
    ["vm.create", "vm.restore", "vm.add-disk", "vm.remove-device", "vm.delete"];
const CUT_OFF: [&str; 3] = ["vm.shutdown", "vm.delete", "vmm.shutdown"];

pub struct Api {
    folder: PathBuf,
    pub upstream: Upstream,
    pub files: VmFiles,
    pub life: Arc<Life>,
    policies: Mutex<PolicyChoice>,
    assignment: Assignment,
    locator: Option<Locator>,
    /// Until the VM boots.
    pub follower: Mutex<Option<Follower>>,
    landlock: Option<Rules>,
    /// How often a client has ended the guest, until the event of that has come.
    cuts: AtomicU32,
    /// Held for a whole request, as cloud-hypervisor too serves one at a time.
    exports: Mutex<Exports>,
    /// That of `exports`, for status, which must not wait for a request.
    shared: ArcSwap<Shared>,
}

fn json_object(request: &Request) -> anyhow::Result<Value> {
    let body: Value = serde_json::from_slice(&request.body).context("the body is not JSON")?;
    ensure!(body.is_object(), "the body is not a JSON object");
    Ok(body)
}

/// The name after the API's root, in a target that may be a whole URL.
fn action(target: &str) -> &str {
    let path =
        target.strip_prefix("http://").map_or(target, |url| url.trim_start_matches(|c| c != '/'));
    path.strip_prefix(ROOT).unwrap_or_default()
}

impl Api {
    pub fn new(
        folder: &Path,
        exports: Exports,
        files: VmFiles,
        policies: PolicyChoice,
        landlock: Option<Rules>,
        locator: Option<Locator>,
        life: Arc<Life>,
    ) -> Self {
        Self {
            folder: folder.into(),
            upstream: Upstream::new(folder.join(SOCKET)),
            files,
            life,
            policies: policies.into(),
            assignment: exports.assignment,
            locator,
            follower: None.into(),
            landlock,
            cuts: 0.into(),
            shared: exports.shared.clone().into(),
            exports: Mutex::new(exports),
        }
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.load_full()
    }

    /// Lets the last response and the last of the logs out, and gives the devices back.
    pub fn finish(&self) {
        self.files.keep_only(&Value::Null);
        if let Some(mut exports) = self.exports.try_lock_for(Duration::from_secs(1)) {
            exports.clear();
        }
    }

    /// For an end of the guest: whether a client has caused it.
    pub fn take_cut(&self) -> bool {
        self.cuts.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |it| it.checked_sub(1)).is_ok()
    }

    pub fn answer<T>(&self, request: Request, respond: impl FnOnce(&Response) -> T) -> T {
        let mut exports = self.exports.lock();
        let changes_files = CHANGE_FILES.contains(&action(&request.target));
        let is_a_cut = CUT_OFF.contains(&action(&request.target)) && self.upstream.has_guest();
        self.cuts.fetch_add(is_a_cut.into(), Ordering::SeqCst);
        let response = self.route(&mut exports, request).unwrap_or_else(|error| {
            // Fleet engines often hide the body of an error.
            log::warn!("refused an API request: {error:#}");
            Response::error(400, &error)
        });
        if is_a_cut && !response.is_success() {
            self.take_cut();
        }
        self.shared.store(exports.shared.clone());
        if let Some(Ok(info)) = changes_files.then(|| self.upstream.info()) {
            self.files.keep_only(&info["config"]);
        }
        respond(&response)
    }

    fn route(&self, exports: &mut Exports, mut request: Request) -> anyhow::Result<Response> {
        let action = action(&request.target).to_owned();
        // cloud-hypervisor gets the name that we judged, however the client spelt the rest.
        request.target = format!("{ROOT}{action}");
        if action == "vm.boot" || action == "vm.restore" {
            self.follower.lock().take().into_iter().for_each(Follower::follow);
        }
        match (request.method.as_str(), action.as_str()) {
            ("GET", "vm.info") => self.info(exports, &request),
            ("PUT", "vm.create") => self.create(exports, &request),
            ("PUT", "vm.add-device") => self.add_device(exports, &request),
            ("PUT", "vm.remove-device") => self.remove_device(exports, &request),
            ("PUT", "vm.restore") => self.restore(request),
            ("PUT", "vm.receive-migration") => {
                bail!("{action} cannot work: the VM could bring devices that are not protected")
            }
            ("PUT", "vm.snapshot" | "vm.send-migration") if !exports.is_empty() => {
                bail!(
                    "{action} cannot work: an assigned device's and the IOMMU's state cannot be saved"
                )
            }
            ("PUT", "vm.send-migration") if self.files.has_logs() => {
                bail!(
                    "{action} cannot work: a console's file stays with this tenant; give that console another mode"
                )
            }
            ("PUT", "vm.snapshot") if self.files.has_logs() => {
                let response = self.upstream.forward(&request)?;
                if response.is_success() {
                    snapshot::name_logs(&json_object(&request)?["destination_url"], &self.files)?;
                }
                Ok(response)
            }
            ("PUT", "vm.resume") if !self.files.full_disks().is_empty() => {
                bail!(
                    "the guest waits until the file system of {:?} has room",
                    self.files.full_disks()
                )
            }
            ("PUT", "vm.resume") if self.life.is_paused_by_operator() => {
                bail!("`ringfence pause` has paused the guest; use `ringfence resume`")
            }
            ("PUT", "vm.reboot") => {
                self.life.ask_for_reboot();
                self.upstream.forward(&request)
            }
            ("PUT", "vm.resize") if !exports.is_empty() => {
                resizing::resize(json_object(&request)?, exports, &self.upstream)
            }
            ("PUT", "vm.delete") => self.upstream.forward(&request).inspect(|response| {
                if response.is_success() {
                    exports.clear();
                }
            }),
            ("PUT", _) if action.starts_with("vm.add-") => {
                let mut body = json_object(&request)?;
                if action == "vm.add-vdpa" {
                    vm_config::check_vdpa(&body)?;
                }
                Shape::of_addition(&action, &body).guard_memory(&exports.shared.iommu);
                if action == "vm.add-pmem" {
                    check_pmem_is_free(&body)?;
                }
                if action == "vm.add-disk" {
                    self.files.adopt_disk(&mut body)?;
                }
                vm_config::remove_own_iommu(&mut body);
                self.upstream.forward(&Request { body: body.to_string().into(), ..request })
            }
            _ => self.upstream.forward(&request),
        }
    }

    /// A VM's queues are fixed with its first device. An operator's switch outlasts what came before.
    fn fresh_exports(&self, shape: &Shape) -> anyhow::Result<Exports> {
        let (mut policies, iommu) = (self.policies.lock(), self.shared().iommu.clone());
        if iommu.status().host.switches > 0 {
            policies.insist_on(iommu.policy());
        }
        let terms = policies.for_tenant(&shape.words)?;
        shape.sizing.balloon.map_or(Ok(()), |it| it.check(shape.memory_bytes, &terms.policy))?;
        let fresh = Exports::new(
            &self.folder,
            terms,
            shape.sizing,
            self.assignment,
            self.locator.clone(),
            &self.life,
        )?;
        shape.guard_memory(&fresh.shared.iommu);
        Ok(fresh)
    }

    fn create(&self, exports: &mut Exports, request: &Request) -> anyhow::Result<Response> {
        ensure!(exports.is_empty(), "a VM is already created; delete it first");
        let mut vm = json_object(request)?;
        let devices = vm["devices"].take();
        ensure!(devices.is_null() || devices.is_array(), "devices must be a list");
        let flags =
            items(&devices).iter().map(vm_config::device_flag).collect::<Result<Vec<_>, _>>()?;
        items(&vm["vdpa"]).iter().try_for_each(vm_config::check_vdpa)?;
        vm_config::remove_own_iommu(&mut vm);
        vm_config::share_memory(&mut vm);
        vm["pvpanic"] = json!(true);
        self.landlock.iter().for_each(|rules| rules.add_to(&mut vm));

        self.files.adopt(&mut vm)?;

        let shape = resizing::take_balloon(&mut vm)?;
        let mut fresh = self.fresh_exports(&shape)?;
        if !flags.is_empty() || shape.sizing.balloon.is_some() {
            shape.check_takes_devices()?;
            let offers = fresh.add(&flags, &shape.used_slots, shape.memory_bytes)?;
            let ours = offers.iter().map(vm_config::user_device);
            vm["user_devices"] = ours.chain(items(&vm["user_devices"]).to_vec()).collect();
        }
        let response = self.upstream.call("PUT", "vm.create", Some(vm));
        match &response {
            Ok(response) if response.is_success() => *exports = fresh,
            _ => fresh.clear(),
        }
        response
    }

    /// cloud-hypervisor gets the configuration that was checked, and no other.
    fn restore(&self, request: Request) -> anyhow::Result<Response> {
        let mut body = json_object(&request)?;
        let mut vm = snapshot::read_config(&body["source_url"])?;
        ensure!(
            vm.is_object() && items(&vm["devices"]).is_empty(),
            "that snapshot has assigned devices, which would not be protected"
        );
        self.files.adopt(&mut vm)?;
        let _links = StandIn::new(&body["source_url"], &vm, &self.folder)?;
        body["source_url"] = format!("file://{}", self.folder.display()).into();
        self.upstream.forward(&Request { body: body.to_string().into(), ..request })
    }

    fn add_device(&self, exports: &mut Exports, request: &Request) -> anyhow::Result<Response> {
        ensure!(request.files.is_empty(), "a protected device is given by path, not by descriptor");
        let flag = vm_config::device_flag(&json_object(request)?)?;
        let mut response = self.upstream.call("GET", "vm.info", None)?;
        if !response.is_success() {
            return Ok(response);
        }
        let info: Value = serde_json::from_slice(&response.body)?;
        let (shape, used_slots) = (Shape::of(&info["config"]), vm_config::slots_in(&info));
        shape.check_takes_devices()?;
        let present = vm_config::slots_by_id(&info);
        let is_still_there = |offer: &Offer| {
            offer
                .named_slot()
                .map_or(present.contains_key(&offer.id), |slot| used_slots.contains(&slot))
        };
        exports.reap(is_still_there);
        if exports.is_empty() {
            *exports = self.fresh_exports(&shape)?;
        }

        let offers = exports.add(&[flag], &used_slots, shape.memory_bytes)?;
        for (index, offer) in offers.iter().enumerate() {
            let added = self.upstream.call(
                "PUT",
                "vm.add-user-device",
                Some(vm_config::user_device(offer)),
            );
            if !added.as_ref().is_ok_and(Response::is_success) {
                offers[index..].iter().for_each(|refused| exports.take_back(refused));
                exports.reap(is_still_there);
                return added;
            }
            response = added?;
        }
        exports.shared.find_devices();
        Ok(response)
    }

    fn remove_device(&self, exports: &mut Exports, request: &Request) -> anyhow::Result<Response> {
        let body = json_object(request)?;
        let id = body["id"].as_str().unwrap_or_default();
        let is_iommu = exports.find(id).is_some_and(|offer| offer.device.is_none());
        ensure!(!is_iommu, "{id} is the IOMMU, which stays for as long as the VM does");
        let response = self.upstream.forward(request)?;
        if response.is_success() {
            exports.retire(id);
        }
        Ok(response)
    }

    /// Shows the devices and the logs as the client gave them.
    fn info(&self, exports: &Exports, request: &Request) -> anyhow::Result<Response> {
        let response = self.upstream.forward(request)?;
        if !response.is_success() {
            return Ok(response);
        }
        let mut info: Value = serde_json::from_slice(&response.body)?;
        let config = info.get_mut("config").context("vm.info has no config")?;
        self.files.name_logs(config);
        if exports.is_empty() {
            return Ok(Response { body: info.to_string().into(), ..response });
        }
        let offer = |device: &Value| exports.find(device["id"].as_str()?);
        let describe = |offer: &Offer| {
            let (id, slot, path) =
                (&offer.id, offer.named_slot(), offer.device.as_ref()?.to_string_lossy());
            Some(json!({ "path": path, "id": id, "pci_segment": 0, "pci_device_id": slot }))
        };
        let all = config["user_devices"].take();
        config["devices"] = items(&all).iter().filter_map(offer).filter_map(describe).collect();
        config["user_devices"] =
            items(&all).iter().filter(|it| offer(it).is_none()).cloned().collect();
        resizing::show_balloon(&mut info, &exports.shared.iommu);
        Ok(Response { body: info.to_string().into(), ..response })
    }
}

#[test]
fn an_action_is_found_in_a_path_and_in_a_url() {
    assert_eq!(action("/api/v1/vm.create"), "vm.create");
    assert_eq!(action("http://localhost/api/v1/vm.add-device"), "vm.add-device");
    assert_eq!(action("/elsewhere/api/v1/vm.create"), "");
}
