//! Where `--serial` leads.

use std::path::PathBuf;

use ringfence_policies::options::{self, OptionError};

use super::TenantSpec;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SerialMode {
    /// The machine has no serial port.
    Off,
    Null,
    Tty,
    Pty,
    File(PathBuf),
    Socket(PathBuf),
}

impl TenantSpec {
    /// Fails for a mode that ringfence cannot serve. A fleet engine may still give cloud-hypervisor one.
    pub fn serial_mode(&self) -> options::Result<SerialMode> {
        let Some(written) = &self.serial else { return Ok(SerialMode::Null) };
        match Vec::from_iter(written.pairs().map(|pair| (pair.key, pair.value)))[..] {
            [("off", "")] => Ok(SerialMode::Off),
            [("null", "")] => Ok(SerialMode::Null),
            [("tty", "")] => Ok(SerialMode::Tty),
            [("pty", "")] => Ok(SerialMode::Pty),
            [("file", path)] if !path.is_empty() => Ok(SerialMode::File(path.into())),
            [("socket", path)] if !path.is_empty() => Ok(SerialMode::Socket(path.into())),
            _ => {
                let known = ["tty", "null", "off", "pty", "file=<path>", "socket=<path>"];
                Err(OptionError::unknown("mode", &written.to_string(), &known))
            }
        }
    }
}
