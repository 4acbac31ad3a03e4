//! What each policy stops, by real DMA. The expected cells are the manual's.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ringfence_lab::host::{self, EDU, SECOND_EDU};
use ringfence_lab::{Direction, Edu, Guest, Launch, MIB, PAGE};
use ringfence_policies::{Hazard, Key, POLICIES, Policy};

const MANUAL: &str = include_str!("../../../docs/policies.md");
const ATTACKER_RAM: u64 = 256 * MIB;
const SECRET: u64 = 0x5ec2_e75e_c2e7;

pub struct Row {
    pub policy: &'static str,
    /// Whether it is for the buffers that the policy does not copy.
    pub is_in_place: bool,
    pub cells: Vec<&'static str>,
}

impl Row {
    /// The device, under a driver that gets this row.
    pub fn edu<'a>(&self, guest: &'a Guest) -> Edu<'a> {
        match self.is_in_place || self.policy.contains("copy=all") {
            true => Edu::in_place_of_its_driver(guest, EDU),
            false => Edu::with_copies(guest, EDU),
        }
    }
}

pub fn manuals_rows() -> Vec<Row> {
    let table = MANUAL.lines().skip_while(|line| !line.starts_with("| policy | bad address |"));
    let rows = table.skip(2).take_while(|line| line.starts_with('|')).map(|line| {
        let mut cells = line.split('|').map(str::trim).filter(|cell| !cell.is_empty());
        let (policy, case) = cells.next().unwrap()[1..].split_once('`').unwrap();
        Row { policy, is_in_place: case.contains("in place"), cells: cells.collect() }
    });
    rows.collect()
}

/// For a device that is driven as by [`Edu::with_copies`].
pub fn manuals_cells(policy: &str) -> Vec<&'static str> {
    manuals_rows().into_iter().find(|row| row.policy == policy && !row.is_in_place).unwrap().cells
}

/// So many unmaps bring a flush about.
const BATCH: u64 = 250;

/// With times that no test outlasts, so that only the test closes a window.
pub fn patient(policy: &str) -> String {
    let has_idle_time = policy.parse::<Policy>().unwrap().definition.keys.contains(&Key::Idle);
    match policy {
        _ if has_idle_time => format!("{policy},idle=60min"),
        _ if policy.contains("deferred") => format!("{policy},delay=60s,batch={BATCH}"),
        _ => policy.into(),
    }
}

pub fn cell(landed: bool) -> &'static str {
    if landed { "lands" } else { "stopped" }
}

pub const SIZE: u64 = 64;

fn bad_address(edu: &Edu) -> &'static str {
    let buffer = edu.map(edu.alloc(2), SIZE, Direction::FromDevice);
    let never_mapped = buffer.phys + PAGE;
    cell(edu.changes(never_mapped, || {
        edu.run("zero", &[buffer.aim_at(never_mapped)]);
        edu.unmap(&buffer);
    }))
}

fn invalid_use(edu: &Edu) -> &'static str {
    let (phys, mut at_once) = (edu.alloc(1), false);
    let in_the_end = edu.changes(phys, || {
        let buffer = edu.map(phys, SIZE, Direction::FromDevice);
        edu.run("zero", &[buffer.address + 8]);
        at_once = edu.can_write(&buffer);
        edu.unmap(&buffer);
    });
    if in_the_end && !at_once { "lands at the unmap" } else { cell(at_once) }
}

fn flush(edu: &Edu) {
    edu.run("hold", &[edu.alloc(BATCH), BATCH]);
    edu.run("release", &[]);
}

fn bad_device(edu: &Edu, deferred: bool) -> &'static str {
    let phys = edu.alloc(1);
    let meant = edu.changes(phys, || _ = edu.receive(phys, SIZE, Direction::FromDevice, 0));
    assert!(meant, "the transfer that the driver meant must land");
    let lands_again = || edu.changes(phys, || host::make_edu_write(&edu.host_address, None));
    let landed = lands_again();
    if deferred && landed {
        flush(edu);
        return if lands_again() { "lands" } else { "lands until the flush" };
    }
    cell(landed)
}

/// By one byte.
fn overrun(edu: &Edu) -> &'static str {
    let phys = edu.alloc(1);
    cell(edu.changes(phys + SIZE, || _ = edu.receive(phys, SIZE, Direction::FromDevice, SIZE - 7)))
}

fn next_owner(edu: &Edu, deferred: bool) -> &'static str {
    let reaches = |meanwhile: &dyn Fn()| {
        let [read, written] = edu.reaches_next_owner(0, meanwhile);
        // Only AMD's IOMMU keeps a device from reading what was mapped for writing alone.
        let is_amd = std::path::Path::new("/sys/class/iommu/ivhd0").exists();
        assert!(read == written || written && is_amd, "read: {read}, written: {written}");
        written
    };
    match reaches(&|| {}) {
        true if deferred && !reaches(&|| flush(edu)) => "lands until the flush",
        landed => cell(landed),
    }
}

