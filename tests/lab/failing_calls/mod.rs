//! Each step of a tenant's life, run again with each of its system calls failing in turn.

mod long {
    mod hot_add;
    mod launch;
    mod switch;
}

/// Runs `attempt` with each number of calls to skip, until it says that no call was left to fail.
fn each_call(what: &str, at_least: usize, mut attempt: impl FnMut(usize) -> bool) {
    let calls = (0..).take_while(|skipped| attempt(*skipped)).count();
    assert!(calls >= at_least, "{what} made only {calls} calls");
    // Not `eprint!`, which the test runner would hide.
    std::io::Write::write_all(
        &mut std::io::stderr(),
        format!("{calls} calls of {what}; ").as_bytes(),
    )
    .unwrap();
}
