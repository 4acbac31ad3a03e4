//! `ringfence host probe`.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use ringfence_backend::host_iommu::HostIommu;
use ringfence_backend::vfio::{self, Backend, OpenGroup};
use ringfence_policies::options::format_size;
use serde::Serialize;
use serde_json::json;

use super::output::{Output, heading, table};
use crate::config::values::host_iommu;
use crate::host::device::Device;
use crate::host::probe::costs::{self, Costs};
use crate::host::probe::iotlb::{self, Curve};
use crate::host::probe::nvme::{self, Nvme};
use crate::host::probe::{PAGE_SIZES, Page};
use crate::process::outcome::Ending;

/// Each page is pinned anew for each address, which takes long for the largest.
const MOST_BYTES: u64 = 256 << 30;
const BAR_WIDTH: u64 = 40;

#[derive(Args)]
#[command(after_help = "Examples:\n  ringfence host probe\n  ringfence host probe 04:00.0")]
pub struct Probe {
    /// A spare device on vfio-pci. An NVMe disk is only read, and also shows the IOTLB's size [default: any that is free]
    device: Option<String>,
    /// auto, type1 or iommufd
    #[arg(long, default_value = "auto", value_parser = host_iommu)]
    host_iommu: Backend,
    /// Where the IOTLB's curve ends
    #[arg(long, default_value_t = 2048, value_parser = clap::value_parser!(u64).range(4..=32_768))]
    pages: u64,
    /// The reads for each point of the curve
    #[arg(long, default_value_t = 16_384, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    reads: u32,
    /// Measure nothing, but check that the NVMe disk starts with this file's bytes
    #[arg(long, requires = "device")]
    verify: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    device: String,
    host_iommu: &'static str,
    page_sizes: Vec<PageReport>,
}

#[derive(Default, Serialize)]
struct PageReport {
    bytes: u64,
    costs: Option<Costs>,
    iotlb: Option<Curve>,
    /// Why it was not measured.
    reason: Option<String>,
}

fn spare_device() -> anyhow::Result<Device> {
    let is_spare = |device: &Device| {
        let opens = device.group_file().is_some_and(|file| File::open(file).is_ok());
        device.is_on_vfio() && opens && device.groupmates().iter().all(Device::is_on_vfio)
    };
    Device::all().into_iter().find(is_spare).ok_or_else(|| {
        Ending::Refused
            .because("no device on vfio-pci is free for this user; `ringfence device bind` one")
    })
}

fn verify(disk: &mut Nvme, path: &Path) -> anyhow::Result<u64> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let (mut file, mut bytes) = (BufReader::new(file), 0);
    for block in 0.. {
        if std::io::BufRead::fill_buf(&mut file)?.is_empty() {
            break;
        }
        let (found, mut wanted) = (disk.read(block)?, Vec::new());
        bytes += file.by_ref().take(found.len() as u64).read_to_end(&mut wanted)? as u64;
        ensure!(found.starts_with(&wanted), "block {block} differs from {}", path.display());
    }
    Ok(bytes)
}

impl Probe {
    pub fn execute(self, output: Output) -> anyhow::Result<Ending> {
        let device = self.device.as_deref().map_or_else(spare_device, Device::find)?;
        let paths: Vec<_> = [device.path()]
            .into_iter()
            .chain(device.groupmates().iter().map(Device::path))
            .collect();
        let paths: Vec<_> = paths.iter().map(PathBuf::as_path).collect();
        let OpenGroup { mut iommu, devices } =
            vfio::open_for_polling(&paths, self.host_iommu)?.remove(0);
        let about_disk = || format!("the NVMe disk {}", device.address);
        let named_disk =
            Some(devices[0].clone()).filter(|it| self.device.is_some() && nvme::is_nvme(it));
        let disk = named_disk.map(|disk| Nvme::open(disk, &mut *iommu)).transpose();
        let mut disk = disk.with_context(about_disk)?;

        if let Some(path) = &self.verify {
            let disk =
                disk.as_mut().with_context(|| format!("{} is no NVMe disk", device.address))?;
            let bytes = verify(disk, path).with_context(about_disk)?;
            output.print(&json!({ "verified_bytes": bytes }), || format!("{bytes} bytes match"))?;
            return Ok(Ending::Done);
        }
        let page_sizes =
            PAGE_SIZES.iter().map(|&bytes| self.measure(&mut *iommu, disk.as_mut(), bytes));
        let page_sizes = page_sizes.collect::<Result<_, _>>().with_context(about_disk)?;
        let report = Report { device: device.address, host_iommu: iommu.name(), page_sizes };
        output.print(&report, || as_text(&report))?;
        Ok(Ending::Done)
    }

