//! cloud-hypervisor's migration protocol. Each request has a head, which is a command and a length, and
//! is answered with a head too.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const START: u16 = 1;
pub const CONFIG: u16 = 2;
pub const STATE: u16 = 3;
/// The length covers a table of addresses and sizes, and their bytes follow that.
pub const MEMORY: u16 = 4;
pub const COMPLETE: u16 = 5;
pub const ABANDON: u16 = 6;
pub const MEMORY_FILE: u16 = 7;
pub const COMPLETE_PAUSED: u16 = 8;
/// In an answer.
pub const OK: u16 = 1;

pub const HEAD_SIZE: usize = 16;
/// A table for 1 TiB of RAM with every other page written takes 2 GiB, and no configuration comes near that.
const MOST_BYTES: u64 = 2 << 30;

/// What cloud-hypervisor needs before it can take the RAM.
#[derive(Clone, Deserialize, Serialize)]
pub struct Layout {
    pub vm_config: Value,
    pub common_cpuid: Value,
    pub memory_manager_data: Value,
    /// The tenant's folder, which many paths in the configuration start with.
    #[serde(default)]
    pub folder: String,
}

pub fn head(command: u16, length: usize) -> [u8; HEAD_SIZE] {
    zerocopy::transmute!([u64::from(command), length as u64])
}

pub fn split_head(head: [u8; HEAD_SIZE]) -> (u16, u64) {
    let [command, length]: [u64; 2] = zerocopy::transmute!(head);
    (command as u16, length)
}

pub fn read_head(from: &mut impl Read) -> io::Result<(u16, u64)> {
    let mut bytes = [0; HEAD_SIZE];
    from.read_exact(&mut bytes).map(|()| split_head(bytes))
}

pub fn read_body(from: &mut impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    from.take(length.min(MOST_BYTES)).read_to_end(&mut body)?;
    if body.len() as u64 == length { Ok(body) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

pub fn acknowledge(to: &mut impl Write) -> io::Result<()> {
    to.write_all(&head(OK, 0))
}
