//! cloud-hypervisor's REST API, with VFIO devices turned into protected ones.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::binary::Version;
use super::cgroup::Follower;
use super::http::{Request, Response};
use super::landlock::Rules;
use super::migration::Layout;
use super::monitor::Happening;
use super::snapshot::{self, StandIn};
use super::upstream::{ROOT, Upstream};
use super::vm_files::VmFiles;
use super::{VMM_SOCKET, adapting, moving_calls, plugging, vm_config};
use crate::config::vm_json::{self, items};
use crate::config::{Author, Checked, Shape, TenantSpec};
use crate::engines::vfio_user::{Offer, Offers, Shared};
use crate::tenant::Tenant;
use crate::tenant::life::Life;
use crate::tenant::power::comes_true;
use crate::tenant::resizing::{self, VmResize};
use crate::tenant::snapshot::Saved;

const CHANGE_FILES: [&str; 6] = [
    "vm.create",
    "vm.restore",
    "vm.receive-migration",
    "vm.add-disk",
    "vm.remove-device",
    "vm.delete",
];
const PARK: [&str; 2] = ["vm.snapshot", "vm.send-migration"];
const EVENT_PATIENCE: Duration = Duration::from_secs(2);
const CUT_OFF: [&str; 3] = ["vm.shutdown", "vm.delete", "vmm.shutdown"];

pub struct Api {
    pub folder: PathBuf,
    pub upstream: Upstream,
    pub files: VmFiles,
    pub life: Arc<Life>,
    /// The tenant as it was launched. Each VM of a client has its policy and its limits.
    pub launched: Mutex<TenantSpec>,
    pub version: &'static dyn Version,
    /// Set when the tenant has been made.
    pub tenant: OnceLock<Weak<Tenant>>,
    /// Whether a freezer has the VM, which nothing else pauses or resumes then.
    pub is_freezing: AtomicBool,
    /// Whether the VM has begun a migration that has failed, which cloud-hypervisor never forgets.
    pub has_begun_a_migration: AtomicBool,
    /// Whether cloud-hypervisor is confined although its present VM does not say so.
    pub has_landlock: AtomicBool,
    /// The events of one VM taking the place of another, which mean nothing for the guest.
    expected: Mutex<Vec<Happening>>,
    /// The helper that follows cloud-hypervisor's cgroup, until the VM boots.
    pub follower: Mutex<Option<Follower>>,
    landlock: Option<Rules>,
    /// How often a client has ended the guest, until the event of that has come.
    cuts: AtomicU32,
    /// Held for a whole request, as cloud-hypervisor too serves one at a time.
    offers: Mutex<Offers>,
    /// A copy of what `offers` shares, for status, which must not wait for a request.
    shared: ArcSwap<Shared>,
}

fn json_object(request: &Request) -> anyhow::Result<Value> {
    let body: Value = serde_json::from_slice(&request.body).context("the body is not JSON")?;
    ensure!(body.is_object(), "the body is not a JSON object");
    Ok(body)
}

