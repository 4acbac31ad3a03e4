//! libFuzzer's program, for the target that `FUZZ_TARGET` names.
#![no_main]

use std::sync::LazyLock;

use ringfence_fuzz::{Target, targets};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = targets().into_iter().find(|(name, _)| *name == wanted);
    found.expect("set FUZZ_TARGET to the name of a folder in tests/fuzz/corpus").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
