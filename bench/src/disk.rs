//! An NVMe disk's workloads, which run in the guest with one command in flight. They overwrite the disk.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ringfence::probe::nvme::{Nvme, READ};
use ringfence::probe::{FIRST_ADDRESS, Page};
use ringfence_backend::host_iommu::Access;
use ringfence_backend::vfio::{self, Backend, OpenGroup};
use ringfence_lab::{MIB, PAGE};

use crate::workload::{DiskJob, Workload};

const WRITE: u32 = 0x01;
/// Requests go to random blocks of the disk's first so many.
const BLOCKS: u64 = 1 << 16;
/// Their buffers are spread over this much memory, or over one larger page.
const POOL: u64 = MIB;

#[derive(clap::Args)]
pub struct Job {
    #[arg(value_parser = Workload::named)]
    workload: &'static Workload,
    /// In the guest's sysfs.
    device: PathBuf,
    #[arg(long, required_unless_present = "count")]
    seconds: Option<u64>,
    #[arg(long)]
    count: Option<u64>,
}

impl Job {
    /// Prints the rate. A request gets its own number and a block.
    fn repeat(&self, mut request: impl FnMut(u64, u64)) {
        let (start, mut random, mut done) = (Instant::now(), fastrand::Rng::with_seed(1), 0);
        let has_time = || self.seconds.is_none_or(|it| start.elapsed() < Duration::from_secs(it));
        crate::meter::counted(|| {
            while self.count != Some(done) && has_time() {
                request(done, random.u64(..BLOCKS));
                done += 1;
            }
        });
        println!("{}", done as f64 / start.elapsed().as_secs_f64());
    }

    fn through_the_kernel(&self, writes: bool, bytes: u64) {
        let mut options = File::options();
        let options = options.read(true).write(writes).custom_flags(libc::O_DIRECT);
        let (disk, page) = (options.open("/dev/nvme0n1").unwrap(), PAGE as usize);
        // The dearest buffer has no two adjacent pages. So the even ones get their memory first.
        rustix::thread::disable_transparent_huge_pages(true).unwrap();
        let mut memory = vec![0; POOL as usize + page];
        for start in [0, page] {
            memory[start..].iter_mut().step_by(2 * page).for_each(|byte| *byte = 1);
        }
        let first = memory.as_ptr().align_offset(page);
        let mut transfer = |turn: u64, block: u64| {
            let buffer = &mut memory[first + (turn * bytes % POOL) as usize..][..bytes as usize];
            match writes {
                true => disk.write_all_at(buffer, block * PAGE).unwrap(),
                false => disk.read_exact_at(buffer, block * PAGE).unwrap(),
            }
        };
        // So that the measured requests find every page of the pool used before.
        (0..POOL / bytes).for_each(|turn| transfer(turn, turn));
        self.repeat(transfer);
    }

    /// A request reads a block and writes it back. With `maps`, it first maps its page, and then unmaps it.
    fn in_user_space(&self, page_size: u64, maps: bool) {
        let opened = vfio::open_for_polling(&[&self.device], Backend::Type1);
        let OpenGroup { mut iommu, mut devices } = opened.unwrap().remove(0);
        let mut disk = Nvme::open(devices.remove(0), &mut *iommu).unwrap();
        let count = if maps { 1 } else { POOL.div_ceil(page_size) };
        let pages = Vec::from_iter((0..count).map(|_| Page::new(page_size).unwrap()));
        let addresses = (FIRST_ADDRESS..).step_by(page_size as usize);
        for (page, address) in pages.iter().zip(addresses).filter(|_| !maps) {
            iommu.map(address, page.memory(), Access::READ_WRITE).unwrap();
        }
        self.repeat(|turn, block| {
            let address = FIRST_ADDRESS + turn * PAGE % (count * page_size);
            if maps {
                iommu.map(FIRST_ADDRESS, pages[0].memory(), Access::READ_WRITE).unwrap();
            }
            for opcode in [READ, WRITE] {
                disk.transfer_block(opcode, block, address).unwrap();
            }
            if maps {
                iommu.unmap(FIRST_ADDRESS, page_size).unwrap();
            }
        });
    }

    pub fn run(&self) {
        match self.workload.disk.expect("name a workload of a disk") {
            DiskJob::ThroughTheKernel { writes, bytes } => self.through_the_kernel(writes, bytes),
            DiskJob::InUserSpace { page_size, maps } => self.in_user_space(page_size, maps),
        }
    }
}
