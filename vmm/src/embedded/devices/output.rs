//! Where the serial port's bytes go.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::Context;
use ringfence_backend::guest_warn;

use crate::embedded::config::SerialConfig;

const MAX_FILE_SIZE: u64 = 64 << 20;

#[derive(Clone)]
pub enum Output {
    Null,
    Stream(Arc<File>),
    File(Arc<File>),
}

impl Output {
    pub fn open(config: &SerialConfig) -> anyhow::Result<Self> {
        Ok(match config {
            SerialConfig::Null => Self::Null,
            SerialConfig::Tty => {
                Self::Stream(Arc::new(io::stdout().as_fd().try_clone_to_owned()?.into()))
            }
            SerialConfig::File(path) => {
                // It appends, so that the operator can empty the file.
                let file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .custom_flags(libc::O_APPEND)
                    .open(path);
                Self::File(Arc::new(
                    file.with_context(|| format!("--serial: cannot create {}", path.display()))?,
                ))
            }
        })
    }
}

impl Write for Output {
    /// One try only: a reader that is gone or stuck must not keep a vCPU from stopping.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Null => {}
            Self::File(file) if file.metadata().is_ok_and(|it| it.len() >= MAX_FILE_SIZE) => {
                guest_warn!(
                    "the serial port's file has 64 MiB, and takes no more until it is emptied"
                );
            }
            Self::Stream(file) | Self::File(file) => {
                return Ok(file.write(bytes).unwrap_or(bytes.len()));
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_full_file_takes_more_once_it_is_emptied() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut output = Output::open(&SerialConfig::File(file.path().into())).unwrap();
    let sizes = [MAX_FILE_SIZE - 1, 0].map(|size| {
        file.as_file().set_len(size).unwrap();
        (0..2).for_each(|_| output.write_all(b"a").unwrap());
        file.as_file().metadata().unwrap().len()
    });
    assert_eq!(sizes, [MAX_FILE_SIZE, 2]);
}
