//! kvm-unit-tests' x86 files, on the embedded engine and on QEMU. The results must be the same.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use ringfence_lab::{FlatTest, Process, host};

const MEMORY: &str = "256M";
const LIMIT: Duration = Duration::from_secs(20);

fn on_qemu(test: &FlatTest) -> Command {
    let mut command = Command::new("qemu-system-x86_64");
    let machine = "-accel kvm -cpu host,migratable=no -nodefaults -display none -no-reboot -machine vmport=off -serial stdio \
        -device pc-testdev -device isa-debug-exit,iobase=0xf4,iosize=4";
    command.args(machine.split_whitespace()).args(["-m", MEMORY, "-kernel", &test.file]);
    command.args(["-smp", &test.vcpus().to_string(), "-append", test.key("test_args")]);
    command
}

#[derive(Debug, PartialEq)]
enum End {
    Exit(i32),
    TripleFault,
    Timeout,
}

/// How it ends, and its PASS, FAIL and SKIP words in order.
fn outcome(command: &mut Command) -> (End, Vec<String>) {
    let (mut process, start) = (Process::spawn(command), Instant::now());
    let end = loop {
        match process.wait_for(Duration::from_millis(200)) {
            // QEMU exits there, and ringfence reboots.
            Some(0) => break End::TripleFault,
            _ if process.errors().contains("triple fault") => break End::TripleFault,
            Some(code) => break End::Exit(code),
            None if start.elapsed() > LIMIT => break End::Timeout,
            None => {}
        }
    };
    let output = process.output();
    let first_boot = output.split("smp: waiting").take(2).collect::<String>();
    let words = first_boot.lines().filter_map(|line| line.get(..5));
    (end, words.filter(|word| ["PASS:", "FAIL:", "SKIP:"].contains(word)).map(Into::into).collect())
}

fn difference(test: &FlatTest) -> Option<String> {
    let (mut ours, mut theirs) = (test.on_ringfence(MEMORY), on_qemu(test));
    if test.name == "eventinj" {
        // The test would ask QEMU's test device to unmap pages, which ours does not offer.
        std::fs::write("/tmp/environment", "TEST_DEVICE=0\n").unwrap();
        ours.args(["--initramfs", "/tmp/environment"]);
        theirs.args(["-initrd", "/tmp/environment"]);
    }
    if test.name == "emulator" {
        // The test writes CR8 with interrupts off. If a tick of the BIOS's timer is pending then, the lab's emulator aborts.
        theirs.args(["-machine", "pit=off"]);
    }
    let [mut ours, mut theirs] = [&mut ours, &mut theirs].map(outcome);
    if (&ours.0, &theirs.0) == (&End::Timeout, &End::Timeout) {
        let reached = ours.1.len().min(theirs.1.len());
        [&mut ours.1, &mut theirs.1].into_iter().for_each(|words| words.truncate(reached));
    }
    let summary = |(end, words): &(End, Vec<_>)| format!("{end:?} after {} results", words.len());
    println!("{}: {}", test.name, summary(&ours));
    (ours != theirs)
        .then(|| format!("{}: {}; QEMU: {}", test.name, summary(&ours), summary(&theirs)))
}

#[test]
fn results_are_qemus() {
    let folder = host::external("KVM_UNIT_TESTS");
    let mut tests = FlatTest::all_in(&format!("{folder}/x86"));
    // Entries that differ only in QEMU's flags are one test here.
    let mut seen = BTreeSet::new();
    tests.retain(|test| {
        test.key("arch") != "i386"
            && !["nodefault", "vmx", "hyperv"].iter().any(|group| test.in_group(group))
            && !test.key("qemu_params").contains("-device")
            && seen.insert((test.file.clone(), test.key("test_args").to_owned()))
    });
    assert!(tests.len() > 40, "{folder} has only {} tests", tests.len());
    let differences: Vec<_> = tests.iter().filter_map(difference).collect();
    // The embedded engine has no BIOS to program the PICs, and no suspend to RAM.
    let names: Vec<_> = differences.iter().filter_map(|line| line.split(':').next()).collect();
    assert_eq!(names, ["realmode", "s3"], "{differences:#?}");
}
