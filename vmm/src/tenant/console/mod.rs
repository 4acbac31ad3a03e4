//! The guest's serial console, on either engine. The guest prints into a spool, from which the
//! outlet that `--serial` names and the control API's clients read at their own pace.

use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

mod clues;
mod log_file;
mod outlet;
mod spool;
pub mod terminal;
mod text;

pub use clues::Clues;
pub use log_file::ConsoleLog;
pub use outlet::{Attached, Outlet};
pub use spool::{Spool, dropped_bytes};
pub use text::PlainText;

/// The input that waits for the guest: so many pieces, each of up to so many bytes.
const MOST_PIECES: usize = 16;
pub const MAX_PIECE: usize = 4096;

pub struct Console {
    pub output: Arc<Spool>,
    pub clues: Mutex<Clues>,
    /// The terminal of `--serial pty`.
    pub pty: OnceLock<PathBuf>,
    keys: SyncSender<Vec<u8>>,
    /// The receiver of typed keys, until an engine takes it.
    keyboard: Mutex<Option<Receiver<Vec<u8>>>>,
}

impl Default for Console {
    fn default() -> Self {
        let ((keys, keyboard), (output, clues, pty)) =
            (sync_channel(MOST_PIECES), Default::default());
        Self { output, clues, pty, keys, keyboard: Some(keyboard).into() }
    }
}

impl Console {
    /// Printing never waits for a reader.
    pub fn print(&self, bytes: &[u8]) {
        self.clues.lock().read(bytes);
        self.output.append(bytes);
    }

    /// Starts a thread that gives the guest all that is typed. `take` may wait for the guest.
    pub fn connect_keyboard(
        &self,
        mut take: impl FnMut(&[u8]) + Send + 'static,
    ) -> std::io::Result<()> {
        let keyboard = self.keyboard.lock().take();
        let pass_on = move || keyboard.into_iter().flatten().for_each(|keys| take(&keys));
        std::thread::Builder::new().name("keyboard".into()).spawn(pass_on).map(drop)
    }

    pub fn has_keyboard(&self) -> bool {
        self.keyboard.lock().is_none()
    }

    /// False while the guest is too far behind.
    pub fn try_type(&self, keys: Vec<u8>) -> bool {
        self.keys.try_send(keys).is_ok()
    }

    /// Until the input ends or fails, as fast as the guest takes it.
    fn type_all(&self, mut input: impl std::io::Read) -> std::io::Result<()> {
        let mut keys = [0; MAX_PIECE];
        while let length @ 1.. = input.read(&mut keys)? {
            // The send fails only once the tenant is ending.
            let _ = self.keys.send(keys[..length].into());
        }
        Ok(())
    }

    /// The last lines as plain text, the oldest first.
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let (bytes, _) = self.output.read(self.output.end().saturating_sub(16 << 10), usize::MAX);
        let text = PlainText::default().of(&bytes);
        let lines =
            Vec::from_iter(text.lines().filter(|line| !line.trim().is_empty()).map(String::from));
        lines[lines.len().saturating_sub(count)..].into()
    }
}
