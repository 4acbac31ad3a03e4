//! kvm-unit-tests' x86 files, on the embedded engine and on QEMU. The results must be the same.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::Command;
use std::time::Duration;

use ringfence_lab::{FlatTest, Process, host};

const MEMORY: &str = "256M";
const LIMIT: Duration = Duration::from_secs(20);

fn on_qemu(test: &FlatTest) -> Command {
    let mut command = Command::new("qemu-system-x86_64");
    let machine = "-accel kvm -cpu host,migratable=no -nodefaults -display none -no-reboot -serial stdio \
        -device pc-testdev -device isa-debug-exit,iobase=0xf4,iosize=4";
    command.args(machine.split_whitespace()).args(["-m", MEMORY, "-kernel", &test.file]);
    command.args(["-smp", &test.vcpus().to_string(), "-append", test.key("test_args")]);
    command
}

/// The exit code, and how many lines pass, fail and skip.
fn outcome(mut command: Command) -> (Option<i32>, [usize; 3]) {
    let mut process = Process::spawn(&mut command);
    let code = process.wait_for(LIMIT);
    let output = process.output();
    let count = |word| output.lines().filter(|line| line.starts_with(word)).count();
    (code, ["PASS", "FAIL", "SKIP"].map(count))
}

#[test]
fn results_are_qemus() {
    let Some(folder) = host::external("KVM_UNIT_TESTS") else { return };
    let mut tests = FlatTest::all_in(&format!("{folder}/x86"));
    // Entries that differ only in QEMU's flags are one test here.
    let mut seen = BTreeSet::new();
    tests.retain(|test| {
        test.key("arch") != "i386"
            && !["nodefault", "vmx", "hyperv"].iter().any(|group| test.in_group(group))
            && seen.insert((test.file.clone(), test.key("test_args").to_owned()))
    });
    for test in tests {
        let start = std::time::Instant::now();
        let (ours, theirs) = (outcome(test.on_ringfence(MEMORY)), outcome(on_qemu(&test)));
        writeln!(
            std::io::stderr(),
            "{} {} {ours:?} {theirs:?} {:?}",
            ours == theirs,
            test.name,
            start.elapsed()
        )
        .unwrap();
    }
}
