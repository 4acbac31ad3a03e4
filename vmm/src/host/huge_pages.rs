//! Transparent huge pages.

fn setting(name: &str) -> Option<String> {
    let choices =
        std::fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}")).ok()?;
    Some(choices.split_once('[')?.1.split_once(']')?.0.into())
}

/// Whether shared memory that asks for huge pages gets them whenever private memory would.
pub fn shared_memory_is_as_fast() -> bool {
    let is_on = |name| setting(name).is_some_and(|it| !["never", "deny"].contains(&&*it));
    is_on("shmem_enabled") || !is_on("enabled")
}
