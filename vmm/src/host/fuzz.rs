//! Any record of the kernel's log.

use super::kernel_log::fault_in;

pub fn kernel_log(bytes: &[u8]) {
    let record = String::from_utf8_lossy(bytes);
    let Some(fault) = fault_in(&record, &[]) else { return };
    // What the reader passes on has to arrive whole.
    let line = serde_json::to_string(&fault).unwrap();
    assert!((line.len() as u64) < super::faults::MAX_LINE);
    assert_eq!(serde_json::from_str(&line).ok(), Some(fault));
    // A program could have written the same words, but not with the kernel's facility.
    assert_eq!(fault_in(&format!("8,1,1,-;{}", record.split_once(';').unwrap().1), &[]), None);
}
