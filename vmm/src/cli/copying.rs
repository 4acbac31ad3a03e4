//! What is copied for a device and what goes in place, in words.

use ringfence_policies::{BufferKind, Copying};

fn in_words(kinds: &[BufferKind], is_alone: bool) -> String {
    let words = |kind: &BufferKind| match kind {
        BufferKind::Transmit => "packets to send",
        BufferKind::ReceiveBuffers => "receive buffers",
        BufferKind::ReceivePages => "receive pages",
        BufferKind::XdpPages => "XDP's pages",
        BufferKind::Reads => "reads",
        BufferKind::Writes => "writes from files and processes",
        BufferKind::KernelWrites => "writes from the kernel's memory",
        BufferKind::Other if is_alone && kinds.len() == 1 => "every buffer",
        BufferKind::Other => "any other buffer",
        BufferKind::Shared => "RDMA's and AF_XDP's memory",
    };
    match kinds {
        [] => "nothing".into(),
        _ => kinds.iter().map(words).collect::<Vec<_>>().join(", "),
    }
}

/// Each with its label.
pub fn rows(copying: &Copying) -> [(&'static str, String); 3] {
    let Copying { copied, in_place, reason, .. } = copying;
    [
        ("  copied", in_words(copied, false)),
        ("  in place", format!("{}, as under single-use", in_words(in_place, copied.is_empty()))),
        ("  because", reason.clone()),
    ]
}
