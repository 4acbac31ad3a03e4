//! Runs the tests in `tests/bare-metal`.

use ringfence_lab::{FlatTest, Process};

pub fn run_group(group: &str) {
    let mut tests = FlatTest::all_in("/lab/bare-metal");
    tests.retain(|test| test.in_group(group));
    assert!(!tests.is_empty());
    for test in tests {
        let flags = test.key("extra_params").split_whitespace();
        let mut process = Process::spawn(test.on_ringfence("32M").args(flags));
        let (code, output) = (process.wait(), process.output());
        // The exit port turns main's 0 into 1.
        let passed = code == Some(1) && output.contains("SUMMARY") && !output.contains("FAIL");
        assert!(passed, "{} ended with {code:?}:\n{output}{}", test.name, process.errors());
    }
}

#[test]
fn exact_requests() {
    run_group("standard");
}