    /// Only the disk's failure is an error.
    fn measure(
        &self,
        iommu: &mut dyn HostIommu,
        disk: Option<&mut Nvme>,
        bytes: u64,
    ) -> anyhow::Result<PageReport> {
        let mut measure_costs = || {
            ensure!(iommu.limits().page_sizes & bytes != 0, "the IOMMU has no such pages");
            let page = Page::new(bytes)?;
            let costs =
                costs::measure(iommu, &page).context("cannot map one; check `ulimit -l`")?;
            Ok((page, costs))
        };
        let (page, costs) = match measure_costs() {
            Ok(measured) => measured,
            Err(why) => {
                return Ok(PageReport {
                    bytes,
                    reason: Some(format!("{why:#}")),
                    ..Default::default()
                });
            }
        };
        let most = self.pages.min(MOST_BYTES / bytes);
        let curve = disk.map(|disk| iotlb::measure(disk, iommu, &page, most, self.reads as usize));
        Ok(PageReport { bytes, costs: Some(costs), iotlb: curve.transpose()?, reason: None })
    }
}

fn microseconds(nanoseconds: u64) -> String {
    format!("{:.2} us", nanoseconds as f64 / 1000.0)
}

fn curve_text(bytes: u64, Curve { points, entries }: &Curve) -> String {
    let times = || points.iter().map(|point| point.read_ns);
    let (low, high) = (times().min().unwrap_or(0), times().max().unwrap_or(0));
    let rows = points.iter().map(|point| {
        let bar = 1 + (point.read_ns - low) * (BAR_WIDTH - 1) / (high - low).max(1);
        vec![point.pages.to_string(), microseconds(point.read_ns), "#".repeat(bar as usize)]
    });
    let verdict = match (entries, points.last()) {
        (Some(entries), _) => format!("holds about {entries}, or {}", format_size(entries * bytes)),
        (None, Some(last)) => format!("shows no step up to {}", last.pages),
        (None, None) => "was not measured, because too few can be mapped".into(),
    };
    let rows = [heading(&["pages", "read", "above the fastest"])].into_iter().chain(rows);
    format!("Of {} pages, the IOTLB {verdict}.\n{}", format_size(bytes), table(rows))
}

fn as_text(report: &Report) -> String {
    let rows = report.page_sizes.iter().map(|page| {
        let costs = page.costs.iter().flat_map(|it| [it.map_ns, it.unmap_ns].map(microseconds));
        [format_size(page.bytes)].into_iter().chain(costs).chain(page.reason.clone()).collect()
    });
    let costs = table([heading(&["page", "map", "unmap"])].into_iter().chain(rows));
    let mut parts = vec![format!("{}, through {}:\n{costs}", report.device, report.host_iommu)];
    let curves =
        report.page_sizes.iter().filter_map(|it| Some(curve_text(it.bytes, it.iotlb.as_ref()?)));
    parts.extend(curves);
    if parts.len() == 1 {
        parts.push("For the size of the IOTLB, name a spare NVMe disk on vfio-pci.".into());
    }
    parts.join("\n\n")
}
