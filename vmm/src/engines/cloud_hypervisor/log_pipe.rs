//! cloud-hypervisor empties a console's file at each boot, knows no limit, and waits for a reader
//! that is stuck. So it gets a pipe in that file's place, and what it writes there goes on to the outlet.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::pipes::{Fifo, Reader};
use crate::tenant::console::{Attached, Console, Outlet, Spool};

/// When it is dropped, all that was written has been passed on.
pub struct LogPipe {
    _reader: Reader,
    _outlet: Attached,
    pub log: PathBuf,
    pub pipe: Fifo,
}

impl LogPipe {
    /// `console` gets a copy.
    pub fn start(
        pipe: &Path,
        log: PathBuf,
        outlet: Outlet,
        console: Option<Arc<Console>>,
    ) -> io::Result<Self> {
        let ((pipe, file), spool) = (Fifo::make(pipe)?, Arc::new(Spool::default()));
        let _outlet = outlet.follow(&spool)?;
        let take = move |bytes: &[u8]| {
            spool.append(bytes);
            console.iter().for_each(|console| console.print(bytes));
        };
        Ok(Self { _reader: Reader::start(vec![(file, Box::new(take))])?, _outlet, log, pipe })
    }
}