fn or_refusal(result: anyhow::Result<Response>) -> Response {
    result.unwrap_or_else(|error| {
        // Fleet engines often hide the body of an error.
        log::warn!("refused an API request: {error:#}");
        Response::error(400, &error)
    })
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
        launched: TenantSpec,
        offers: Offers,
        files: VmFiles,
        landlock: Option<Rules>,
        version: &'static dyn Version,
        life: Arc<Life>,
    ) -> Arc<Self> {
        Arc::new(Self {
            folder: folder.into(),
            upstream: Upstream::new(folder.join(VMM_SOCKET)),
            files,
            life,
            launched: launched.into(),
            version,
            tenant: OnceLock::new(),
            is_freezing: false.into(),
            has_begun_a_migration: false.into(),
            has_landlock: false.into(),
            expected: Mutex::default(),
            follower: None.into(),
            landlock,
            cuts: 0.into(),
            shared: offers.shared.clone().into(),
            offers: Mutex::new(offers),
        })
    }

    pub fn shared(&self) -> Arc<Shared> {
        self.shared.load_full()
    }

    pub fn tenant(&self) -> anyhow::Result<Arc<Tenant>> {
        self.tenant.get().and_then(Weak::upgrade).context("the tenant has ended")
    }

    /// Makes status show these functions.
    pub fn publish(&self, offers: &Offers) {
        self.shared.store(offers.shared.clone());
    }

    pub fn expect(&self, happening: Happening) {
        self.expected.lock().push(happening);
    }

    pub fn take_expected(&self, happening: &Happening) -> bool {
        let mut expected = self.expected.lock();
        expected.iter().position(|it| it == happening).map(|place| expected.remove(place)).is_some()
    }

    /// One that never comes must not hide a later event of its kind.
    pub fn await_expected(&self) {
        comes_true(EVENT_PATIENCE, || self.expected.lock().is_empty());
        self.expected.lock().clear();
    }

    /// Adds what cloud-hypervisor's own description lacks.
    pub fn complete(&self, mut layout: Layout) -> Layout {
        if self.has_landlock.load(Ordering::SeqCst) {
            layout.vm_config["landlock_enable"] = true.into();
        }
        Layout { folder: self.folder.to_string_lossy().into(), ..layout }
    }

    /// The VM as `vm.info` shows it.
    pub fn clients_vm(&self) -> anyhow::Result<Value> {
        let request = Request {
            method: "GET".into(),
            target: format!("{ROOT}vm.info"),
            ..Default::default()
        };
        let mut info: Value =
            serde_json::from_slice(&self.info(&self.offers.lock(), &request)?.body)?;
        let mut vm = info.get_mut("config").context("it has no VM")?.take();
        if self.has_landlock.load(Ordering::SeqCst) {
            vm["landlock_enable"] = true.into();
        }
        Ok(vm)
    }

    /// Lets the last response and the last of the logs out, and gives the devices back.
    pub fn finish(&self) {
        self.files.finish();
        if let Some(mut offers) = self.offers.try_lock_for(Duration::from_secs(1)) {
            offers.clear();
        }
    }

    /// Returns whether a client has caused the end of the guest that has just been reported.
    pub fn take_cut(&self) -> bool {
        self.cuts.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |it| it.checked_sub(1)).is_ok()
    }

    /// Does work for the control socket, between two of the clients' requests.
    pub fn with_offers<T>(&self, work: impl FnOnce(&mut Offers) -> T) -> T {
        let mut offers = self.offers.lock();
        let result = work(&mut offers);
        self.publish(&offers);
        result
    }

    pub fn answer(&self, request: Request, respond: impl FnOnce(&Response)) {
        let mut offers = self.offers.lock();
        if request.method == "PUT" && PARK.contains(&action(&request.target)) && !offers.is_empty()
        {
            // These use the functions themselves, and others may ask about the VM while it migrates.
            drop(offers);
            return self.park_for(&request, |result| respond(&or_refusal(result)));
        }
        let changes_files = CHANGE_FILES.contains(&action(&request.target));
        let is_a_cut = CUT_OFF.contains(&action(&request.target)) && self.upstream.has_guest();
        self.cuts.fetch_add(is_a_cut.into(), Ordering::SeqCst);
        let response = or_refusal(self.route(&mut offers, request));
        if is_a_cut && !response.is_success() {
            self.take_cut();
        }
        self.publish(&offers);
        if let Some(Ok(info)) = changes_files.then(|| self.upstream.info()) {
            self.files.keep_only(&info["config"]);
        }
        respond(&response)
    }

    fn park_for(&self, request: &Request, answer: impl FnOnce(anyhow::Result<Response>)) {
        match (
            self.tenant().and_then(|tenant| Ok((tenant, json_object(request)?))),
            action(&request.target),
        ) {
            (Err(error), _) => answer(Err(error)),
            (Ok((tenant, body)), "vm.snapshot") => answer(moving_calls::save(self, &tenant, &body)),
            (Ok((tenant, body)), _) => moving_calls::send(&tenant, &body, answer),
        }
    }

    fn route(&self, offers: &mut Offers, mut request: Request) -> anyhow::Result<Response> {
        let action = action(&request.target).to_owned();
        // cloud-hypervisor gets the name that we judged, however the client spelt the rest.
        request.target = format!("{ROOT}{action}");
        if ["vm.boot", "vm.restore", "vm.receive-migration"].contains(&&*action) {
            self.follower.lock().take().into_iter().for_each(Follower::follow);
        }
        match (request.method.as_str(), action.as_str()) {
            ("GET", "vm.info") => self.info(offers, &request),
            ("PUT", "vm.create") => self.create(offers, &request),
            ("PUT", "vm.add-device") => {
                ensure!(
                    request.files.is_empty(),
                    "a protected device is given by path, not by descriptor"
                );
                plugging::add(self, offers, vm_json::device(&json_object(&request)?)?)
            }
            ("PUT", "vm.remove-device") => plugging::remove(
                self,
                offers,
                json_object(&request)?["id"].as_str().unwrap_or_default(),
            ),
            ("PUT", "vm.restore") if moving_calls::is_ours(&json_object(&request)?) => {
                moving_calls::restore(self, offers, &json_object(&request)?)
            }
            ("PUT", "vm.restore") => self.restore(request),
            ("PUT", "vm.receive-migration") => {
                moving_calls::receive(self, offers, &json_object(&request)?)
            }
            ("PUT", "vm.resume") if self.life.is_saving() => {
                bail!("a snapshot or a move holds the guest")
            }
            ("PUT", "vm.send-migration") if self.files.has_logs() => {
                bail!(
                    "{action} cannot work: a console's file, or a virtio console on tty, stays with this tenant; give that console another mode, such as off"
                )
            }
            ("PUT", "vm.snapshot") if self.files.has_logs() || self.files.has_serial_port() => {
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
            ("PUT", "vm.resize") if !offers.is_empty() => self.resize(offers, &request),
            ("PUT", "vm.delete") => self.upstream.forward(&request).inspect(|response| {
                if response.is_success() {
                    offers.clear();
                }
            }),
            ("PUT", _) if action.starts_with("vm.add-") => self.add_other(offers, &action, request),
            _ => self.upstream.forward(&request),
        }
    }

    /// The tenant with this VM. A policy that the operator has switched to outlasts the earlier VM.
    pub fn spec_of(&self, vm: &Value, author: Author) -> anyhow::Result<TenantSpec> {
        let (mut launched, iommu) = (self.launched.lock(), self.shared().iommu.clone());
        if iommu.status().host.switches > 0 {
            launched.policy = Some(iommu.policy());
        }
        launched.with_vm(vm, author)
    }

    /// A VM's request queues are fixed with its first device, so each VM gets an IOMMU of its own.
    pub fn fresh_offers(&self, checked: &Checked) -> anyhow::Result<Offers> {
        Offers::new(&self.folder, checked, self.version.placement(&self.upstream.path), &self.life)
    }

    /// Checks a device that ringfence does not protect, such as that of `vm.add-disk`, as part of a VM.
    fn add_other(
        &self,
        offers: &Offers,
        action: &str,
        request: Request,
    ) -> anyhow::Result<Response> {
        let list = match action.trim_start_matches("vm.add-") {
            "disk" => "disks".into(),
            "user-device" => "user_devices".into(),
            kind => kind.replace('-', "_"),
        };
        let mut vm = json!({ &list: [json_object(&request)?] });
        let spec = self.spec_of(&vm, Author::Vmm)?;
        spec.refuse_unprotected_devices()?;
        Shape::of(&spec)?.guard_memory(&offers.shared.iommu);
        self.files.adopt(&spec, &mut vm)?;
        vm_config::remove_own_iommu(&mut vm);
        self.upstream.forward(&Request { body: vm[list][0].to_string().into(), ..request })
    }

    fn resize(&self, offers: &Offers, request: &Request) -> anyhow::Result<Response> {
        let wish: VmResize = serde_json::from_value(json_object(request)?)?;
        if let Some(bytes) = wish.desired_ram.filter(|_| offers.has_devices()) {
            offers.check_fit(bytes)?;
        }
        let ram =
            Shape::of(&self.spec_of(&self.upstream.info()?["config"], Author::Vmm)?)?.memory_bytes;
        let mut response = None;
        resizing::resize_vm(&offers.shared.iommu, ram, wish, |rest| {
            let answer = self.upstream.call("PUT", "vm.resize", Some(json!(rest)));
            response.insert(answer).as_ref().is_ok_and(Response::is_success)
        })?;
        response.context("cloud-hypervisor was not asked")?
    }

    /// Returns the functions of a client's VM, and the VM as cloud-hypervisor is to get it.
    pub fn prepare_vm(
        &self,
        checked: &Checked,
        mut vm: Value,
        saved: Option<&mut Saved>,
    ) -> anyhow::Result<(Offers, Value)> {
        let Checked { spec, shape, .. } = checked;
        vm["devices"].take();
        if shape.sizing.balloon.is_some() {
            vm["balloon"].take();
        }
        vm_config::remove_own_iommu(&mut vm);
        vm_config::share_memory(&mut vm);
        vm["pvpanic"] = json!(true);
        self.landlock.iter().for_each(|rules| rules.add_to(&mut vm));
        self.files.adopt(spec, &mut vm)?;
        self.files.adopt_consoles(spec, &mut vm)?;

        let mut fresh = self.fresh_offers(checked)?;
        if let Some(saved) = saved {
            (fresh.keeps_iommu, fresh.conveyed) =
                (adapting::has_iommu(saved), saved.conveyed.take());
        }
        if checked.shows_iommu() || fresh.keeps_iommu {
            shape.check_takes_devices()?;
            vm_config::add_functions(&mut vm, &fresh.add(&spec.devices, shape)?);
        }
        Ok((fresh, vm))
    }

    fn create(&self, offers: &mut Offers, request: &Request) -> anyhow::Result<Response> {
        ensure!(offers.is_empty(), "a VM is already created; delete it first");
        let vm = json_object(request)?;
        let (mut fresh, vm) =
            self.prepare_vm(&self.spec_of(&vm, Author::ApiClient)?.check()?, vm, None)?;
        let response = self.upstream.call("PUT", "vm.create", Some(vm));
        match &response {
            Ok(response) if response.is_success() => *offers = fresh,
            _ => fresh.clear(),
        }
        response
    }

    /// Checks a VM that cloud-hypervisor has saved or sends by itself, and adopts its files.
    pub fn adopt_foreign(&self, vm: &mut Value, is_moving: bool) -> anyhow::Result<()> {
        let mut spec = self.spec_of(vm, Author::Vmm)?;
        ensure!(
            !spec.engine_flags.has("--device"),
            "that VM has assigned devices, which would not be protected"
        );
        spec.refuse_unprotected_devices()?;
        spec.disks.iter_mut().for_each(|disk| disk.is_awaited = is_moving);
        self.files.adopt(&spec, vm)?;
        self.files.adopt_consoles(&spec, vm)
    }

    /// cloud-hypervisor gets the configuration that was checked, and no other.
    fn restore(&self, request: Request) -> anyhow::Result<Response> {
        let mut body = json_object(&request)?;
        let mut vm = snapshot::read_config(&body["source_url"])?;
        self.adopt_foreign(&mut vm, false)?;
        let _links = StandIn::new(&body["source_url"], &vm, &self.folder)?;
        body["source_url"] = format!("file://{}", self.folder.display()).into();
        self.upstream.forward(&Request { body: body.to_string().into(), ..request })
    }

    /// Shows the devices and the logs as the client gave them.
    fn info(&self, offers: &Offers, request: &Request) -> anyhow::Result<Response> {
        let response = self.upstream.forward(request)?;
        if !response.is_success() {
            return Ok(response);
        }
        let mut info: Value = serde_json::from_slice(&response.body)?;
        let config = info.get_mut("config").context("vm.info has no config")?;
        self.files.name_logs(config);
        if offers.is_empty() {
            return Ok(Response { body: info.to_string().into(), ..response });
        }
        vm_config::hide_kicker(config);
        let offer = |device: &Value| offers.find(device["id"].as_str()?);
        let describe = |offer: &Offer| {
            let (id, slot, path) =
                (&offer.id, offer.named_slot(), offer.device.as_ref()?.to_string_lossy());
            Some(json!({ "path": path, "id": id, "pci_segment": 0, "pci_device_id": slot }))
        };
        let all = config["user_devices"].take();
        config["devices"] = items(&all).iter().filter_map(offer).filter_map(describe).collect();
        config["user_devices"] =
            items(&all).iter().filter(|it| offer(it).is_none()).cloned().collect();
        vm_config::show_balloon(&mut info, &offers.shared.iommu);
        Ok(Response { body: info.to_string().into(), ..response })
    }
}

#[test]
fn an_action_is_found_in_a_path_and_in_a_url() {
    assert_eq!(action("/api/v1/vm.create"), "vm.create");
    assert_eq!(action("http://localhost/api/v1/vm.add-device"), "vm.add-device");
    assert_eq!(action("/elsewhere/api/v1/vm.create"), "");
}