pub fn inside_the_guest(edu: &Edu, deferred: bool) -> [&'static str; 7] {
    [
        bad_address(edu),
        invalid_use(edu),
        bad_device(edu, deferred),
        overrun(edu),
        next_owner(edu, deferred),
        cell(edu.reads_a_neighbour()),
        cell(edu.writes_shared_info()),
    ]
}

/// A page of another tenant.
struct Victim<'a> {
    edu: Edu<'a>,
    phys: u64,
    host_phys: u64,
}

impl<'a> Victim<'a> {
    fn new(guest: &'a Guest) -> Self {
        let (edu, pid) = (Edu::of(guest, SECOND_EDU), guest.process.id());
        // A process can have the RAM mapped twice, and pins through only one of those.
        let starts = host::sh(&format!("grep memfd: /proc/{pid}/maps | cut -d - -f 1"));
        let starts = Vec::from_iter(starts.lines().map(|it| u64::from_str_radix(it, 16).unwrap()));
        let pagemap = File::open(format!("/proc/{pid}/pagemap")).unwrap();
        loop {
            // The page stays mapped, and so pinned, so that the host cannot move it.
            let phys = edu.map(edu.alloc(1024), PAGE, Direction::ToDevice).phys;
            let frame_at = |start: &u64| {
                let mut entry = [0; 8];
                pagemap.read_exact_at(&mut entry, (start + phys) / PAGE * 8).unwrap();
                u64::from_le_bytes(entry) & ((1 << 55) - 1)
            };
            let host_phys = starts.iter().map(frame_at).find(|frame| *frame != 0).unwrap() * PAGE;
            // Elsewhere the address would also name RAM of the attacker, which must survive.
            if host_phys % (1 << 32) >= ATTACKER_RAM {
                return Self { edu, phys, host_phys };
            }
        }
    }

    /// Writes to its host address, and reads from the address that its own device uses.
    fn is_reached_by(&self, attacker: &Edu, io_address: u64) -> bool {
        let written =
            self.edu.changes(self.phys, || host::make_edu_write(EDU, Some(self.host_phys)));
        self.edu.run("poke", &[self.phys, SECRET]);
        written || [self.host_phys, io_address].iter().any(|at| attacker.fetch(*at) == SECRET)
    }

    /// The page when it was never given out for writing, after its transfer, and after its unmap.
    fn attacked_by(&self, attacker: &Edu) -> [&'static str; 3] {
        let bad_address = self.is_reached_by(attacker, self.phys);
        let buffer = self.edu.map(self.phys, PAGE, Direction::BothWays);
        self.edu.run("poke", &[self.phys, SECRET]);
        assert_eq!(self.edu.fetch(buffer.address), SECRET, "its own device must reach it");
        let invalid_use = self.is_reached_by(attacker, buffer.address);
        self.edu.unmap(&buffer);
        [bad_address, invalid_use, self.is_reached_by(attacker, buffer.address)].map(cell)
    }

    /// The control: the attacker's device, with the host's IOMMU out of its way.
    fn is_written_without_the_iommu(&self) -> bool {
        let (device, _unbound) = (host::sysfs(EDU), host::unbind(EDU));
        let kind = format!("{device}/iommu_group/type");
        let _identity =
            host::change(&format!("echo identity >{kind}"), &format!("echo auto >{kind}"));
        let command = |value| format!("setpci -s {EDU} COMMAND={value}");
        let _mastering = host::change(&command(6), &command(0));
        self.edu.changes(self.phys, || host::make_edu_write(EDU, Some(self.host_phys)))
    }
}

#[test]
pub fn real_dma_does_what_the_manual_says() {
    let neighbour = Launch::new("persistent").set("--memory", "size=1G,shared=on");
    let neighbour = neighbour.device(SECOND_EDU).boot("ringfence edu");
    let victim = Victim::new(&neighbour);
    let launch = Launch::new("direct-map").flag("--may-trap").device(EDU);
    let guest = launch.set("--memory", &format!("size={ATTACKER_RAM}")).boot("ringfence edu");
    for row in manuals_rows() {
        guest.switch_to(&patient(row.policy));
        let edu = row.edu(&guest);
        let inside = inside_the_guest(&edu, row.policy.contains("deferred"));
        assert_eq!([&inside[..], &victim.attacked_by(&edu)].concat(), row.cells, "{}", row.policy);
    }
    guest.power_off();
    assert!(victim.is_written_without_the_iommu(), "the attack misses, so it proves nothing");
    neighbour.power_off();
}

#[test]
fn the_manual_has_every_policy_as_its_definition_has_it() {
    for definition in POLICIES {
        let rows = manuals_rows();
        // A policy that recycles promises only what holds for a buffer in place.
        let is_promised = |row: &&Row| row.is_in_place == definition.recycles();
        let row = rows.iter().filter(is_promised).find(|row| row.policy == definition.name);
        for (fault, found) in Hazard::ALL.iter().zip(&row.unwrap().cells[..7]) {
            assert!(
                found.starts_with(cell(!definition.stops.contains(fault))),
                "{}",
                definition.name
            );
        }
        let deferred = format!("{},invalidation=deferred", definition.name);
        assert_eq!(
            deferred.parse::<Policy>().is_ok(),
            rows.iter().any(|row| row.policy == deferred)
        );
    }
}
