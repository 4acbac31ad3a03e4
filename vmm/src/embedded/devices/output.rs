//! Where the serial port's bytes go.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

use crate::console_log::ConsoleLog;
use crate::embedded::config::SerialConfig;

#[derive(Clone)]
pub enum Output {
    Null,
    Stream(Arc<File>),
    Log(Arc<Mutex<ConsoleLog>>),
}

impl Output {
    pub fn open(config: &SerialConfig, own_files: &[PathBuf]) -> anyhow::Result<Self> {
        Ok(match config {
            SerialConfig::Null => Self::Null,
            SerialConfig::Tty => {
                Self::Stream(Arc::new(io::stdout().as_fd().try_clone_to_owned()?.into()))
            }
            SerialConfig::File(path) => {
                Self::Log(Arc::new(ConsoleLog::open(path, own_files).context("--serial")?.into()))
            }
        })
    }
}

impl Write for Output {
    /// One try only: a reader that is gone or stuck must not keep a vCPU from stopping.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Null => {}
            Self::Log(log) => log.lock().append(bytes),
            Self::Stream(file) => return Ok(file.write(bytes).unwrap_or(bytes.len())),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
