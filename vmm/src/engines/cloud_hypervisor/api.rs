//! cloud-hypervisor's REST API, with VFIO devices turned into protected ones.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::binary::Version;
use super::cgroup::Follower;
use super::http::{Request, Response};
use super::landlock::Rules;
use super::snapshot::{self, StandIn};
use super::upstream::{ROOT, Upstream};
use super::vm_files::VmFiles;
use super::{VMM_SOCKET, plugging, vm_config};
use crate::config::vm_json::{self, items};
use crate::config::{Author, Checked, Shape, TenantSpec};
use crate::engines::vfio_user::{Offer, Offers, Shared};
use crate::tenant::life::Life;
use crate::tenant::resizing::{self, VmResize};

const CHANGE_FILES: [&str; 5] =
    ["vm.create", "vm.restore", "vm.add-disk", "vm.remove-device", "vm.delete"];
const CUT_OFF: [&str; 3] = ["vm.shutdown", "vm.delete", "vmm.shutdown"];

pub struct Api {
    pub folder: PathBuf,
    pub upstream: Upstream,
    pub files: VmFiles,
    pub life: Arc<Life>,
    /// The tenant as it was launched. Each VM of a client has its policy and its limits.
    pub launched: Mutex<TenantSpec>,
    version: &'static dyn Version,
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
        self.shared.store(offers.shared.clone());
        result
    }

    pub fn answer<T>(&self, request: Request, respond: impl FnOnce(&Response) -> T) -> T {
        let mut offers = self.offers.lock();
        let changes_files = CHANGE_FILES.contains(&action(&request.target));
        let is_a_cut = CUT_OFF.contains(&action(&request.target)) && self.upstream.has_guest();
        self.cuts.fetch_add(is_a_cut.into(), Ordering::SeqCst);
        let response = self.route(&mut offers, request).unwrap_or_else(|error| {
            // Fleet engines often hide the body of an error.
            log::warn!("refused an API request: {error:#}");
            Response::error(400, &error)
        });
        if is_a_cut && !response.is_success() {
            self.take_cut();
        }
        self.shared.store(offers.shared.clone());
        if let Some(Ok(info)) = changes_files.then(|| self.upstream.info()) {
            self.files.keep_only(&info["config"]);
        }
        respond(&response)
    }

    fn route(&self, offers: &mut Offers, mut request: Request) -> anyhow::Result<Response> {
        let action = action(&request.target).to_owned();
        // cloud-hypervisor gets the name that we judged, however the client spelt the rest.
        request.target = format!("{ROOT}{action}");
        if action == "vm.boot" || action == "vm.restore" {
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
            ("PUT", "vm.restore") => self.restore(request),
            ("PUT", "vm.receive-migration") => {
                bail!("{action} cannot work: the VM could bring devices that are not protected")
            }
            ("PUT", "vm.snapshot" | "vm.send-migration") if !offers.is_empty() => {
                bail!(
                    "{action} cannot work: an assigned device's and the IOMMU's state cannot be saved"
                )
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

    fn create(&self, offers: &mut Offers, request: &Request) -> anyhow::Result<Response> {
        ensure!(offers.is_empty(), "a VM is already created; delete it first");
        let mut vm = json_object(request)?;
        let checked = self.spec_of(&vm, Author::ApiClient)?.check()?;
        let Checked { spec, shape, .. } = &checked;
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

        let mut fresh = self.fresh_offers(&checked)?;
        if checked.shows_iommu() {
            shape.check_takes_devices()?;
            vm_config::add_functions(&mut vm, &fresh.add(&spec.devices, shape)?);
        }
        let response = self.upstream.call("PUT", "vm.create", Some(vm));
        match &response {
            Ok(response) if response.is_success() => *offers = fresh,
            _ => fresh.clear(),
        }
        response
    }

    /// cloud-hypervisor gets the configuration that was checked, and no other.
    fn restore(&self, request: Request) -> anyhow::Result<Response> {
        let mut body = json_object(&request)?;
        let mut vm = snapshot::read_config(&body["source_url"])?;
        let spec = self.spec_of(&vm, Author::Vmm)?;
        ensure!(
            !spec.engine_flags.has("--device"),
            "that snapshot has assigned devices, which would not be protected"
        );
        self.files.adopt(&spec, &mut vm)?;
        self.files.adopt_consoles(&spec, &mut vm)?;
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
